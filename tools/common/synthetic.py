"""Models of real shapes with random weights. Speed does not depend on the weights' values."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from pyweb.models import wanted_tensors
from pyweb.train.dash.fit import usual_dense_layers
from pyweb.train.dash.install import ROUTER, install
from pyweb.weights.dash import DashConfig
from pyweb.weights.formats import F32, GROUP, Q4TP, Q8, Planes
from pyweb.weights.manifest import StoredTensor
from pyweb.weights.writer import PackWriter
from tools.common.shapes import SHAPES

_random = np.random.default_rng(0)


def synthetic_tokens(size: int) -> list[str]:
    """A byte-level vocabulary: the 256 bytes, one merged pair, filler that no text encodes to, and an EOS token."""
    tokens = [*map(chr, [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144)]), "zq"]
    return [*tokens, *(f"word{i}" for i in range(size - len(tokens) - 1)), "<|endoftext|>"]


def random_nibbles(rows: int, cols: int) -> np.ndarray:
    """Packed 4-bit values from 1 to 15, so that the weights' mean is zero. Their standard deviation is 4.3."""
    pool = _random.integers(1, 16, (2, 1_000_003), dtype=np.uint8)
    return np.resize(pool[0] | pool[1] << 4, (rows, cols // 2))


def random_scales(rows: int, cols: int, deviation: float) -> np.ndarray:
    """Group scales with which a matrix of integers of that standard deviation preserves its input's variance."""
    return (_random.uniform(0.7, 1.3, (rows, cols // GROUP)) / deviation / cols**0.5).astype(np.float16)


def random_vector(shape: tuple[int, ...], neutral: float) -> np.ndarray:
    """A norm's weights, near `neutral`. Those of two axes are a router's, which chooses all experts about as often."""
    if len(shape) == 2:  # Large logits leave the last choice little weight, so a near tie for it does not show.
        return _random.normal(0, 4 * shape[1] ** -0.5, shape).astype(np.float32)
    return (neutral + _random.uniform(-0.2, 0.2, shape)).astype(np.float32)


def _planes(tensor: StoredTensor, rows: int, neutral: float) -> Planes:
    cols = tensor.cols
    if tensor.format is F32:
        return {"values": random_vector(tensor.shape, neutral).reshape(-1, cols)[:rows].view(np.uint8)}
    if tensor.format is Q8:
        values = _random.integers(-127, 128, (rows, cols), dtype=np.int8)
        return {"values": values.view(np.uint8), "scales": random_scales(rows, cols, 73).view(np.uint8)}
    ladder = np.tile(np.float16([np.log2(0.7 / 4.3 / cols**0.5), 1 / 31]), (rows, 1))
    codes = _random.integers(0, 256, (rows, Q4TP.row_bytes(cols)["codes"]), dtype=np.uint8)
    return {"nibbles": random_nibbles(rows, cols), "ladder": ladder.view(np.uint8), "codes": codes}


def tokenizer_json(size: int) -> str:
    """A tokenizer.json that encodes almost every byte as one token."""
    vocabulary = {token: i for i, token in enumerate(synthetic_tokens(size))}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    tokenizer = {"version": "1.0", "added_tokens": [], "normalizer": None, "post_processor": None}
    tokenizer |= {"pre_tokenizer": byte_level, "decoder": byte_level}
    tokenizer |= {"model": {"type": "BPE", "vocab": vocabulary, "merges": [["z", "q"]]}}
    return json.dumps(tokenizer)


def write_q4tp_pack(shape: str, folder: Path, routed: bool = False, tokenizer: bytes | None = None) -> None:
    config = SHAPES[shape]
    writer = PackWriter(folder)
    writer.add_file("config.json", json.dumps(config).encode())
    writer.add_file("tokenizer.json", tokenizer or tokenizer_json(config["vocab_size"]).encode())
    for name, spec in wanted_tensors(config).items():
        tensor = StoredTensor(spec.shape, {"matrix": Q4TP, "table": Q8, "vector": F32}[spec.role])
        # Norms should scale by about 1. Gemma and Qwen3.5 add 1 to a norm's weight, except in linear attention.
        neutral = float(config["model_type"] in ("qwen3", "granitemoe") or name.endswith("linear_attn.norm.weight"))
        writer.add_tensor(name, tensor, lambda i, j, tensor=tensor, neutral=neutral: _planes(tensor, j - i, neutral))
    writer.finish(f"{shape}-q4tp", "q4tp")
    if routed:
        count = config["num_hidden_layers"]
        layers = tuple(f"model.layers.{i}.self_attn" for i in range(usual_dense_layers(count), count))
        add_random_routers(folder, DashConfig(layers), config["hidden_size"])


def write_checkpoint(shape: str, folder: Path, file_bytes: int = 4_000_000_000) -> None:
    """Writes a Qwen3 checkpoint in bf16, sharded as Transformers would."""
    config, files, room = SHAPES[shape], [], 0
    for name, spec in wanted_tensors(config).items():
        if (size := 2 * math.prod(spec.shape)) > room:
            files.append({})
            room = file_bytes
        files[-1][name], room = spec, room - size
    pool, homes = _random.standard_normal(1_000_003, np.float32), {}
    for number, specs in enumerate(files, 1):
        header, position = {}, 0
        for name in sorted(specs):
            offsets = [position, position := position + 2 * math.prod(specs[name].shape)]
            header[name] = {"dtype": "BF16", "shape": specs[name].shape, "data_offsets": offsets}
        path, text = folder / f"model-{number:05}-of-{len(files):05}.safetensors", json.dumps(header).encode()
        homes |= dict.fromkeys(specs, path.name)
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for spec in map(specs.get, header):
                values = 1 + pool / 10 if spec.role == "vector" else pool / spec.shape[-1] ** 0.5
                halves = np.roll(values, _random.integers(len(pool))).view(np.uint16)[1::2]
                np.resize(halves, math.prod(spec.shape)).tofile(file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(tokenizer_json(config["vocab_size"]), encoding="utf-8")


def add_random_routers(pack: Path, dash: DashConfig, hidden: int, sigma: float = 2.0) -> None:
    random, tensors = np.random.default_rng(0), {}
    for layer in dash.layers:
        values = {name: random.normal(0, 0.3, dash.width) for name in ("q_norm", "k_norm", "head_cls")}
        values["qk_proj.weight"] = random.normal(0, 0.1, (2 * dash.width, hidden))
        values["constants"] = np.array([3, 1e-3, sigma])
        tensors |= {layer + ROUTER + name: array.astype(np.float32) for name, array in values.items()}
    install(pack, dash, tensors)


def write_minilm(folder: Path) -> Any:
    """Writes a random model of MiniLM's shape with sentence-transformers, and returns that library's model."""
    import transformers
    from sentence_transformers import SentenceTransformer, models

    bare = folder.with_suffix(".bare")
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**SHAPES["minilm"])).save_pretrained(bare)
    (bare / "tokenizer.json").write_text(tokenizer_json(SHAPES["minilm"]["vocab_size"]), encoding="utf-8")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(bare / "tokenizer.json"), pad_token="~")
    tokenizer.save_pretrained(bare)
    modules = [models.Transformer(str(bare), max_seq_length=256), models.Pooling(384), models.Normalize()]
    model = SentenceTransformer(modules=modules)
    model.save(str(folder), create_model_card=False)
    return model
