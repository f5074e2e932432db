import enum
import json
from types import MappingProxyType
from typing import Any, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field

from pyweb.errors import BadArgument, Unsupported
from pyweb.text.grammar import json_value
from pyweb.text.grammar.derivatives import derivative
from pyweb.text.grammar.rules import NOTHING
from pyweb.text.tools.hints import as_schema
from tests.text.grammar.support import accepts


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Part(BaseModel):
    """Described."""

    name: str = Field(min_length=1, max_length=8, description="What it is called", examples=["bolt"])
    colour: Colour = Colour.RED
    kind: Literal["part"] = "part"
    share: float = Field(gt=0, le=1)
    size: tuple[int, str] | None = None
    stock: dict[str, int] = {}
    notes: Any = None
    parts: list["Part"] = []


def test_a_pydantic_model_is_a_schema():
    rule = json_value(as_schema(Part))
    inner = Part(name="nut", share=0.25, size=(4, "mm"), stock={"Oslo": 3}, notes={"a": [1e-7, None]})
    text = Part(name="bolt", share=1, colour=Colour.BLUE, parts=[inner]).model_dump_json(indent=2)
    assert accepts(rule, text)
    for right, wrong in [("blue", "green"), ("0.25", "0.0"), ('"mm"', "5"), (": 3", ": 3.5"), ("nut", "n" * 9)]:
        assert right in text and not accepts(rule, text.replace(right, wrong)), wrong


def test_what_counts_as_a_schema():
    class Opaque(BaseModel):
        model_config = ConfigDict(arbitrary_types_allowed=True)
        value: memoryview

    assert as_schema(True) is True
    assert accepts(json_value(as_schema(MappingProxyType({"items": MappingProxyType({"const": 1})}))), "[1]")
    for wrong in ['{"type": "string"}', None, 1, complex, Part(name="a", share=1), Opaque]:
        with pytest.raises(BadArgument, match=r"(?i)schema"):
            as_schema(wrong)


def test_references_resolve_against_the_root():
    root = {"definitions": {"a/b c": {"anyOf": [{"const": 1}, {"const": 2}]}}}
    rule = json_value(root | {"allOf": [{"$ref": "#/definitions/a~1b%20c/anyOf/1"}]})
    assert accepts(rule, "2") and not accepts(rule, "1")


def nested(levels):
    return {"items": nested(levels - 1)} if levels else {}


def tagged(schema):
    return {"properties": {"tag": schema}}


def doubled(times):
    return {"anyOf": [doubled(times - 1)] * 2} if times else {}


@pytest.mark.parametrize(
    ("schema", "error", "words"),
    [
        ({"properties": {"to": {"format": "regex"}}}, Unsupported, "'format' at '#/properties/to'"),
        ({"format": "date", "maxLength": 4}, BadArgument, "no value"),
        ({"oneOf": [{"format": "date"}, {"format": "email"}]}, Unsupported, "use anyOf"),
        ({"oneOf": [{"properties": {"a": {"const": 1}}}, tagged({"const": 1})]}, Unsupported, "'#/oneOf/1'"),
        ({"type": "integer", "not": {"multipleOf": 2}}, Unsupported, "'#/not'"),
        ({"oneOf": [{"$ref": "#"}]}, BadArgument, "to itself"),
        ({"not": {"$ref": "#"}}, BadArgument, "to itself"),
        ({"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"pattern": r"(a)\1"}}}, Unsupported, "at '#/$defs/a'"),
        ({"uniqueItems": True}, Unsupported, "'uniqueItems'"),
        ({"contains": {}}, Unsupported, 'enforce="supported"'),
        ({"$schema": "http://json-schema.org/draft-03/schema#", "items": {"divisibleBy": 2}}, Unsupported, "draft 3"),
        ({"multipleOf": 0.01}, Unsupported, "'multipleOf'"),
        ({"minProperties": 2}, Unsupported, "'minProperties'"),
        ({"$schema": "http://json-schema.org/draft-02/schema#"}, Unsupported, "draft 2"),
        ({"dependentRequired": {f"a{index}": [f"b{index}"] for index in range(30)}}, Unsupported, "too many cases"),
        ({"$ref": "other.json#/a"}, Unsupported, "not a path within"),
        ({"$ref": "#/$defs/missing"}, BadArgument, "points at nothing"),
        ({"$ref": "#"}, BadArgument, "to itself"),
        ({"anyOf": [{"type": "null"}, {"$ref": "#"}]}, BadArgument, "to itself"),
        ({"properties": {"next": {"$ref": "#"}}, "required": ["next"]}, BadArgument, "no value"),
        ({"properties": {"a": {"minLength": 2, "maxLength": 1}}, "required": ["a"]}, BadArgument, "'#/properties/a'"),
        ({"type": "integer", "exclusiveMinimum": 1, "exclusiveMaximum": 2}, BadArgument, "no value"),
        ({"required": ["a"], "additionalProperties": False}, BadArgument, "no value"),
        ({"enum": [1], "const": True}, BadArgument, "no value"),
        (False, BadArgument, "no value"),
        ({"type": "text"}, BadArgument, "'type'"),
        ({"type": [["string"]]}, BadArgument, "'type'"),
        ({"required": True}, BadArgument, "'required'"),
        ({"maxItems": -1}, BadArgument, "'maxItems'"),
        ({"exclusiveMinimum": True}, BadArgument, "'exclusiveMinimum'"),
        ({"multipleOf": 0}, BadArgument, "'multipleOf'"),
        ({"items": {"pattern": "(a"}}, BadArgument, "'pattern' at '#/items'"),
        ({"items": 1}, BadArgument, "'items'"),
        ({"properties": {"a\n": "string"}}, BadArgument, "'#/properties/a\\n'"),
        ({"const": float("nan")}, BadArgument, "not finite"),
        ({"const": "\ud800"}, BadArgument, "not JSON"),
        ({"enum": {1, 2}}, BadArgument, "not JSON"),
        (nested(101), Unsupported, "100 levels"),
        ({"prefixItems": [True] * 5001}, Unsupported, "5,000 parts"),
        (doubled(40), Unsupported, "200,000 characters"),
        ({"description": "x" * 200_000}, Unsupported, "200,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_an_error_that_says_why(schema, error, words):
    with pytest.raises(error) as caught:
        json_value(schema)
    assert words in str(caught.value) and "\n" not in str(caught.value)


def test_another_property_cannot_take_the_name_of_a_listed_one():
    rule = json_value({"properties": {"ab": {"const": 1}}, "additionalProperties": {"const": 2}})
    assert accepts(rule, '{"ab": 1, "a": 2, "abc": 2}')
    assert not accepts(rule, '{"ab": 2}') and not accepts(rule, r'{"a\u0062": 2}')


def test_bounds_hold_after_rounding_to_a_float():
    assert float("0.10000000000000000001") == 0.1
    assert not accepts(json_value({"exclusiveMinimum": 0.1}), "0.10000000000000000001")
    assert accepts(json_value({"minimum": 0.1, "maximum": 0.1}), "0.1")
    assert [accepts(json_value({"minimum": 2**53 + 1}), f"{2**53 + 1}{end}") for end in ("", ".0")] == [True, False]


def test_numbers_and_nesting_have_limits():
    rule = json_value(True)
    assert accepts(rule, f"-{'9' * 20}.{'9' * 20}e+99") and accepts(rule, "[" * 64 + "]" * 64)
    for text in ["1" * 21, "0." + "1" * 21, "1e100", "01", "[" * 65]:
        assert derivative(rule, text.encode()) is NOTHING, text


def test_nothing_is_opened_that_could_not_be_closed_within_the_limit():
    rule = json_value(
        {"items": {"anyOf": [{"$ref": "#"}, {"properties": {"a": {"type": "array"}}, "required": ["a"]}]}}
    )
    assert accepts(rule, "[" * 62 + '{"a": []}' + "]" * 62)
    assert derivative(rule, b"[" * 63 + b"{") is NOTHING


def test_a_recursive_union_that_is_decided_late_does_not_double_at_each_level():
    kinds = [{"properties": {"of": {"$ref": "#"}, "op": {"const": op}}, "required": ["of", "op"]} for op in "+-*"]
    value = 1
    for level in range(60):
        value = {"of": value, "op": "+-*"[level % 3]}
    assert accepts(json_value({"anyOf": [*kinds, {"type": "integer"}]}), json.dumps(value))
