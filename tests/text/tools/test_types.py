"""Python's types as schemas and as tools' parameters, with Pydantic as the judge."""

import datetime
import enum
import json
import random
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, Final, Literal, NewType, NotRequired, TypedDict

import pytest
from pydantic import UUID4, BaseModel, Field, HttpUrl, IPvAnyAddress, NaiveDatetime, TypeAdapter
from typing_extensions import TypeAliasType

from pyweb.text.grammar import json_value
from pyweb.text.grammar.derivatives import accepts
from pyweb.text.tools.definitions import as_tool_set
from pyweb.text.tools.hints import as_schema
from tools.benchmarks.real_schemas import random_text


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


@dataclass
class Box:
    size: Size
    packed: datetime.date | None = None
    boxes: list["Box"] = field(default_factory=list)
    weight: float = field(init=False, default=0)


class Label(TypedDict):
    text: str
    copies: "NotRequired[int]"


class Address(BaseModel):
    code: str = Field(pattern=r"^[A-Z]\d$")


class Order(BaseModel):
    to: Address


@dataclass
class Parcel:
    order: Order


@dataclass
class Shelf:
    number: Final[NewType("Number", int)]
    sizes: set[Size]


class Tag(BaseModel, frozen=True):
    children: "frozenset[Tag]" = frozenset()


class Post(BaseModel):
    words: set[str]
    sizes: set[Size]
    tag: Tag


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (Size, ["s"], ["SMALL"]),
        (Literal[1, "a"], [1, "a"], [2]),
        (
            list[Box],
            [[{"size": "s", "packed": "2024-02-29", "boxes": [{"size": "l"}]}]],
            [[{}], [{"size": "s", "boxes": [[]]}], [{"size": "s", "packed": "x"}], [{"size": "s", "weight": 1}]],
        ),
        (Label, [{"text": ""}, {"text": "", "copies": 2}], [{"copies": 2}, {"text": 1}]),
        (list[Order], [[{"to": {"code": "A1"}}]], [[{"to": {"code": "a1"}}], {"to": {"code": "A1"}}]),
        (Parcel, [{"order": {"to": {"code": "A1"}}}], [{"order": {}}]),
        (Shelf, [{"number": 1, "sizes": ["l", "s"]}], [{"number": "", "sizes": []}, {"number": 1, "sizes": ["s"] * 2}]),
        (dict[Size, None], [{"l": None}], [{"x": None}, {"l": 1}]),
        (TypeAliasType("Numbers", list[int]), [[1]], [["1"]]),
        (TypeAliasType("Orders", list[Order]), [[{"to": {"code": "A1"}}]], [[{"to": {"code": "a1"}}]]),
        (
            Post,
            [{"words": ["a", "b"], "sizes": ["s"], "tag": {"children": [{}]}}],
            [{"words": [1], "sizes": [], "tag": {}}, {"words": [], "sizes": ["s", "s"], "tag": {}}],
        ),
    ],
)
def test_a_type_is_a_schema_and_a_tools_parameter(hint, good, bad):
    def send(what: hint): ...

    alone, parameters = json_value(as_schema(hint)), json_value(as_tool_set([send], None).tools["send"].parameters)
    assert [value for value in good + bad if accepts(alone, json.dumps(value))] == good
    assert [value for value in good + bad if accepts(parameters, json.dumps({"what": value}))] == good


def test_a_class_may_be_all_of_a_tools_parameters():
    tools = as_tool_set([{"type": "function", "function": {"name": "send", "parameters": Order}}], None).tools
    assert tools["send"].parameters == tools["send"].definition["function"]["parameters"] == Order.model_json_schema()


class Price(BaseModel):
    amount: Decimal


@pytest.mark.parametrize(
    ("hint", "usual"),
    [
        (Price, {"amount": "-12.50"}),
        (Annotated[Decimal, Field(ge=1, lt=3)], 2.5),
        (Annotated[Decimal, Field(gt=0, max_digits=5, decimal_places=2)], 999.99),
        (Annotated[Decimal, Field(max_digits=3)], 12.5),
        (Annotated[Decimal, Field(decimal_places=0)], 1200),
        (NaiveDatetime, "2024-02-29T12:00:00"),
        (HttpUrl, "https://example.org/a?b=c"),
        (UUID4, "12345678-1234-4234-8234-123456789abc"),
        (IPvAnyAddress, "::1"),
        (Annotated[dict[int, bool], Field(max_length=2)], {"-12": True}),
        (Annotated[dict[float, bool], Field(max_length=2)], {"1.5": True}),
        (Annotated[float, Field(multiple_of=0.5)], 4.5),
        (dict[Size, Address], {"l": {"code": "A1"}}),
    ],
)
def test_whatever_is_written_for_pydantics_types_suits_them(hint, usual):
    rule, judge, rng = json_value(as_schema(hint)), TypeAdapter(hint), random.Random(0)
    assert accepts(rule, json.dumps(usual))
    for _ in range(30):
        judge.validate_json(text := random_text(rule, rng))
        judge.validate_python(json.loads(text))
