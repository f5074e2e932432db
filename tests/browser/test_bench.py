"""`pyweb bench --browser`. test_page.py covers the tab that it drives."""

from tests.cli.support import MODEL, error_of, result_of


def test_bench_measures_in_chromium():
    result = result_of("bench", *MODEL, "--browser", "--prompt-tokens=8", "--tokens=4", "--runs=1")
    assert result["device"] == "gpu"
    assert min(result[name] for name in ("prefill_tok_s", "decode_tok_s", "dispatches_per_token", "gpu_bytes")) > 0
    assert "profile" not in result


def test_the_page_has_no_cpu_device():
    assert "leave out --device" in error_of("bench", *MODEL, "--browser", "--device=cpu")
