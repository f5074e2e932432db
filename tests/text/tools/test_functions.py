"""Typed functions as tools."""

import enum
import functools
from typing import Annotated, Any, Literal, Optional

import jsonschema
import pytest

from pyweb.errors import BadArgument, Unsupported
from pyweb.text.tools.definitions import as_tool_set, describe
from pyweb.text.tools.hints import hint_schema


class Unit(enum.Enum):
    CELSIUS = "c"
    KELVIN = "k"


def forecast(city: "str", unit: Unit, days: list[int], *, sky: str = "any", extra: dict[str, float] = {}) -> "Nowhere":  # noqa: B006, F821
    """Tells the weather.

    It may be wrong.

    Args:
        city (str): Where to look, such as
            town: Oslo.
        unit: The scale.
        days: Which days.
        sky: The kind. (choices: ["any", "clear"])
        extra: Limits.

    Raises:
        KeyError: For no such city.
    """


def test_a_function_is_described_as_transformers_describes_it():
    assert describe(forecast) == {
        "name": "forecast",
        "description": "Tells the weather.\n\nIt may be wrong.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where to look, such as town: Oslo."},
                "unit": {"type": "string", "enum": ["c", "k"], "description": "The scale."},
                "days": {"type": "array", "items": {"type": "integer"}, "description": "Which days."},
                "sky": {"type": "string", "enum": ["any", "clear"], "description": "The kind."},
                "extra": {"type": "object", "additionalProperties": {"type": "number"}, "description": "Limits."},
            },
            "required": ["city", "unit", "days"],
        },
    }


def test_methods_wrappers_and_coroutines_need_no_docstring():
    class Lamp:
        async def dim(self, level: int): ...

    @functools.cache
    def dim(level: int): ...

    parameters = {"type": "object", "properties": {"level": {"type": "integer"}}, "required": ["level"]}
    assert describe(Lamp().dim) == describe(dim) == {"name": "dim", "description": "", "parameters": parameters}


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (Optional[int], [1, None], ["1", 1.5]),  # noqa: UP045
        (Unit | None, ["c", None], ["CELSIUS"]),
        (Literal["a", 1, Unit.KELVIN], ["a", 1, "k"], ["c", 2]),
        (list[str] | str, ["a", ["a"]], [[1], None]),
        (tuple[int, str], [[1, "a"]], [[1], ["a", 1], [1, "a", 2]]),
        (tuple[bool, ...], [[], [True, False]], [[1]]),
        (dict[str, Any], [{"a": [None]}], [[]]),
        (Annotated[str, "A code.", {"maxLength": 2}], ["ab"], ["abc"]),
    ],
)
def test_a_hint_allows_its_values_alone(hint, good, bad):
    validator = jsonschema.Draft202012Validator(hint_schema(hint, "it"))
    assert [value for value in good + bad if validator.is_valid(value)] == good


def untyped(city): ...
def spread(*cities: str): ...
def custom(when: complex): ...
def numbered(scores: dict[int, str]): ...
def bounded(count: Annotated[int, range(3)]): ...
def unknown(city: "Nowhere"): ...  # noqa: F821


def definition(**function):
    return {"type": "function", "function": {"name": "f"} | function}


@pytest.mark.parametrize(
    ("tools", "choice", "cause"),
    [
        ([untyped], None, "city of untyped has no type hint"),
        ([spread], None, "cities of spread is variadic"),
        ([custom], None, "when of custom has the type .*complex"),
        ([numbered], None, "scores of numbered has the type"),
        ([bounded], None, "annotated with range"),
        ([unknown], None, "Nowhere"),
        ([lambda: 1], None, "write it with `def`"),
        ([functools.partial(forecast, "Oslo")], None, "write it with `def`"),
        (forecast, None, "must be a list"),
        ([{"name": "f"}], None, r"tools\[0\] must be a function, or look like"),
        ([definition(name='a"b')], None, "use only letters"),
        ([definition(parameters={"type": "array"})], None, 'whose type is "object"'),
        ([definition(description={1})], None, "only what JSON can"),
        ([forecast, definition(name="forecast")], None, "two tools are named forecast"),
        ([forecast], "f", "the tools are forecast"),
        ([], "required", "there are no tools"),
        ([forecast], {"name": "forecast"}, "tool_choice must be"),
    ],
)
def test_bad_tools_are_refused_by_name(tools, choice, cause):
    with pytest.raises(BadArgument, match=cause):
        as_tool_set(tools, choice)


def test_only_functions_are_supported():
    with pytest.raises(Unsupported, match="'web_search'"):
        as_tool_set([{"type": "web_search"}], None)
