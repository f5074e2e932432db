import asyncio
import json
import shutil
from functools import partial

import numpy as np
import pytest
import safetensors.numpy

from pyweb.errors import BadArgument, DeviceError, Unsupported
from pyweb.host.native import cpu
from pyweb.loader import save_pack
from pyweb.results import no_progress
from pyweb.train import corpus, evaluation, gptq
from pyweb.train.gptq import GptqCalibrator
from pyweb.weights.formats import Q4TP
from pyweb.weights.quantize import encode
from tests.support import LOGITS_TOLERANCE, ROOT, TINY, altered, relative_error, transformers_logits
from tests.train.support import DECODERS, HELD_OUT, result_of, with_models
from tests.weights.support import checkpoint_tensors, decoded, refused, save

QWEN = TINY / "qwen3"
DENSE = [family for family in DECODERS if "moe" not in family]
TEXT = corpus.built_in_text()[:3000]


@pytest.fixture(autouse=True)
def short_texts_will_do(monkeypatch):
    monkeypatch.setattr(corpus, "_MIN_CALIBRATION_TOKENS", 256)


def calibrate(source, out, texts=(TEXT,), progress=no_progress):
    return asyncio.run(save_pack(source, out, "auto", progress, partial(GptqCalibrator, texts) if texts else None))


def changed(folder, name, change):
    shutil.copytree(QWEN, folder)
    tensors = checkpoint_tensors(QWEN)
    safetensors.numpy.save_file(tensors | {name: change(tensors[name])}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("family", DENSE)
def test_every_family_comes_closer_on_other_text_in_the_same_format(family, tmp_path):
    calibrated, plain = calibrate(TINY / family, tmp_path / "better"), save(TINY / family, tmp_path / "plain", "q4tp")
    assert (calibrated.quant, calibrated.tensors) == ("q4tp", plain.tensors)

    async def divergences(reference, *models):
        return [(await evaluation.measure(model, HELD_OUT, 128, reference)).kl for model in models]

    sources = (TINY / family, "f16"), (tmp_path / "better", "auto"), (tmp_path / "plain", "auto")
    better, worse = with_models(divergences, *sources)
    assert better < 0.8 * worse


@pytest.mark.parametrize("family", DENSE)
def test_the_two_networks_match_transformers_and_the_pack(family, tmp_path, monkeypatch):
    ids, expected = transformers_logits(family)
    # The first window must leave no trace in a cache or a recurrent state.
    monkeypatch.setattr(gptq, "calibration_windows", lambda *_: [ids[::-1] + ids[:5], ids])
    states = []
    kind = type(gptq.models.build(json.loads((TINY / family / "config.json").read_text("utf-8")))[0])

    def forward(network, graph, original=kind.forward):
        states.extend(stream[-len(ids) :] for stream in graph.values(network.states(original(network, graph))))

    with monkeypatch.context() as patch:
        patch.setattr(kind, "forward", forward)
        pack = calibrate(TINY / family, tmp_path / "pack")
    exact, rounded = states
    head = "lm_head.weight" if "lm_head.weight" in pack.tensors else "model.embed_tokens.weight"
    config = pack.config.get("text_config", pack.config)

    def logits(states, pack):
        plain = states @ decoded(pack)[head].T / config.get("logits_scaling", 1)
        return cap * np.tanh(plain / cap) if (cap := config.get("final_logit_softcapping")) else plain

    assert relative_error(logits(exact, save(TINY / family, tmp_path / "f16", "f16")), expected) < LOGITS_TOLERANCE
    packs = with_models(lambda model: model.logits(ids), (tmp_path / "pack", "auto"))
    assert relative_error(logits(rounded, pack), packs) < LOGITS_TOLERANCE


@pytest.fixture
def product():
    """Weights, and correlated inputs that span a few of the solver's blocks and a part of one."""
    random, cols = np.random.default_rng(0), 2 * gptq._BLOCK + 32
    mixing = random.normal(size=(cols, cols)) / np.arange(1, cols + 1)[:, None]
    x = random.normal(size=(4000, cols)) @ mixing
    return random.normal(size=(40, cols)).astype(np.float32), x.astype(np.float32)


def rounded(weights, x, drift=None):
    drift = np.zeros((len(x), len(weights)), np.float32) if drift is None else drift
    return Q4TP.decode(gptq.quantize_matrix(weights, x, drift, lambda: None))


def test_gptq_lessens_the_error_of_the_outputs_whatever_the_block(product, monkeypatch):
    weights, x = product
    blocked = rounded(weights, x)
    plain = Q4TP.decode(encode(Q4TP, weights))
    assert np.linalg.norm(x @ (blocked - weights).T) < 0.5 * np.linalg.norm(x @ (plain - weights).T)
    monkeypatch.setattr(gptq, "_BLOCK", x.shape[1])  # One block is NumPy's plain Cholesky.
    assert np.mean(rounded(weights, x) == blocked) > 0.99


def test_drift_from_earlier_layers_is_made_up_for(product):
    weights, x = product
    drift = 0.1 * x @ weights[::-1].T
    left = x @ (weights - rounded(weights, x, drift)).T + drift
    assert np.linalg.norm(left) < 0.5 * np.linalg.norm(drift)


@pytest.mark.parametrize("inputs", ["silent", "one token repeated", "one huge column"])
def test_degenerate_inputs_leave_the_weights_near_their_values(product, inputs):
    weights, x = product
    x = {"silent": x * 0, "one token repeated": x[[0] * 500], "one huge column": x * np.float32([1e5] + [1] * 287)}
    assert np.linalg.norm(rounded(weights, x[inputs]) - weights) < 0.25 * np.linalg.norm(weights)


def test_one_outlier_token_does_not_outweigh_the_others(product):
    weights, x = product
    outlier = np.concatenate([x, np.random.default_rng(1).normal(size=(1, x.shape[1])) * 1e4], dtype=np.float32)
    with_it, without = (np.linalg.norm(x @ (rounded(weights, inputs) - weights).T) for inputs in (outlier, x))
    assert with_it < 1.2 * without


def test_a_short_text_is_sampled_beside_a_long_one():
    async def choose(model):
        windows = corpus.calibration_windows(model.tokenizer, ["long " * 50_000 + "end " * 50_000, HELD_OUT], 256)
        return windows, "".join(map(model.tokenizer.decode, windows))

    windows, text = with_models(choose, (QWEN, "f16"))
    assert sum(map(len, windows)) == corpus._MAX_CALIBRATION_TOKENS
    assert "long long" in text and "end end" in text and HELD_OUT[:100] in text


def test_too_short_a_text_is_joined_by_the_built_in_one_with_a_notice(caplog):
    async def check(model):
        assert len(corpus.calibration_windows(model.tokenizer, [HELD_OUT], 8192)) == 1 and not caplog.text
        own, added = map(model.tokenizer.decode, corpus.calibration_windows(model.tokenizer, ["Too short."], 100_000))
        assert own == "Too short." and added.startswith(TEXT)
        assert "the built-in one is added" in caplog.text

    with_models(check, (QWEN, "f16"))


def test_progress_runs_to_its_end_and_a_stop_keeps_the_older_pack(tmp_path):
    reports = []
    before = calibrate(QWEN, tmp_path / "pack", progress=lambda *report: reports.append(report)).manifest
    counts = [report[1:] for report in reports if report[0] == "calibrate"]
    assert counts == sorted(counts) and counts[0][0] == 0 and counts[-1][0] == counts[-1][1] > 0

    def stop(stage, done, total):
        if stage == "calibrate" and done:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        calibrate(QWEN, tmp_path / "pack", [corpus.built_in_text()], stop)
    assert [path.name for path in tmp_path.iterdir()] == ["pack"]
    assert (tmp_path / "pack" / "manifest.json").read_bytes() == before.encode()


def test_too_little_memory_is_found_before_any_weight_is_read(tmp_path, monkeypatch):
    huge = altered("qwen3", tmp_path / "huge", hidden_size=8192, intermediate_size=28_672)
    monkeypatch.setattr(cpu, "_available_memory", lambda: 8_000_000_000)
    with refused(r"needs 1\d\.\d GB of memory, and 8.0 GB is free", DeviceError):
        calibrate(huge, tmp_path / "pack")
    assert not (tmp_path / "pack").exists()


def test_what_cannot_be_calibrated(tmp_path):
    out, name = tmp_path / "out", "model.layers.1.mlp.up_proj.weight"
    save(QWEN, tmp_path / "pack", "f16")
    with refused("is converted already", BadArgument):
        calibrate(tmp_path / "pack", out)
    with refused("only decoders can be calibrated, not bert", Unsupported):
        calibrate(TINY / "bert", out)
    for family in {*DECODERS} - {*DENSE}:
        with refused("a mixture of experts cannot be calibrated", Unsupported):
            calibrate(TINY / family, out)
    with refused("vocab_size of 50"):
        calibrate(altered("qwen3", tmp_path / "small", vocab_size=50), out)
    with refused(f"{name}.*not finite"):
        calibrate(changed(tmp_path / "nan", name, lambda weights: weights * np.nan), out)
    with refused("inputs of model.layers.0.*too large"):
        calibrate(changed(tmp_path / "inf", "model.layers.0.input_layernorm.weight", lambda norm: norm * 1e30), out)
    assert not out.exists()


def test_the_command_uses_the_built_in_text_or_every_file(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_MAX_CALIBRATION_TOKENS", 1024)

    def manifest(*flags):
        assert result_of("convert", QWEN, tmp_path / "pack", "--calibrate", *flags)["quant"] == "q4tp"
        return (tmp_path / "pack" / "manifest.json").read_bytes()

    (tmp_path / "one").write_text(TEXT, "utf-8")
    (tmp_path / "two").write_text(HELD_OUT, "utf-16")
    both = manifest("--text", tmp_path / "one", "--text", tmp_path / "two")
    assert both == calibrate(QWEN, tmp_path / "both", [TEXT, HELD_OUT]).manifest.encode()
    assert len({both, manifest(), calibrate(QWEN, tmp_path / "first").manifest.encode()}) == 3


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--calibrate", "--quant", "q8"], "makes q4tp, not q8"),
        (["--text", ROOT / "LICENSE"], "add --calibrate"),
        (["--calibrate", "--text", ROOT / "docs"], "cannot read .*docs"),
    ],
)
def test_flags_that_make_no_sense(tmp_path, flags, problem):
    with refused(problem, BadArgument):
        result_of("convert", QWEN, tmp_path / "pack", *flags)
