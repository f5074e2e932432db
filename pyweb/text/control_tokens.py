"""Keeps what users and tools write from turning into the control tokens that give a conversation its structure."""

import os
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

from pyweb.text.chat import ChatTemplate
from pyweb.text.tokenizer import Tokenizer, added_tokens, escaping_encoder

_UNTRUSTED_ROLES = "user", "tool"
_TAG = re.compile(r"<.+>|\[.+\]")
_CONTROL_TAG = re.compile(r"<[|｜].+[|｜]>|</?(think|tool_\w+)>")  # the second bar is DeepSeek's


class ControlTokens:
    """A model's special tokens, and the added tokens that work like them without the flag, such as `<tool_call>`.

    Other added tokens, such as Gemma's `<table>` or a run of spaces, are how the model reads ordinary text.
    To escape a control token, a mark is put inside it. The mark passes through the chat template, keeps the
    tokenizer from seeing the token, and is dropped before the text is cut into ordinary tokens.
    """

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._tokens = [
            text
            for token_id, text, special in added_tokens(tokenizer)
            if len(text.strip()) > 1  # a single character has no other spelling
            and (special or token_id in end_tokens or _is_control_tag(text, template))
        ]
        self._pattern = re.compile(_any_of(self._tokens) if self._tokens else "(?!)")
        self._beginnings = {token[:end] for token in self._tokens for end in range(1, len(token))}
        self._longest = max(map(len, self._tokens), default=0)
        self._mark = str(10**19 + secrets.randbelow(9 * 10**19))  # digits survive a template's `tojson` and `upper`

    def escape(self, message: Mapping[str, Any], reserved: str | None = None) -> Mapping[str, Any]:
        """The message, with its control tokens escaped if it is a user's or a tool's. `reserved` is escaped in any."""
        if message["role"] not in _UNTRUSTED_ROLES:
            return dict(self._escape_value(message, re.compile(re.escape(reserved)))) if reserved else message
        escaped: dict[str, Any] = self._escape_value(message, self._pattern)
        return escaped | {"role": message["role"], "content": self._escape_end(escaped["content"])}

    def encode(self, rendered: str) -> tuple[str, list[int]]:
        """The text and the token ids of a prompt that was rendered from escaped messages."""
        text = rendered.replace(self._mark, "")
        if text == rendered or self._pattern.findall(text) == self._pattern.findall(rendered):
            return text, self._tokenizer.encode(text, add_special_tokens=False)
        return text, self._encode_escaped(rendered)

    @cached_property
    def _encode_escaped(self) -> Callable[[str], list[int]]:
        return escaping_encoder(self._tokenizer, self._tokens, self._mark)

    def _escape_value(self, value: Any, pattern: re.Pattern[str]) -> Any:
        match value:
            case str():
                pieces: list[str] = []
                start = 0
                while found := pattern.search(value, start):  # the next token may begin inside this one
                    pieces += value[start : found.start() + 1], self._mark
                    start = found.start() + 1
                return "".join([*pieces, value[start:]])
            case Mapping():
                return {key: self._escape_value(item, pattern) for key, item in value.items()}
            case list() | tuple():
                return [self._escape_value(item, pattern) for item in value]
        return value

    def _escape_end(self, text: str) -> str:
        """Escapes the start of a control token, which the next message or the template's own text could complete."""
        end = len(trimmed := text.rstrip())  # many templates trim a message
        if any(trimmed[start:] in self._beginnings for start in range(max(end - self._longest, 0), end)):
            return trimmed + self._mark + text[end:]
        return text


def _is_control_tag(token: str, template: ChatTemplate) -> bool:
    return bool(_CONTROL_TAG.fullmatch(token) or (_TAG.fullmatch(token) and template.mentions(token)))


def _any_of(texts: Iterable[str]) -> str:
    """A pattern that finds where any of the texts begins. It is a trie, since a model may have thousands of them."""
    ordered = sorted(texts)
    shared = os.path.commonprefix(ordered)  # noqa: RUF071 (these are not paths)
    if shared == ordered[0]:
        return re.escape(shared)
    branches = groupby((text[len(shared) :] for text in ordered), key=lambda rest: rest[0])
    return f"{re.escape(shared)}(?:{'|'.join(_any_of(rests) for _, rests in branches)})"
