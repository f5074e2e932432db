"""The same weights and settings, as different publishers and versions of Transformers write them."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import pyweb
import pyweb.sync
from pyweb import models
from tests.support import LOGITS_TOLERANCE, TINY, altered, relative_error, rename_tensors, transformers_logits
from tests.weights.support import checkpoint_tensors


def error_against(family, folder):
    tokens, expected = transformers_logits(family)
    with pyweb.sync.load(folder, quant="f16", device="cpu") as model:
        return relative_error(model.logits(tokens), expected)


@pytest.mark.parametrize("nesting", ["language_model.model.", "model.language_model."])
def test_gemma_inside_a_multimodal_model_with_an_older_config(tmp_path, nesting):
    old = {"rope_theta": 200_000, "rope_local_base_freq": 5000, "rope_scaling": {"rope_type": "linear", "factor": 4}}
    old |= {"rope_parameters": None, "layer_types": None, "sliding_window_pattern": 2, "head_dim": None}
    folder = altered("gemma3", tmp_path / "model", **old)
    text_config = json.loads((folder / "config.json").read_text("utf-8"))
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text_config}))
    rename_tensors(folder / "model.safetensors", lambda name: name.replace("model.", nesting))
    assert error_against("gemma3", folder) < LOGITS_TOLERANCE


def test_llama_3s_scaling_as_a_gguf_file_gives_it(tmp_path):
    # Transformers' frequencies for this checkpoint, unscaled over scaled.
    turns = 500.0 ** -(np.arange(8) / 8) * 64 / (2 * np.pi)
    smooth = np.clip((turns - 1) / 3, 0, 1)
    rope = {"rope_type": "factors", "rope_theta": 500, "factors": (1 / ((1 - smooth) / 8 + smooth)).tolist()}
    assert error_against("llama3", altered("llama3", tmp_path / "model", rope_parameters=rope)) < LOGITS_TOLERANCE


def test_yarn_lengthens_the_context_of_a_config_that_kept_its_own(tmp_path):
    with pyweb.sync.load(altered("qwen2", tmp_path / "model", max_position_embeddings=256), device="cpu") as model:
        assert model.info.context == 256 * 32


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_stored_head_that_differs_overrules_a_tied_flag(tmp_path, family):
    assert error_against(family, altered(family, tmp_path / "model", tie_word_embeddings=True)) < LOGITS_TOLERANCE


def test_tied_embeddings_that_were_saved_as_the_head(tmp_path):
    folder = altered("llama", tmp_path / "model")
    rename_tensors(folder / "model.safetensors", lambda name: name.replace("model.embed_tokens", "lm_head"))
    assert error_against("llama", folder) < LOGITS_TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_moe_mixed", "qwen3_5_moe"])
def test_experts_fused_as_transformers_5_holds_them(tmp_path, family):
    """The fixtures have a tensor for each expert, as the Hub's Qwen3 has."""
    folder, tensors = altered(family, tmp_path / "model"), checkpoint_tensors(TINY / family)
    for module in [name.removesuffix(".0.up_proj.weight") for name in tensors if name.endswith(".0.up_proj.weight")]:
        gate, up, down = (
            np.stack([tensors.pop(f"{module}.{expert}.{side}_proj.weight") for expert in range(5)])
            for side in ("gate", "up", "down")
        )
        tensors |= {f"{module}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{module}.down_proj": down}
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    save_file(tensors, folder / "model.safetensors")
    assert error_against(family, folder) < LOGITS_TOLERANCE


@pytest.mark.parametrize("count", [4, 6])
def test_a_config_with_another_number_of_experts_than_its_checkpoint(tmp_path, count):
    with pytest.raises(pyweb.LoadError, match=r"with shape \[\d+, 64\], but its config.json implies"):
        pyweb.sync.load(altered("qwen3_moe", tmp_path / "model", num_local_experts=count), device="cpu")


def test_qwen2s_output_has_no_bias_whatever_its_config_says(tmp_path):
    assert error_against("qwen2", altered("qwen2", tmp_path / "model", attention_bias=True)) < LOGITS_TOLERANCE


@pytest.mark.parametrize(
    ("family", "option", "value"),
    [
        ("gemma3", "final_logit_softcapping", 30.0),
        ("qwen3_embedding", "is_causal", False),
        ("llama", "use_bidirectional_attention", True),
        ("gemma4_12b", "enable_moe_block", True),
        ("gemma4_12b", "use_bidirectional_attention", "all"),
        ("lfm3", "rope_scaling", {"rope_type": "linear", "factor": 2.0}),
    ],
)
def test_an_option_that_is_not_supported_is_named(tmp_path, family, option, value):
    with pytest.raises(pyweb.Unsupported, match=option):
        pyweb.sync.load(altered(family, tmp_path / "model", **{option: value}))


@pytest.mark.parametrize("kinds", [["attention", "mamba"], ["linear_attention", "full_attention"], None])
def test_mamba_layers_are_named(tmp_path, kinds):
    with pytest.raises(pyweb.Unsupported, match="Mamba"):
        pyweb.sync.load(altered("granite4", tmp_path / "model", layer_types=kinds))


@pytest.mark.parametrize("kind", ["longrope", "su", "yarn"])
def test_longrope_has_transformers_factors_on_each_side_of_its_original_context(tmp_path, kind):
    rope = json.loads((TINY / "phi3" / "config.json").read_text("utf-8"))["rope_parameters"]
    published = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor")} | {"rope_parameters": None}
    published["rope_scaling"] = {"type": kind, "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}
    folder, expected = altered("phi3", tmp_path / "model", **published), np.load(TINY / "phi3" / "expected.npz")
    assert error_against("phi3", folder) < LOGITS_TOLERANCE
    with pyweb.sync.load(folder, quant="f16", device="cpu", context=1025) as model:
        found = model.logits(np.resize(expected["token_ids"], 1025).tolist(), last=4)
    assert relative_error(found, expected["long"]) < LOGITS_TOLERANCE


def test_ministral_scales_its_queries_past_its_original_context():
    expected = np.load(TINY / "ministral3" / "expected.npz")
    with pyweb.sync.load(TINY / "ministral3", quant="f16", device="cpu") as model:
        found = model.logits(np.resize(expected["token_ids"], 2050).tolist(), last=4)
    assert relative_error(found, expected["long"]) < LOGITS_TOLERANCE


def test_gemma_4s_full_layers_as_its_configs_were_published(tmp_path):
    published = {"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": 1}
    assert error_against("gemma4_12b", altered("gemma4_12b", tmp_path / "12b", **published)) < LOGITS_TOLERANCE
    # The number of global KV heads counts only where the keys give the values.
    text = json.loads((TINY / "gemma4" / "config.json").read_text("utf-8"))["text_config"]
    text |= {"per_layer_config": None, "num_global_key_value_heads": 2}
    assert error_against("gemma4", altered("gemma4", tmp_path / "small", text_config=text)) < LOGITS_TOLERANCE


def test_gemma_4_needs_a_layer_of_each_type_with_keys_to_share(tmp_path):
    with pytest.raises(pyweb.LoadError, match=r"num_kv_shared_layers.*no full_attention layer"):
        pyweb.sync.load(altered("gemma4_12b", tmp_path / "model", num_kv_shared_layers=1))


def test_lfm2s_config_as_it_was_published(tmp_path):
    older = dict.fromkeys(["layer_types", "rope_parameters", "intermediate_size", "tie_word_embeddings"])
    folder = altered("lfm2", tmp_path / "model", **older, block_ff_dim=130, tie_embedding=True)
    assert error_against("lfm2", folder) < LOGITS_TOLERANCE


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("given", "windows"),
    [
        ({}, [4096, 4096]),
        ({"sliding_window": None}, [None, None]),
        ({"sliding_window": 8192}, [None, None]),
        ({"sliding_window": 24, "layer_types": ["full_attention", "sliding_attention"]}, [None, 24]),
    ],
)
def test_mistrals_window_is_off_when_null_and_the_default_when_missing(given, windows, nested):
    config = json.loads((TINY / "mistral" / "config.json").read_text("utf-8"))
    del config["sliding_window"]
    _, blueprint = models.build({"model_type": "mistral3", "text_config": config | given} if nested else config | given)
    assert [cache.heads.window for cache in blueprint.caches] == windows


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3_moe"])
@pytest.mark.parametrize(("given", "window"), [({}, 4096), ({"sliding_window": None}, None)])
def test_so_is_qwens_window_once_it_is_switched_on(family, given, window):
    config = json.loads((TINY / family / "config.json").read_text("utf-8"))
    del config["sliding_window"]
    config |= {"use_sliding_window": True, "max_window_layers": 0, "layer_types": None, "max_position_embeddings": 8192}
    assert {cache.heads.window for cache in models.build(config | given)[1].caches} == {window}


@pytest.mark.parametrize("family", ["llama3", "qwen2"])
@pytest.mark.parametrize("key", ["type", "rope_type"])
@pytest.mark.parametrize("base_in", ["rope_theta", "rope_parameters"])
def test_rope_scaling_beside_either_spelling_of_the_base(tmp_path, family, key, base_in):
    scaling = json.loads((TINY / family / "config.json").read_text("utf-8"))["rope_parameters"]
    theta, scaling[key] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    base = {"rope_theta": theta, "rope_parameters": {"rope_type": "default", "rope_theta": theta}}[base_in]
    changes = {"rope_parameters": None, "rope_scaling": scaling, base_in: base}
    assert error_against(family, altered(family, tmp_path / "model", **changes)) < LOGITS_TOLERANCE


def test_an_empty_rope_scaling_changes_nothing(tmp_path):
    assert error_against("llama3", altered("llama3", tmp_path / "model", rope_scaling={})) < LOGITS_TOLERANCE


@pytest.mark.parametrize("level", ["top", "nested"])
def test_the_tied_flag_at_either_level_of_a_multimodal_config(tmp_path, level):
    folder = altered("llama", tmp_path / "model", tie_word_embeddings=level == "nested" or None)
    config = {"model_type": "llava", "text_config": json.loads((folder / "config.json").read_text("utf-8"))}
    (folder / "config.json").write_text(json.dumps(config | ({"tie_word_embeddings": True} if level == "top" else {})))
    assert error_against("llama", folder) < LOGITS_TOLERANCE


@pytest.mark.parametrize(
    ("name", "value"),
    [("rope_theta", 1), ("rope_theta", 10**400), ("factor", 1e308), ("mscale", float("nan"))],
    ids=lambda each: f"{each}"[:10],
)
def test_a_rope_setting_that_no_arithmetic_could_use_is_named(tmp_path, name, value):
    rope = {"rope_type": "yarn", "factor": 2.0, name: value}
    with pytest.raises(pyweb.LoadError, match=f"{name} in config.json"):
        pyweb.sync.load(altered("qwen2", tmp_path / "model", rope_parameters=rope))
