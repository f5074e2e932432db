import pytest

from pyweb.engine.runner import Runner
from tests.cli import in_process
from tests.cli.in_process import error_of, result_of
from tests.cli.support import MODEL, NO_DRIVER, pyweb


def test_bench():
    result = result_of(
        "bench", *MODEL, "--device=gpu", "--prompt-tokens=8", "--tokens=4", "--depth=5", "--runs=2", "--profile"
    )
    assert result["prefill_tok_s_range"][0] <= result["prefill_tok_s"] <= result["prefill_tok_s_range"][1]
    assert result["decode_tok_s"] > 0 < result["gpu_bytes"]
    assert (result["dispatches_per_token"], result["device"]) == (2 * 5 + 5, "gpu")
    kernels = {row["kernel"]: row for row in result["profile"]}
    assert sum(row["dispatches"] for row in kernels.values()) == result["dispatches_per_token"]
    assert sum(row["share"] for row in kernels.values()) == pytest.approx(1)
    assert kernels["matmul_plain 331x96 f16"]["bytes"] == pytest.approx(331 * 96 * 2, rel=0.05)
    assert "needs 513 tokens" in error_of("bench", *MODEL, "--device=cpu", "--context=64")


def test_bench_decodes_its_streams_together_from_cached_prompts(monkeypatch):
    batches, forward = [], Runner.forward

    async def watched(runner, batch):
        batches.append(batch)
        await forward(runner, batch)

    monkeypatch.setattr(Runner, "forward", watched)
    sizes = "--prompt-tokens=8", "--tokens=4", "--depth=70", "--runs=3"
    result = result_of("bench", *MODEL, "--device=cpu", "--context=256", "--streams=6", *sizes)
    assert result["streams"] == 6
    assert result["decode_tok_s"] > 0
    decodes = [batch for batch in batches if not batch.prefill]
    assert {len(batch.entries) for batch in decodes} == {6}
    sequences = {entry.sequence for batch in decodes for entry in batch.entries}
    assert {(each.prompt_length, each.cached_tokens, len(each.tokens)) for each in sequences} == {(198, 197, 203)}
    assert len({tuple(entry.sequence.tokens[:71]) for entry in decodes[-1].entries}) == 6
    assert "needs 203 tokens" in error_of("bench", *MODEL, "--device=cpu", "--context=200", "--streams=6", *sizes)


def test_doctor_checks_the_gpu_against_numpy():
    report = result_of("doctor")
    assert report["agrees_with_numpy"]
    assert 0 < report["relative_error"] < 5e-3
    assert any(line.startswith("attend_decode: ") for line in report["kernels"])


def test_doctor_fails_after_its_report_if_a_kernel_is_wrong(monkeypatch):
    async def report(device):
        return {"checks": {"the sampler": "gave an error of 1"}, "agrees_with_numpy": False}

    monkeypatch.setattr("pyweb.engine.device_check.report", report)
    result = in_process.pyweb("doctor")
    assert result.returncode == 1
    assert b"checks:\n  the sampler: gave an error of 1\n" in result.stdout
    assert b"differ from NumPy's" in result.stderr


def test_doctor_without_a_driver_says_what_to_install():
    output = pyweb("doctor", environment=NO_DRIVER).stdout.decode()
    assert "adapters: none" in output
    assert "driver" in output
