import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pyweb
import pyweb.sync
from tests.support import TINY, altered


@pytest.fixture(scope="module")
def model():
    with pyweb.sync.load(TINY / "qwen3", device="cpu") as model:
        yield model


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model_type": "mamba"}, pyweb.Unsupported, "'mamba' is not supported; pyweb runs .*llama.*qwen3"),
        ({"hidden_act": "mish"}, pyweb.Unsupported, "'mish' is not supported; pyweb runs .*silu"),
        (
            {"rope_scaling": {"type": "spiral"}},
            pyweb.Unsupported,
            "rope type 'spiral' is not supported; pyweb runs default",
        ),
        ({"quantization_config": {"quant_method": "awq"}}, pyweb.Unsupported, "quantized with awq"),
        ({"hidden_size": "96"}, pyweb.LoadError, "hidden_size in config.json is '96'"),
        ({"num_hidden_layers": 10**9}, pyweb.LoadError, "num_hidden_layers .* from 1 to 1,024"),
        ({"num_key_value_heads": 4}, pyweb.LoadError, "6 attention heads, which its 4 KV heads do not divide"),
        ({"vocab_size": None}, pyweb.LoadError, "has no vocab_size"),
        ({"tie_word_embeddings": False}, pyweb.LoadError, "lm_head.weight"),
    ],
)
def test_a_bad_config(tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        pyweb.sync.load(altered("llama", tmp_path / "model", **changes), device="cpu")


@pytest.mark.parametrize(
    "options",
    [
        {"device": "cuda"},
        {"quant": "q2"},
        {"attention": "sparse"},
        {"context": 0},
        {"kv_cache": "q4"},
        {"exact": "yes"},
        {"context": 10**7},
        {"progress": 1},
        {"kv_cache_tokens": 0},
        {"kv_cache_tokens": "8k"},
    ],
    ids=str,
)
def test_a_bad_argument_to_load(options):
    with pytest.raises(pyweb.BadArgument, match=next(iter(options))):
        pyweb.sync.load(TINY / "llama", **{"device": "cpu"} | options)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"min_p": "0.1"},
        {"repetition_penalty": 0},
        {"max_tokens": 0},
        {"seed": True},
        {"stop": [""]},
        {"temprature": 1},
        {"presence_penalty": 2.1},
        {"frequency_penalty": -3},
        {"frequency_penalty": float("nan")},
        {"logprobs": 21},
        {"logprobs": -1},
        {"logprobs": True},
        {"logit_bias": [1, 2]},
        {"logit_bias": {"5": 1}},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {351: 1}},
        {"logit_bias": {5: 101}},
        {"logit_bias": {5: None}},
        pytest.param({"logit_bias": dict.fromkeys(range(1025), 1)}, id="too many biases"),
        {"speculate": "no"},
    ],
    ids=str,
)
def test_a_bad_setting(model, settings):
    with pytest.raises(pyweb.BadArgument, match=next(iter(settings))):
        model.generate("Hello", **settings)


@pytest.mark.parametrize("tokens", [[], [352], [-1], [1.5], "text", 7], ids=str)
def test_bad_tokens(model, tokens):
    with pytest.raises(pyweb.BadArgument, match="token"):
        model.logits(tokens)


def test_an_empty_raw_prompt(model):
    with pytest.raises(pyweb.BadArgument, match="no tokens"):
        model.generate("", raw=True)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_logits_that_are_not_finite(tmp_path, device):
    folder = altered("llama", tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"] = np.full(96, 3e38, np.float32)
    save_file(weights, folder / "model.safetensors")
    with pyweb.sync.load(folder, quant="f16", device=device) as model:
        for request in lambda: model.generate("Hello"), lambda: model.logits([1, 2, 3]):
            with pytest.raises(pyweb.DeviceError, match="not finite"):
                request()


def test_the_cpu_device_checks_that_the_model_fits(monkeypatch):
    monkeypatch.setattr("pyweb.host.native.cpu._available_memory", lambda: 1000)
    with pytest.raises(pyweb.DeviceError, match=r"needs .* GB"):
        pyweb.sync.load(TINY / "llama", device="cpu")
