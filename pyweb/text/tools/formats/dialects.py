"""The call formats whose arguments are JSON in another spelling: Gemma 4's and LFM's.

Each is parsed by respelling it as JSON, and constrained by JSON's rules with a `Layout` of its own.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pyweb.text.grammar.automata import Pattern
from pyweb.text.grammar.derivatives import not_starting_with
from pyweb.text.grammar.json_rules import JsonValue, Layout, to_json
from pyweb.text.grammar.patterns import matching
from pyweb.text.grammar.rules import NOTHING, Lazy, Rule, branch_on_byte, byte_class, choice, literal, repeat, sequence
from pyweb.text.grammar.schema import compiled
from pyweb.text.grammar.strings import String
from pyweb.text.tools.definitions import NAME, Tool
from pyweb.text.tools.formats.base import (
    PYTHON_WORDS,
    Call,
    CallFormat,
    end_of_closing_tag,
    named_arguments,
    python_words,
    read_json,
)

_QUOTE = '<|"|>'
_WORD = r"[\w.-]+"
_WORD_BYTES = bytes(byte for byte in range(128) if re.fullmatch(_WORD, chr(byte)))


def _bare_key(names: String, listed: list[str], closing: str) -> Rule:
    """The name of an additional property, with no quotes, and then `closing`."""
    if names == String():
        return _word_except(frozenset(name.encode() for name in ("", *listed)), closing)
    word = _WORD if names.patterns or names.least < 2 else f"(?=.{{{names.least}}}){_WORD}"
    return matching(names.patterns | {Pattern(word, whole=True)}, names.most, closing)


def _word_except(taken: frozenset[bytes], closing: str) -> Rule:
    """The rest of a word that is none of `taken`, and then `closing`."""
    if not taken:
        return sequence(repeat(byte_class(_WORD_BYTES)), literal(closing))
    tails = {byte: frozenset(word[1:] for word in taken if word and word[0] == byte) for byte in _WORD_BYTES}
    longer = branch_on_byte({byte: Lazy(_word_except, (tail, closing)) for byte, tail in tails.items()})
    return longer if b"" in taken else choice(longer, literal(closing))


class _Dialect(CallFormat):
    string: str
    """The pattern of a string, closed or not."""

    def length(self, text: str, constrained: bool) -> int | None:
        return end_of_closing_tag(text, self.tags[1], self.string)


class Gemma4(_Dialect):
    """Gemma 4's calls: keys are bare and sorted, and a string is any text between two special tokens."""

    tags = ("<|tool_call>", "<tool_call|>", _QUOTE)
    separator = ""
    example = f"<|tool_call>call:probe{{key:{_QUOTE}value{_QUOTE}}}<tool_call|>"
    string = rf"{re.escape(_QUOTE)}(?P<text>.*?)(?:{re.escape(_QUOTE)}|\Z)"

    def openings(self, tools: Mapping[str, Tool]) -> list[str]:
        return [f"{self.tags[0]}call:"]

    def read(self, text: str, tools: Mapping[str, Tool], constrained: bool) -> list[Call]:
        def respell(found: re.Match[str]) -> str:
            quoted = found["key"] or found["text"]
            return PYTHON_WORDS[found[0]] if quoted is None else to_json(quoted)

        inside = text.removeprefix(self.tags[0]).removesuffix(self.tags[1]).strip().removeprefix("call:")
        name, brace, rest = inside.partition("{")
        pattern = rf"{self.string}|(?<![\w.-])(?P<key>{_WORD})(?=:)|\bNone\b"
        try:
            arguments = read_json(re.sub(pattern, respell, brace + rest, flags=re.DOTALL))
        except ValueError:
            return []
        return [(name, arguments)] if NAME.fullmatch(name) else []

    def rule(self, tool: Tool) -> Rule:
        arguments = compiled(json.loads(json.dumps(tool.parameters, sort_keys=True)), _GemmaLayout.whole, tool.enforce)
        return sequence(literal(f"{self.tags[0]}call:{tool.name}"), arguments, literal(self.tags[1]))


@dataclass(frozen=True)
class _GemmaLayout(Layout):
    @classmethod
    def whole(cls, arguments: JsonValue) -> Rule:
        return arguments.rule(cls(0, 0))

    def separator(self) -> Rule:
        return literal(",")

    def key(self, name: str) -> str:
        return f"{name}:" if re.fullmatch(_WORD, name) else f"{_QUOTE}{name}{_QUOTE}:"

    def other_key(self, names: String, listed: list[str]) -> Rule:
        quoted = NOTHING if names == String() else sequence(literal(_QUOTE), names.until(_QUOTE), literal(":"))
        return choice(_bare_key(names, listed, ":"), quoted)

    def scalars(self, value: JsonValue) -> Rule:
        if value.constants:
            return choice(*(literal(self._written(each)) for each in value.constants))
        unquoted = not_starting_with(value.scalars, b'"')
        return choice(unquoted, sequence(literal(_QUOTE), value.string.until(_QUOTE)) if value.string else NOTHING)

    def _written(self, constant: Any) -> str:
        match constant:
            case str():
                return f"{_QUOTE}{constant}{_QUOTE}"
            case list():
                return f"[{','.join(map(self._written, constant))}]"
            case dict():
                return f"{{{','.join(self.key(name) + self._written(each) for name, each in constant.items())}}}"
        return to_json(constant)


class Lfm(_Dialect):
    """LFM's calls: a Python list of calls with keyword arguments, whose values may also be JSON."""

    tags = ("<|tool_call_start|>", "<|tool_call_end|>")
    separator = ""
    example = "<|tool_call_start|>[probe(key='value')]<|tool_call_end|>"
    string = r"""(?P<quote>["'])(?P<text>(?:\\.|(?!(?P=quote))[^\\])*+)(?:(?P=quote)|\\?\Z)"""

    def openings(self, tools: Mapping[str, Tool]) -> list[str]:
        return [f"{self.tags[0]}["]

    def read(self, text: str, tools: Mapping[str, Tool], constrained: bool) -> list[Call]:
        def respell(found: re.Match[str]) -> str:
            if found["quote"]:
                requoted = {"\\'": "'", '"': '\\"'}
                return '"' + re.sub(r'\\.|"', lambda each: requoted.get(each[0], each[0]), found["text"]) + '"'
            if found[0].endswith("("):
                return f'"{found["word"]}", {{'
            return f'"{found["word"]}":' if found["word"] else PYTHON_WORDS.get(found[0], "}")

        pattern = rf"{self.string}|(?<![\w.:/-])(?P<word>{NAME.pattern})\s*[(=]|\)|\b(?:True|False|None)\b"
        inside = text.removeprefix(self.tags[0]).removesuffix(self.tags[1])
        try:
            listed = read_json(re.sub(pattern, respell, inside, flags=re.DOTALL))
        except ValueError:
            return []
        alternates = [*map(type, listed)] == [str, dict] * (len(listed) // 2)  # a name, then its arguments
        return [*zip(listed[::2], listed[1::2], strict=True)] if alternates else []

    def rule(self, tool: Tool) -> Rule:
        arguments = compiled(tool.parameters, _KeywordLayout.whole, tool.enforce)
        return sequence(literal(f"{self.tags[0]}[{tool.name}"), arguments, literal(f"]{self.tags[1]}"))

    @classmethod
    def written(cls, calls: list[Call]) -> str:
        words = {meaning: word for word, meaning in PYTHON_WORDS.items()}

        def keywords(arguments: Mapping[str, Any]) -> str:
            values = (words.get(text, text) for text in map(to_json, arguments.values()))
            return ", ".join(f"{key}={value}" for key, value in zip(arguments, values, strict=True))

        listed = ", ".join(f"{name}({keywords(arguments)})" for name, arguments in calls)
        return f"{cls.tags[0]}[{listed}]{cls.tags[1]}"


@dataclass(frozen=True)
class _KeywordLayout(Layout):
    """Keyword arguments. A value is JSON on one line, or True, False or None."""

    @classmethod
    def whole(cls, arguments: JsonValue) -> Rule:
        return named_arguments(arguments, cls(1, 0), _WORD)

    def inside(self) -> set[Layout]:
        return {Layout(self.level + 1, 0)}

    def enclose(self, brackets: str, members: Rule, allow_empty: bool) -> Rule:
        return super().enclose("()", members, allow_empty)

    def key(self, name: str) -> str:
        return f"{name}="

    def other_key(self, names: String, listed: list[str]) -> Rule:
        return _bare_key(names, listed, "=")

    def scalars(self, value: JsonValue) -> Rule:
        return choice(value.scalars, python_words(value.scalars))
