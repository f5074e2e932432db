"""Translates a GGUF file's vocabulary to the files of a Hugging Face tokenizer that gives llama.cpp's ids."""

import re
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pyweb.errors import Unsupported
from pyweb.weights.gguf.reader import MAX_ITEMS, Metadata
from pyweb.weights.parsing import damaged

Json = dict[str, Any]

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
"""The values of `token_type` that mark an added token."""
_SPACE = "▁"
_LONGEST_PIECE = 256
"""A limit on token length, since finding a token's merges is quadratic in it. SentencePiece's default is 16."""
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_END_TOKENS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<eos>",
    "<EOT>",
    "_<EOT>",
    "<end_of_utterance>",
    "<｜end▁of▁sentence｜>",
)
"""A file often names only one of the tokens that end a reply, so llama.cpp knows these by their spelling."""
_INFILL_ENDS = ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|fim_repo|>", "<|repo_name|>", "<reponame>", "<|file_sep|>")
"""Fill-in-the-middle models end an infill with padding, or by beginning another repository or file."""

_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_GPT2 = _BYTES | {"use_regex": True}
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class PreTokenizer:
    """The pre-tokenizer that a byte-level BPE vocabulary names in `tokenizer.ggml.pre`."""

    steps: tuple[Json, ...]
    ignore_merges: bool = False
    """If set, a word that is itself a token is not built up by merges."""
    adds_bos: bool = False


def _words(digits: str, letters: str = r"\p{L}") -> tuple[Json, ...]:
    return _split(rf"{_CONTRACTION}|{_BEFORE_WORD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}")


def _cased_words(digits: str, ending: str = "") -> tuple[Json, ...]:
    """Words that also end before a capital. Like llama.cpp, this knows the case of only the letters A to Z."""
    upper, lower = r"(?:(?![a-z])\p{L})", r"(?:(?![A-Z])\p{L})"
    words = f"{_BEFORE_WORD}{upper}*{lower}+{ending}|{_BEFORE_WORD}{upper}+{lower}*{ending}"
    return _split(rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}")


def _split(pattern: str) -> tuple[Json, ...]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}, _BYTES


_LLAMA3 = PreTokenizer(_words(r"\p{N}{1,3}"), ignore_merges=True, adds_bos=True)
PRE_TOKENIZERS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2"), _LLAMA3),
    **dict.fromkeys(("smaug-bpe", "dbrx"), PreTokenizer(_LLAMA3.steps)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer(_words(r"\p{N}"))),
    **dict.fromkeys(("smollm", "refact"), PreTokenizer(({"type": "Digits", "individual_digits": True}, _GPT2))),
    "qwen35": PreTokenizer(_words(r"\p{N}", r"\p{L}\p{M}")),
    "tekken": PreTokenizer(_cased_words(r"\p{N}"), ignore_merges=True, adds_bos=True),
    "gpt-4o": PreTokenizer(_cased_words(r"\p{N}{1,3}", f"{_CONTRACTION}?")),
    "gpt-2": PreTokenizer((_GPT2,)),
}


def pre_tokenizer(metadata: Metadata) -> PreTokenizer | None:
    """Returns None for a SentencePiece vocabulary, which has no pre-tokenizer."""
    if metadata.choice("tokenizer.ggml.model", ("gpt2", "llama", "gemma4")) != "gpt2":
        return None
    if "tokenizer.ggml.pre" not in metadata:
        cause = f"{metadata.where} does not say how its text is split (tokenizer.ggml.pre)"
        raise Unsupported(f"{cause}; use a newer file of the model")
    return PRE_TOKENIZERS[metadata.choice("tokenizer.ggml.pre", PRE_TOKENIZERS)]


class GgufVocabulary:
    def __init__(self, metadata: Metadata, rows: int) -> None:
        """Tokens past the token table's `rows` are left out."""
        self._metadata, self._settings = metadata, metadata.under("tokenizer.ggml")
        self._pre = pre_tokenizer(metadata)
        self._is_gemma4 = self._settings.text("model") == "gemma4"  # SentencePiece's pieces, with ranked merges
        tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(self._settings.texts("tokens"))]
        self._listed, tokens = len(tokens), tokens[:rows]
        self._kinds = self._settings.numbers("token_type", self._listed)
        # Padding tokens only fill the token table's spare rows, and must never be generated.
        while tokens and re.fullmatch(r"\[PAD\d+\]", tokens[-1]):
            tokens.pop()
        self._tokens = tokens
        self._ids = {token: index for index, token in enumerate(tokens)}
        if len(self._ids) < len(tokens):
            twice = next(token for index, token in enumerate(tokens) if self._ids[token] != index)
            raise damaged(metadata.where, f"its vocabulary has {twice!r:.60} twice")
        defaults = {} if self._pre else {"unknown": 0, "bos": 1, "eos": 2}
        named = {role: self._named(role, defaults.get(role)) for role in ("unknown", "bos", *_END_ROLES)}
        self._roles = {role: token for role, token in named.items() if token is not None}

    def tokenizer(self) -> Json:
        added: dict[float, bool] = {_UNKNOWN: True, _CONTROL: True, _USER_DEFINED: False}
        special = {index: added[kind] for index, kind in enumerate(self._kinds[: len(self._tokens)]) if kind in added}
        special |= dict.fromkeys(self._end_ids(), True)
        flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        # Phi-3's tokenizer drops the white space after most of its tags. Only the model's name tells llama.cpp so.
        is_phi3 = re.search("phi-?3", self._metadata.text("general.name", ""), re.IGNORECASE) is not None
        stripping = {index for index in special if is_phi3 and self._tokens[index] not in _PHI3_UNSTRIPPED}
        return {
            "version": "1.0",
            "added_tokens": [
                {
                    "id": index,
                    "content": self._tokens[index],
                    "special": special[index],
                    **flags,
                    "rstrip": index in stripping,
                }
                for index in sorted(special)
            ],
            "post_processor": self._post_processor(),
            **(self._byte_level(self._pre) if self._pre else self._sentence_piece()),
        }

    def tokenizer_config(self) -> Json:
        names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token"}
        config: Json = {name: self._roles[role] for role, name in names.items() if role in self._roles}
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        if templates := {name: self._metadata.text(key) for name, key in keys.items() if key in self._metadata}:
            config["chat_template"] = [{"name": name, "template": template} for name, template in templates.items()]
        return config

    def generation_config(self) -> Json:
        sampling = self._metadata.under("general.sampling")
        # Rounding undoes the storage as f32, which turns 0.95 into 0.949999988.
        config: Json = {name: round(sampling.number(key), 6) for key, name in _SAMPLING.items() if key in sampling}
        if "top_k" in sampling:
            config["top_k"] = max(sampling.whole("top_k"), 0)
        return config | {"eos_token_id": self._end_ids()}

    def _named(self, role: str, default: int | None) -> str | None:
        key = f"{role}_token_id"
        if default is None and key not in self._settings:
            return None
        index = self._settings.whole(key, default)
        if index in (-1, 0xFFFFFFFF):  # Two ways to write "none".
            return None
        if not 0 <= index < len(self._tokens):
            raise self._settings.wrong(key, f"one of its {len(self._tokens):,} tokens")
        return self._tokens[index]

    def _end_ids(self) -> list[int]:
        tokens = [*(self._roles.get(role) for role in _END_ROLES), *_END_TOKENS, *_INFILL_ENDS]
        if "<|tool_response>" in self._ids:  # Gemma's `</s>` is HTML's tag, whatever Gemma 4's files say of it.
            tokens = [token for token in tokens if token != "</s>"]
        elif "</s>" in self._ids and self._kinds[self._ids["</s>"]] == _CONTROL:
            tokens.append("</s>")
        return sorted({self._ids[token] for token in tokens if token in self._ids})

    def _post_processor(self) -> Json | None:
        def added(role: str, default: bool) -> list[str]:
            # Gemma 4's first files wrongly say to add no BOS, and llama.cpp overrules them.
            if not (self._settings.flag(f"add_{role}_token", default) or (role == "bos" and self._is_gemma4)):
                return []
            if role not in self._roles:
                raise damaged(self._metadata.where, f"it adds a token to each text, and has no {role}_token_id")
            return [self._roles[role]]

        before, after = added("bos", self._pre.adds_bos if self._pre else True), added("eos", False)
        if not before + after:
            return None

        def around(text: str) -> list[Json]:
            opening, closing = (
                [{"SpecialToken": {"id": token, "type_id": 0}} for token in end] for end in (before, after)
            )
            return [*opening, {"Sequence": {"id": text, "type_id": 0}}, *closing]

        tokens = {token: {"id": token, "ids": [self._ids[token]], "tokens": [token]} for token in before + after}
        pair = around("A") + around("B")
        return {"type": "TemplateProcessing", "single": around("A"), "pair": pair, "special_tokens": tokens}

    def _listed_merges(self) -> list[tuple[str, str]]:
        def pair(merge: str) -> tuple[str, str]:
            left, _, right = merge.partition(" ")
            if merge.count(" ") != 1 or not (left in self._ids and right in self._ids and left + right in self._ids):
                raise damaged(self._metadata.where, f"its merge {merge!r:.60} is not made of its tokens")
            return self._pair(left, right)

        return [*map(pair, self._settings.texts("merges"))]

    def _pair(self, left: str, right: str) -> tuple[str, str]:
        """A merge that shares the vocabulary's strings. A million copies would not fit a tab's heap."""
        return self._tokens[self._ids[left]], self._tokens[self._ids[right]]

    def _byte_level(self, pre: PreTokenizer) -> Json:
        merges = self._listed_merges()
        return {
            "normalizer": None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre.steps},
            "decoder": _BYTES,
            "model": {"type": "BPE", "ignore_merges": pre.ignore_merges, "vocab": self._ids, "merges": merges},
        }

    def _sentence_piece(self) -> Json:
        needed = (f"<0x{byte:02X}>" for byte in range(256) if byte >= 128 or chr(byte) not in self._ids)
        if missing := [token for token in needed if token not in self._ids]:
            cause = f"{self._metadata.where} has no token {missing[0]}"
            raise Unsupported(f"{cause}; pyweb reads only SentencePiece vocabularies that have a token for each byte")
        normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
        decoders: list[Json] = [
            {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        if self._settings.flag("add_space_prefix", not self._is_gemma4):  # It goes before each run of non-special text.
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        model = {"type": "BPE", "byte_fallback": True, "fuse_unk": True, "unk_token": self._roles.get("unknown")}
        merges = self._listed_merges() if self._is_gemma4 else self._merges_by_score()
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": None,
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": model | {"vocab": self._ids, "merges": merges},
        }

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """Derives ranked BPE merges from SentencePiece's scores.

        SentencePiece joins the two neighbours that make the best-scoring token, and on a tie the leftmost pair. BPE
        ranks cannot tie, so the merge with the longer left side goes first, which is right for Llama 2's space runs.
        """
        ids, scores = self._ids, self._settings.numbers("scores", self._listed)
        if any(len(token) > _LONGEST_PIECE for token in ids):
            raise damaged(self._metadata.where, f"one of its tokens has over {_LONGEST_PIECE} characters")
        splits = (
            self._pair(token[:cut], token[cut:])
            for token in self._tokens
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        )
        if len(found := list(islice(splits, MAX_ITEMS + 1))) > MAX_ITEMS:
            raise damaged(self._metadata.where, f"its tokens can be joined in over {MAX_ITEMS:,} ways")
        # Three stable sorts take far less memory than one by a tuple.
        found.sort()
        found.sort(key=lambda pair: len(pair[0]), reverse=True)
        found.sort(key=lambda pair: scores[ids[pair[0] + pair[1]]], reverse=True)
        return found
