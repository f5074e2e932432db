"""Values as Qwen3.5 writes them: a string bare, and anything else as JSON, or as Python's True, False and None."""

from typing import Any

from pyweb.calling.format import read_json
from pyweb.calling.hints import TYPE_NAMES
from pyweb.grammar import Rule, accepts, choice, literal, not_starting_with, sequence, text_until
from pyweb.grammar.keywords import Keywords
from pyweb.grammar.schema import as_json
from pyweb.grammar.shapes import JsonValue

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def bare_rule(value: JsonValue, end: str) -> Rule:
    """The value, and then `end`."""
    unquoted = not_starting_with(as_json(value), b'"')
    words = [literal(word) for word, meaning in _PYTHON_WORDS.items() if accepts(unquoted, meaning)]
    rules = [sequence(choice(unquoted, *words), literal(end))]
    for leaf in value.leaves():
        rules += [literal(text + end) for text in leaf.constants if isinstance(text, str)]
        if string := leaf.string:
            least, most, format = string
            rules.append(sequence(format, literal(end)) if format else text_until(end, least, most))
    return choice(*rules)


def read_held(text: str, value: JsonValue) -> Any:
    """What `bare_rule` allowed: it was written as JSON if that fits, and otherwise as a string."""
    written = _PYTHON_WORDS.get(text, text)
    is_string = text.startswith('"') or any(text in leaf.constants for leaf in value.leaves())
    return text if is_string or not accepts(as_json(value), written) else read_json(written)


def read_free(text: str, options: list[Keywords]) -> Any:
    """The text itself, unless it is JSON of another kind that suits one of these schemas."""
    try:
        value = read_json(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    if isinstance(value, str) or any(text in _constants(option) for option in options):
        return text
    types = {name for option in options for name in _types(option)}
    suits = TYPE_NAMES[type(value)] in types or (type(value) is int and "number" in types)
    return value if suits or "string" not in types else text


def _constants(option: Keywords) -> list[Any]:
    listed = option.get("enum")
    if "const" in option:
        return [option["const"]] if not isinstance(listed, list) or option["const"] in listed else []
    return listed if isinstance(listed, list) else []


def _types(option: Keywords) -> list[str]:
    given = option.get("type", list(TYPE_NAMES.values()))
    names = [name for name in TYPE_NAMES.values() if name in (given if isinstance(given, list) else [given])]
    if "enum" not in option and "const" not in option:
        return names
    listed = {TYPE_NAMES[type(value)] for value in _constants(option)}
    listed |= {"integer", "number"} if listed & {"integer", "number"} else set()
    return [name for name in names if name in listed]
