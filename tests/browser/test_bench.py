"""`pyweb bench --browser`. test_page.py covers the tab that it drives."""

from tests.browser.harness import finish
from tests.cli.support import MODEL, error_of, result_of
from tests.routers import write_routed_pack


def test_bench_measures_in_chromium_with_the_attention_asked_for(tmp_path):
    model = ["--model", finish(write_routed_pack(tmp_path)), "--attention=dash", "--kv-cache=q8"]
    result = result_of("bench", *model, "--browser", "--prompt-tokens=8", "--tokens=4", "--runs=1")
    assert result["dispatches_per_token"] == 2 * 5 + 5 + 2  # the last two are the one router's
    assert result["device"] == "gpu"
    assert min(result[name] for name in ("prefill_tok_s", "decode_tok_s", "dispatches_per_token", "gpu_bytes")) > 0
    assert "profile" not in result


def test_the_page_has_no_cpu_device():
    assert "leave out --device" in error_of("bench", *MODEL, "--browser", "--device=cpu")
