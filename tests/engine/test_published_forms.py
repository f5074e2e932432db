"""The same weights and settings, as different publishers and versions of Transformers write them."""

import json

import numpy as np
import pytest

import pyweb
import pyweb.sync
from tests.support import LOGITS_TOLERANCE, altered, relative_error, transformers_logits


def error_against(family, folder):
    tokens, expected = transformers_logits(family)
    with pyweb.sync.load(folder, quant="f16", device="cpu") as model:
        return relative_error(model.logits(tokens), expected)


def rename_tensors(path, rename):
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = {
        name if name == "__metadata__" else rename(name): entry
        for name, entry in json.loads(data[8 : 8 + length]).items()
    }
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[8 + length :])


@pytest.mark.parametrize("nesting", ["language_model.model.", "model.language_model."])
def test_gemma_inside_a_multimodal_model_with_an_older_config(tmp_path, nesting):
    old = {"rope_theta": 200_000, "rope_local_base_freq": 5000, "rope_scaling": {"rope_type": "linear", "factor": 4}}
    old |= {"rope_parameters": None, "layer_types": None, "sliding_window_pattern": 2, "head_dim": None}
    folder = altered("gemma3", tmp_path / "model", **old)
    text_config = json.loads((folder / "config.json").read_text())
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


def test_an_option_that_is_not_supported_is_named(tmp_path):
    with pytest.raises(pyweb.Unsupported, match="final_logit_softcapping"):
        pyweb.sync.load(altered("gemma3", tmp_path / "model", final_logit_softcapping=30.0))
