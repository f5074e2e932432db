"""GGUF files and texts, for which tools/fixtures/llama_cpp.py records llama.cpp's ids and logits."""

import json
from collections import Counter

import numpy as np
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from tests.support import DATA, TINY
from tests.weights.gguf.writer import from_checkpoint

RECORDED = DATA / "gguf"
MIXED = RECORDED / "mixed.gguf"
LLAMA_CPP_ROUNDING = 0.03
"""llama.cpp rounds the inputs of quantized products to 8 bits, and we do not."""
FAMILIES = ("llama", "llama3", "qwen2", "qwen3", "gemma3", "smollm3", "granite", "olmo2", "ministral3", "phi3")
FAMILIES += ("gemma4", "gemma4_12b", "lfm2", "granitemoe", "qwen3_moe", "qwen3_5_moe")

TEXTS = [
    "Hello there, the theatre's open: we'll see THEY'RE in, and I'd've gone.",
    " a leading space,  two,   three and a trailing one ",
    "in 12345 years, 3.14159 of 1000000 and x2y22",
    "line\nbreaks\n\n\r\n\n  indented\n\tand tabbed \n ",
    "if (a<=b) {{ return [-1]; }}\n\n// ... !!!\n",
    "naïve café, cafe\u0301, 你好世界 🌍 👩‍👩‍👧 Привет",
    " " * 3 + "a" + " " * 9 + "b" + " " * 17 + "c" + " " * 40,
    "<s>user\nthe end</s> the<think>start</think></s><s>",
    "aaaaaaa ababab zebra",
    " ٣ ² １ \u00a0\u3000x",
    "camelCase HTTPServer ÉcoleÉté and/or a:/\n/b</s> \n<think>  x<s> y",
]


def recorded_ids():
    return json.loads((RECORDED / "token_ids.json").read_text("utf-8"))


def _pieces(text, longest=6):
    """Substrings of `text`, commonest first. They cross words, so a wrong pre-tokenizer gives other ids."""
    counts = Counter(text[i : i + n] for n in range(2, longest + 1) for i in range(len(text) - n + 1))
    return [piece for piece, _ in counts.most_common() if not any(mark in piece for mark in ("s>", "k>"))]


_SPECIAL = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
_SPECIAL |= dict.fromkeys(("<think>", "</think>"), TokenType.USER_DEFINED)


def _settings(kinds, **others):
    settings = {"tokens": list(kinds), "token_type": list(map(int, kinds.values())), "bos_token_id": 1}
    return {f"tokenizer.ggml.{key}": value for key, value in (settings | {"eos_token_id": 2} | others).items()}


def byte_level(pre):
    letters = bytes_to_unicode()
    pieces = _pieces("".join(letters[byte] for byte in " ".join(TEXTS).encode()))
    kinds = _SPECIAL | dict.fromkeys([*letters.values(), *pieces], TokenType.NORMAL)
    # No merge makes the last word of "aaaaaaa ababab zebra".
    merges = [f"{piece[:-1]} {piece[-1]}" for piece in pieces if piece[:-1] in kinds and piece != "Ġzebra"]
    return _settings(kinds, model="gpt2", pre=pre, merges=merges)


def sentence_piece(added=(), **others):
    """A vocabulary with Llama 2's runs of spaces, whose scores are equal, and without the rarer characters."""
    text = "".join(character for character in " ".join(TEXTS) if character < "\u0400" and character.isprintable())
    text = text.replace(" ", "▁")
    scores = {piece: -float(rank) for rank, piece in enumerate([*_pieces(text), *sorted(set(text))])}
    scores |= {"▁" * length: -1e9 for length in (2, 4, 8, 5, 16, 12, 13, 3, 6, 7, 9, 10, 11, 14, 15)}
    kinds = _SPECIAL | {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    kinds |= dict.fromkeys(scores, TokenType.NORMAL) | dict.fromkeys(added, TokenType.USER_DEFINED)
    return _settings(kinds, model="llama", scores=[scores.get(token, 0.0) for token in kinds], **others)


def gemma4():
    """SentencePiece's tokens with ranked merges, as the first files had them: they say to add no BOS."""
    settings = sentence_piece(add_space_prefix=False, add_bos_token=False)
    tokens = settings["tokenizer.ggml.tokens"] = [*settings["tokenizer.ggml.tokens"], "\n", "\n\n"]
    settings["tokenizer.ggml.token_type"] += [int(TokenType.NORMAL)] * 2
    merges = [f"{token[:-1]} {token[-1]}" for token in tokens if token[:-1] in tokens and token[-1] in tokens]
    return settings | {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": merges, "tokenizer.ggml.scores": None}


PRE_TOKENIZERS = ("llama-bpe", "llama3", "llama-v3", "smaug-bpe", "qwen2", "deepseek-r1-qwen", "smollm", "gpt-2")
PRE_TOKENIZERS += ("dbrx", "refact", "tekken", "gpt-4o", "lfm2", "qwen35")
VOCABULARIES = {
    **{pre: lambda pre=pre: byte_level(pre) for pre in PRE_TOKENIZERS},
    "llama2": sentence_piece,
    "gemma4": gemma4,
    "with-eos": lambda: sentence_piece(add_eos_token=True),
    "phi3": lambda: sentence_piece(["<|endoftext|>"]) | {"general.name": "Phi 3 Mini, or Phi3"},
    "gemma": lambda: sentence_piece(["\n", "\n\n", *(" " * n for n in range(2, 32))], add_space_prefix=False),
}


def with_end_tokens(*more):
    """A vocabulary with tokens that end a reply by their spelling or by the file's word, and some that do not."""
    ends = ["<end_of_turn>", "<eos>", "<|im_end|>", "<|endoftext|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
    ends += more
    return sentence_piece([*ends, "<|fim_prefix|>", "<|fim_middle|>", "<pad>", "<|im_start|>"], eot_token_id=4)


END_TOKENS = {"end tokens": (), "gemma4's end tokens": ("<turn|>", "<|tool_response>")}


def with_vocabulary(vocabulary):
    """The tiny Llama's metadata and tensors, around another vocabulary."""
    metadata, tensors = from_checkpoint(TINY / "llama")
    metadata = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.ggml.")}
    shape = len(vocabulary["tokenizer.ggml.tokens"]), metadata["llama.embedding_length"]
    return metadata | vocabulary, tensors | {"token_embd.weight": np.zeros(shape, np.float16)}


def wide():
    """One Llama layer of the width that K-quants need, in f32."""
    metadata, _ = from_checkpoint(TINY / "llama")
    sizes = {"block_count": 1, "embedding_length": 256, "feed_forward_length": 256, "attention.head_count": 16}
    metadata |= {f"llama.{key}": size for key, size in sizes.items()}
    rows = {"attn_k": 32, "attn_v": 32} | dict.fromkeys(
        ("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"), 256
    )
    rows = {f"blk.0.{name}": count for name, count in rows.items()}
    rows["token_embd"] = len(metadata["tokenizer.ggml.tokens"])
    random = np.random.default_rng(0)
    tensors = {name: random.normal(0, 1 / 16, (count, 256)) for name, count in rows.items()}
    tensors |= {name: random.uniform(0.5, 1.5, 256) for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm")}
    return metadata, {f"{name}.weight": values.astype(np.float32) for name, values in tensors.items()}
