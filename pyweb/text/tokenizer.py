"""`model.tokenizer`: the host's tokenizer, with the same checks and errors in every host.

The bytes that a token stands for, going by the decoder in `tokenizer.json`.

The tokens that `tokenizer_config.json` gives a name, such as `eos_token`.
"""

import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from pyweb.errors import BadArgument, Unsupported
from pyweb.host.protocols import TokenizerBinding
from pyweb.text.limits import check_text_size

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from U+0100 on.
_TO_LATIN_1 = {
    **{byte: byte for byte in _PRINTABLE},
    **dict.fromkeys(_UNPRINTABLE, 0xFFFD),
    **dict(enumerate(_UNPRINTABLE, 0x100)),
}
_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")


def speller(decoder: Mapping[str, Any] | None) -> Callable[[str], bytes]:
    """For a token in the middle of a text: the first may also lose a leading space."""
    steps = list(_steps(decoder or {"type": "none"}))
    kinds = " ".join(step["type"] for step in steps)
    if kinds == "ByteLevel":
        return _byte_level
    replacements = [
        (step["replacement"], " ") if step["type"] == "Metaspace" else (step["pattern"].get("String"), step["content"])
        for step in steps
        if step["type"] in ("Metaspace", "Replace")
    ]
    if not (
        re.fullmatch("((Metaspace|Replace) )*(ByteFallback )?(Fuse (Strip )?)?", kinds + " ")
        and all(old for old, _ in replacements)
        and all(step["content"] == " " for step in steps if step["type"] == "Strip")
    ):
        raise Unsupported(
            f"this model's tokens cannot be held to a schema, because of its decoder ({kinds!r:.80}); "
            "use a model with a byte-level or SentencePiece vocabulary"
        )
    has_fallback = "ByteFallback" in kinds

    def spell(token: str) -> bytes:
        for old, new in replacements:
            token = token.replace(old, new)
        return bytes.fromhex(byte[1]) if has_fallback and (byte := _FALLBACK.fullmatch(token)) else token.encode()

    return spell


def _steps(decoder: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    if decoder["type"] != "Sequence":
        yield decoder
    for step in decoder.get("decoders", []):
        yield from _steps(step)


def _byte_level(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # an added token that is not in the alphabet stands for itself
        return token.encode()


def named_tokens(tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """What Transformers calls `special_tokens_map`."""
    entries = {name: token for name, token in tokenizer_config.items() if name.endswith("_token")}
    for group in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(tokenizer_config.get(group), Mapping):  # as a list, it names nothing
            entries |= tokenizer_config[group]
    # Older files hold {"content": "</s>", "lstrip": false, ...}. Flags such as `add_bos_token` are not tokens.
    contents = {name: token.get("content") if isinstance(token, Mapping) else token for name, token in entries.items()}
    return {name: content for name, content in contents.items() if isinstance(content, str)}


class Tokenizer:
    def __init__(self, binding: TokenizerBinding) -> None:
        self._binding = binding
        self._size = binding.size

    @property
    def size(self) -> int:
        """One more than the largest token id. A model's token table may have more rows."""
        return self._size

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """`add_special_tokens` adds those that the model expects around any text, such as a beginning-of-text token."""
        return self._binding.encode(_checked_text(text), add_special=bool(add_special_tokens))

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        try:
            checked = [operator.index(token_id) for token_id in ids]
        except TypeError as error:
            raise BadArgument(f"Token ids must be a list of integers: {error}.") from None
        for token_id in checked:
            if not 0 <= token_id < self._size:
                raise BadArgument(f"There is no token {token_id}: this tokenizer's ids are 0 to {self._size - 1}.")
        return self._binding.decode(checked, skip_special=bool(skip_special_tokens)) if checked else ""

    def token_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it, such as `<|im_end|>`, or None."""
        return self._binding.token_id(_checked_text(token))


def token_bytes(tokenizer: Tokenizer, shown: Collection[str] = ()) -> list[bytes]:
    """What each token adds to a text's UTF-8, by id. A special token adds nothing, unless it is in `shown`."""
    vocabulary = tokenizer._binding.vocabulary()
    spelt = list(map(speller(vocabulary.decoder), vocabulary.tokens))
    for token_id in vocabulary.special.difference(map(tokenizer.token_id, shown)):
        spelt[token_id] = b""
    return spelt


def _checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise BadArgument(f"The tokenizer takes a string, not {type(text).__name__}.")
    check_text_size(len(text), "text")  # before a copy is made
    try:
        check_text_size(len(text.encode()), "text")
    except UnicodeEncodeError as error:
        raise BadArgument(
            f"The text is not valid Unicode: it has a lone surrogate, U+{ord(text[error.start]):04X}, "
            f"at index {error.start}. Remove it, or read the text in the encoding that it was written in."
        ) from None
    return text
