"""A GGUF file gives llama.cpp's ids and logits, and those of the checkpoint that it was made from."""

import json

import gguf
import numpy as np
import pytest

import pyweb.sync
from pyweb.host.native.files import map_file
from pyweb.host.native.tokenizer import NativeTokenizer
from pyweb.text.tokenizer import Tokenizer
from pyweb.weights import encode
from pyweb.weights.gguf.config import model_config
from pyweb.weights.gguf.reader import Array, Metadata
from pyweb.weights.gguf.vocabulary import PRE_TOKENIZERS
from pyweb.weights.writer import PackWriter
from tests.support import LOGITS_TOLERANCE, TINY, relative_error, transformers_logits
from tests.weights.gguf.samples import (
    END_TOKENS,
    FAMILIES,
    LLAMA_CPP_ROUNDING,
    MIXED,
    RECORDED,
    TEXTS,
    VOCABULARIES,
    recorded_ids,
    sentence_piece,
    wide,
    with_end_tokens,
    with_vocabulary,
)
from tests.weights.gguf.writer import from_checkpoint, write_gguf
from tests.weights.support import checkpoint_tensors, decoded, load, save, slices_of

LLAMA_CPP_LOGITS = dict(np.load(RECORDED / "logits.npz"))
LLAMA_CPP_IDS = recorded_ids()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def prompt_logits(model, name):
    return model.logits(LLAMA_CPP_LOGITS[f"{name}.ids"].tolist(), last=len(LLAMA_CPP_LOGITS[name]))


# A family's kernels do not depend on where its weights came from, so one is enough on the GPU.
@pytest.mark.parametrize(("family", "device"), [*((family, "cpu") for family in FAMILIES), ("qwen3", "gpu")])
def test_a_family_gives_the_logits_of_llama_cpp_and_transformers(family, device, path):
    ids, expected = transformers_logits(family)
    # Like llama.cpp, a Qwen2 or SmolLM3 file knows nothing of the checkpoint's window.
    config = json.loads((TINY / family / "config.json").read_text("utf-8"))
    length = config["sliding_window"] if family in ("qwen2", "smollm3") else None
    with pyweb.sync.load(write_gguf(path, *from_checkpoint(TINY / family)), device=device, context=128) as model:
        assert relative_error(model.logits(ids[:length]), expected[:length]) < LOGITS_TOLERANCE
        assert relative_error(prompt_logits(model, family), LLAMA_CPP_LOGITS[family]) < LOGITS_TOLERANCE


def test_a_dense_qwen35_with_a_layer_for_drafts_on_the_gpu(path):
    metadata, tensors = from_checkpoint(TINY / "qwen3_5")
    metadata |= {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    tensors["blk.3.nextn.enorm.weight"] = tensors["output_norm.weight"]
    ids, expected = transformers_logits("qwen3_5")
    with pyweb.sync.load(write_gguf(path, metadata, tensors), device="gpu", context=128) as model:
        assert relative_error(model.logits(ids[:30]), expected[:30]) < LOGITS_TOLERANCE


def test_experts_whose_gate_and_up_projections_are_fused(path):
    metadata, tensors = from_checkpoint(TINY / "qwen3_5_moe")
    halves = [tensors.pop(f"blk.1.ffn_{side}_exps.weight") for side in ("gate", "up")]
    tensors["blk.1.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)
    ids, expected = transformers_logits("qwen3_5_moe")
    with pyweb.sync.load(write_gguf(path, metadata, tensors), device="cpu", context=128) as model:
        assert relative_error(model.logits(ids), expected) < LOGITS_TOLERANCE


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_file_from_llama_quantize_keeps_its_values(device, path):
    metadata, _ = wide()
    stored = gguf.GGUFReader(MIXED).tensors
    assert len({tensor.tensor_type for tensor in stored}) == 8
    expanded = {tensor.name: gguf.quants.dequantize(tensor.data, tensor.tensor_type) for tensor in stored}
    with pyweb.sync.load(write_gguf(path, metadata, expanded), device="cpu", context=128) as model:
        expected = prompt_logits(model, "mixed")
    with pyweb.sync.load(MIXED, device=device, context=128) as model:
        assert (model.info.name, model.info.quantization) == ("mixed.gguf", "q4_k_m")
        found = prompt_logits(model, "mixed")
    assert relative_error(found, expected) < LOGITS_TOLERANCE
    assert relative_error(found, LLAMA_CPP_LOGITS["mixed"]) < LLAMA_CPP_ROUNDING
    assert load(MIXED).size < 1.03 * sum(tensor.n_bytes for tensor in stored)


@pytest.mark.parametrize("alignment", [32, 4096])
def test_permuted_rows_come_back_whatever_the_slices(alignment, path, monkeypatch):
    """Neither a block nor a shard ends where a head does."""
    monkeypatch.setattr(encode, "BLOCK_WEIGHTS", 60)
    monkeypatch.setattr(encode, "PackWriter", lambda folder: PackWriter(folder, 18_000))
    metadata, tensors = from_checkpoint(TINY / "llama", dtype=np.float16)
    pack = load(write_gguf(path, metadata | {"general.alignment": alignment}, tensors))
    assert pack.quant == "f16"
    assert any(piece.first_row and "q_proj" in piece.name for piece in slices_of(pack))
    np.testing.assert_equal(decoded(pack), checkpoint_tensors(TINY / "llama"))


@pytest.mark.parametrize("name", VOCABULARIES)
def test_a_vocabulary_gives_llama_cpps_ids(name, path, tmp_path):
    save(write_gguf(path, *with_vocabulary(VOCABULARIES[name]())), tmp_path / "pack")
    tokenizer = Tokenizer(NativeTokenizer(map_file(tmp_path / "pack" / "tokenizer.json")))
    assert [tokenizer.encode(text) for text in TEXTS] == LLAMA_CPP_IDS[name]
    plain = [text for text in TEXTS if "<s>" not in text]
    assert [tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) for text in plain] == plain
    marked = tokenizer.encode("</s><think>", add_special_tokens=False)
    assert tokenizer.decode(marked, skip_special_tokens=True) == "<think>"


def test_every_pre_tokenizer_is_compared_with_llama_cpp():
    assert PRE_TOKENIZERS.keys() <= LLAMA_CPP_IDS.keys()


def test_a_chat_goes_as_with_the_checkpoint(path):
    """This tiny model's spare rows often score highest."""
    replies = []
    for source in (write_gguf(path, *from_checkpoint(TINY / "qwen3", dtype=np.float16)), TINY / "qwen3"):
        with pyweb.sync.load(source, quant="f16", device="cpu", context=128) as model:
            reply = model.generate("Why is the sky blue?", max_tokens=20, temperature=0)
            replies.append((reply.token_ids, reply.text, reply.usage.prompt_tokens, model.tokenizer.size))
    assert replies[0] == replies[1]


@pytest.mark.parametrize("name", END_TOKENS)
def test_end_tokens_and_sampler_settings(name, path):
    metadata, tensors = with_vocabulary(with_end_tokens(*END_TOKENS[name]))
    metadata |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.top_p": 0.95}
    pack = load(write_gguf(path, metadata, tensors))
    ends = LLAMA_CPP_IDS[name]
    assert pack.generation_config == {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "eos_token_id": ends}
    assert pack.chat_template == metadata["tokenizer.chat_template"]


def test_an_html_tag_does_not_end_a_reply(path):
    vocabulary = sentence_piece(["<eos>"], eos_token_id=0)
    vocabulary["tokenizer.ggml.token_type"][2] = int(gguf.TokenType.USER_DEFINED)  # "</s>", as Gemma has it
    pack = load(write_gguf(path, *with_vocabulary(vocabulary)))
    assert pack.generation_config["eos_token_id"] == [0, pack.config["vocab_size"] - 1]


def test_a_phi_file_has_the_long_factors_too(path):
    expected = np.load(TINY / "phi3" / "expected.npz")
    with pyweb.sync.load(write_gguf(path, *from_checkpoint(TINY / "phi3")), device="cpu", context=1025) as model:
        found = model.logits(np.resize(expected["token_ids"], 1025).tolist(), last=4)
    assert relative_error(found, expected["long"]) < LOGITS_TOLERANCE


def test_a_gemma_4_file_may_keep_the_keys_and_values_of_layers_that_share_them(path):
    metadata, tensors = from_checkpoint(TINY / "gemma4")
    tensors |= {f"blk.4.attn_{part}.weight": tensors[f"blk.2.attn_{part}.weight"] for part in ("k", "v", "k_norm")}
    with pyweb.sync.load(write_gguf(path, metadata, tensors), device="cpu") as model:
        assert relative_error(prompt_logits(model, "gemma4"), LLAMA_CPP_LOGITS["gemma4"]) < LOGITS_TOLERANCE


def test_gemma_as_ollama_writes_it(path):
    metadata, tensors = from_checkpoint(TINY / "gemma3")
    for usual, ollamas in {"rope.freq_base": "global", "rope.freq_base_swa": "local"}.items():
        metadata[f"gemma3.rope.{ollamas}.freq_base"] = metadata.pop(f"gemma3.{usual}")
    metadata |= {"gemma3.attention.layer_norm_rms_epsilon": None, "tokenizer.chat_template": None}
    metadata["tokenizer.ggml.tokens"].append("<image_soft_token>")
    metadata["tokenizer.ggml.token_type"].append(int(gguf.TokenType.CONTROL))
    tensors |= dict.fromkeys(["v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"], np.ones((2, 2), np.float16))
    ids, expected = transformers_logits("gemma3")
    with pyweb.sync.load(write_gguf(path, metadata, tensors), device="cpu") as model:
        assert relative_error(model.logits(ids), expected) < LOGITS_TOLERANCE
        assert model.generate("<image_soft_token>", raw=True, max_tokens=1).usage.prompt_tokens > 2
        with pytest.raises(pyweb.Unsupported, match="no chat template"):
            model.generate("Hello")


@pytest.mark.parametrize(("layers", "scalar"), [(26, 128), (62, 168)])
def test_gemma_has_the_settings_that_its_files_leave_out(layers, scalar):
    """The sizes are Gemma 3 27B's, whose published config has a `query_pre_attn_scalar` of 168."""
    sizes = {"block_count": layers, "embedding_length": 5376, "feed_forward_length": 21_504, "context_length": 131_072}
    attention = {"head_count": 32, "key_length": 128, "sliding_window": 1024, "layer_norm_rms_epsilon": 1e-6}
    values = {f"gemma3.{key}": value for key, value in sizes.items()}
    values |= {f"gemma3.attention.{key}": value for key, value in attention.items()}
    values |= {"general.architecture": b"gemma3", "tokenizer.ggml.tokens": Array(None, 0, b"")}
    config = model_config(Metadata(values, "gemma.gguf"), {}, {})
    assert config["query_pre_attn_scalar"] == scalar
    assert [i for i, kind in enumerate(config["layer_types"]) if kind == "full_attention"] == [*range(5, layers, 6)]
    assert config["rope_parameters"]["full_attention"] == {"rope_type": "linear", "factor": 8, "rope_theta": 1e6}
    assert config["rope_parameters"]["sliding_attention"] == {"rope_type": "default", "rope_theta": 10_000}
