"""`model.tokenizer`, which gives the host's tokenizer the same checks everywhere, and what its tokens stand for."""

import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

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


class Tokenizer:
    """A model's tokenizer, which converts between text and token ids. Get it from `model.tokenizer`."""

    def __init__(self, binding: TokenizerBinding) -> None:
        self._binding = binding
        self._size = binding.size

    @property
    def size(self) -> int:
        """One more than the largest token id. The model's embedding table may have more rows."""
        return self._size

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Returns the token ids of `text`, with no chat template applied.

        `add_special_tokens` adds the tokens that the model expects around any text, such as BOS.
        Raises `BadArgument` unless the text is valid Unicode, and `ContextOverflow` if it is over 4 MiB.
        """
        return self._binding.encode(_checked_text(text), add_special=bool(add_special_tokens))

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """Returns the text of the token `ids`. An incomplete or invalid character becomes U+FFFD.

        `skip_special_tokens` leaves out tokens such as `<|im_end|>`. Raises `BadArgument` for an unknown id.
        """
        try:
            checked = [operator.index(token_id) for token_id in ids]
        except TypeError as error:
            raise BadArgument(f"token ids must be a list of integers ({error})") from None
        for token_id in checked:
            if not 0 <= token_id < self._size:
                raise BadArgument(f"there is no token {token_id}; this tokenizer's ids are 0 to {self._size - 1}")
        return self._binding.decode(checked, skip_special=bool(skip_special_tokens)) if checked else ""

    def token_id(self, token: str) -> int | None:
        """Returns the id of a token as the vocabulary writes it, such as `<|im_end|>`, or None if there is none."""
        return self._binding.token_id(_checked_text(token))


class PairTemplate(NamedTuple):
    """How a tokenizer joins two texts, such as `[CLS] first [SEP] second [SEP]`."""

    around: list[list[tuple[int, int]]]
    """The special tokens before, between and after the texts, each with its token type."""
    types: list[int]
    """The token type of each text."""

    def join(self, first: Sequence[int], second: Sequence[int]) -> list[tuple[int, int]]:
        """Each token of the pair, with its type."""
        texts = [[(token, kind) for token in text] for text, kind in zip((first, second), self.types, strict=True)]
        return [*self.around[0], *texts[0], *self.around[1], *texts[1], *self.around[2]]


def pair_template(tokenizer: Tokenizer) -> PairTemplate:
    """Reads the template off one encoded pair, so that many documents need their query tokenized only once."""
    text = tokenizer.encode("a", add_special_tokens=False)
    ids, types = tokenizer._binding.encode_pair("a", "a")
    first = ids.index(text[0])
    second = ids.index(text[0], first + len(text))
    pair = list(zip(ids, types, strict=True))
    around = [pair[:first], pair[first + len(text) : second], pair[second + len(text) :]]
    return PairTemplate(around, [types[first], types[second]])


def named_tokens(tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """The tokens that `tokenizer_config.json` names, such as `eos_token`: Transformers' `special_tokens_map`."""
    entries = {name: token for name, token in tokenizer_config.items() if name.endswith("_token")}
    for group in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(tokenizer_config.get(group), Mapping):  # a list of tokens has no names
            entries |= tokenizer_config[group]
    # Older files hold {"content": "</s>", "lstrip": false, ...}. Flags such as `add_bos_token` are not tokens.
    contents = {name: token.get("content") if isinstance(token, Mapping) else token for name, token in entries.items()}
    return {name: content for name, content in contents.items() if isinstance(content, str)}


def added_tokens(tokenizer: Tokenizer) -> list[tuple[int, str, bool]]:
    """The id and the text of each added token, and whether it is special."""
    return tokenizer._binding.added_tokens()


def escaping_encoder(tokenizer: Tokenizer, tokens: Sequence[str], mark: str) -> Callable[[str], list[int]]:
    """A function that encodes a text without its marks. An added token in `tokens` with a mark inside is plain text."""
    encode = tokenizer._binding.escaping_encoder(tokens, mark)
    return lambda text: encode(_checked_text(text))


def encode_batch(tokenizer: Tokenizer, texts: Iterable[str], add_special_tokens: bool) -> list[list[int]]:
    return tokenizer._binding.encode_batch([*map(_checked_text, texts)], add_special=add_special_tokens)


def encode_with_one_bos(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of a text with the special tokens that go around it, but with no BOS added if it begins with one."""
    ids = tokenizer.encode(text)
    if len(ids) > 1 and ids[0] == ids[1]:
        adds_bos = tokenizer.encode("a")[:1] == ids[:1] != tokenizer.encode("a", add_special_tokens=False)[:1]
        return ids[1:] if adds_bos else ids
    return ids


def token_bytes(tokenizer: Tokenizer, shown: Collection[str] = ()) -> list[bytes]:
    """The UTF-8 bytes of each token, by id. A special token has none, unless it is in `shown`."""
    vocabulary = tokenizer._binding.vocabulary()
    pieces = list(map(token_decoder(tokenizer._binding.decoder()), vocabulary.tokens))
    for token_id in vocabulary.special.difference(map(tokenizer.token_id, shown)):
        pieces[token_id] = b""
    return pieces


def decodes_token_by_token(tokenizer: Tokenizer) -> bool:
    """Whether a token in mid-text always stands for the same bytes, as in byte-level and SentencePiece vocabularies."""
    decoder = tokenizer._binding.decoder()
    try:
        token_decoder(decoder)
    except Unsupported:
        return False
    strips = [step for step in _decoder_steps(decoder or {"type": "none"}) if step["type"] == "Strip"]
    return all(step["start"] <= 1 and not step["stop"] for step in strips)


def token_decoder(decoder: Mapping[str, Any] | None) -> Callable[[str], bytes]:
    """A function from a token to its bytes in mid-text, by the `decoder` of `tokenizer.json`."""
    steps = list(_decoder_steps(decoder or {"type": "none"}))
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
            f"this model's tokens cannot be constrained to a schema, because of its decoder ({kinds!r:.80}); "
            "use a model with a byte-level or SentencePiece vocabulary"
        )
    has_fallback = "ByteFallback" in kinds

    def decode(token: str) -> bytes:
        for old, new in replacements:
            token = token.replace(old, new)
        return bytes.fromhex(byte[1]) if has_fallback and (byte := _FALLBACK.fullmatch(token)) else token.encode()

    return decode


def _decoder_steps(decoder: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    if decoder["type"] != "Sequence":
        yield decoder
    for step in decoder.get("decoders", []):
        yield from _decoder_steps(step)


def _byte_level(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # an added token that is not in the alphabet stands for itself
        return token.encode()


def _checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise BadArgument(f"the tokenizer takes a string, not {type(text).__name__}")
    check_text_size(len(text), "text")  # first by characters, before `encode` makes a copy
    try:
        check_text_size(len(text.encode()), "text")
    except UnicodeEncodeError as error:
        raise BadArgument(
            f"the text is not valid Unicode: it has a lone surrogate, U+{ord(text[error.start]):04X}, "
            f"at index {error.start}; remove it, or read the text in the encoding that it was written in"
        ) from None
    return text
