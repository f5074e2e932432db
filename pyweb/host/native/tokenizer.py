"""The `tokenizers` library, 0.23 or 1.x."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import tokenizers

from pyweb.errors import LoadError
from pyweb.host.protocols import Blob, Vocabulary

_LONG_TEXT = 20_000
"""A text of this many characters takes `tokenizers` 0.23 about 15 ms to encode."""
_MANY_TEXTS = 16


class NativeTokenizer:
    """A `TokenizerBinding` for the text of a `tokenizer.json`."""

    def __init__(self, definition: Blob) -> None:
        try:
            self._definition = definition.read()
            self._tokenizer, self._decoder = _load(self._definition.decode("utf-8"))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # 0.23 raises a bare Exception, and a Rust panic is a BaseException
            raise LoadError(
                f"tokenizers {tokenizers.__version__} cannot read tokenizer.json ({str(error)[:200]!r}); "
                "fetch or convert the model again, or upgrade tokenizers"
            ) from error
        # Ids may have gaps, so the size is not the number of tokens.
        self._size: int = max(self._tokenizer.get_vocab().values(), default=-1) + 1

    @property
    def size(self) -> int:
        return self._size

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        return _encode(self._tokenizer, [text], add_special)[0]

    def encode_batch(self, texts: Sequence[str], *, add_special: bool) -> list[list[int]]:
        return _encode(self._tokenizer, texts, add_special)

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        is_0_x = hasattr(self._tokenizer, "no_padding")
        encoding = self._tokenizer.encode(first, second) if is_0_x else self._tokenizer.encode((first, second))
        return encoding.ids, encoding.type_ids

    def decode(self, ids: Sequence[int], *, skip_special: bool) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=skip_special)
        return text

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._tokenizer.token_to_id(token)
        return token_id

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(
            [self._tokenizer.id_to_token(token_id) or "" for token_id in range(self._size)],
            frozenset(token_id for token_id, _, special in self.added_tokens() if special),
        )

    def decoder(self) -> dict[str, Any] | None:
        return json.loads(self._decoder.__getstate__()) if self._decoder else None

    def added_tokens(self) -> list[tuple[int, str, bool]]:
        is_1_x = hasattr(self._tokenizer, "added_tokens")
        added = self._tokenizer.added_tokens if is_1_x else self._tokenizer.get_added_tokens_decoder()
        return sorted((token_id, token.content, token.special) for token_id, token in added.items())

    def escaping_encoder(self, tokens: Sequence[str], mark: str) -> Callable[[str], list[int]]:
        # The library can turn off only all special tokens at once, and no other added one, so this loads a variant.
        definition, escapable = json.loads(self._definition), set(tokens)
        for token in definition["added_tokens"]:
            if token["content"] in escapable:
                token["normalized"] = False
        drop_mark = {"type": "Replace", "pattern": {"String": mark}, "content": ""}
        own = [definition["normalizer"]] if definition.get("normalizer") else []
        definition["normalizer"] = {"type": "Sequence", "normalizers": [drop_mark, *own]}
        variant, _ = _load(json.dumps(definition))
        return lambda text: _encode(variant, [text], add_special=False)[0]


def _encode(tokenizer: Any, texts: Sequence[str], add_special: bool) -> list[list[int]]:
    # 0.23 releases the GIL only for a batch. That starts a pool of threads, which a few short texts can do without.
    if (len(texts) > _MANY_TEXTS or sum(map(len, texts)) > _LONG_TEXT) and hasattr(tokenizer, "encode_batch_fast"):
        return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=add_special)]
    return [tokenizer.encode(text, add_special_tokens=add_special).ids for text in texts]


def _load(definition: str) -> tuple[Any, Any]:
    """The tokenizer and its decoder. The file's truncation and padding would silently change a prompt, so they go."""
    tokenizer: Any = tokenizers.Tokenizer.from_str(definition)
    if hasattr(tokenizer, "compile"):  # 1.x
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile(), tokenizer.decoder
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer, tokenizer.decoder
