"""Dates, times, UUIDs and discriminated unions, with Pydantic and `datetime` as the judges."""

import datetime
import itertools
import json
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from pyweb.text.grammar import json_value
from pyweb.text.grammar.derivatives import accepts
from pyweb.text.tools.hints import as_schema
from tests.text.grammar.support import walk


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["short", "long"] = "short"
    born: datetime.date | None = None


class Sphynx(BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["none"] = "none"


class Dog(BaseModel):
    walk: datetime.time
    kind: Literal["dog", "puppy"]


class Visit(BaseModel):
    id: uuid.UUID
    at: datetime.datetime
    pet: Annotated[Cat | Sphynx, Field(discriminator="coat")] | Dog = Field(discriminator="kind")


def test_whatever_is_written_suits_the_model():
    schema, pets = as_schema(Visit), set()
    for seed in range(15):
        text = walk(json_value(schema), random.Random(seed))
        jsonschema.validate(json.loads(text), schema)
        pets.add(type(Visit.model_validate_json(text, strict=True).pet))
    assert pets == {Cat, Sphynx, Dog}


def test_what_the_model_writes_is_allowed_but_not_without_its_tags():
    at = datetime.datetime(2024, 2, 29, 23, 59, 59, 120, datetime.timezone(datetime.timedelta(hours=-3.5)))
    rule = json_value(as_schema(Visit))
    for pet in Cat(born=at.date()), Dog(walk=datetime.time(7, tzinfo=datetime.UTC), kind="puppy"), Sphynx():
        visit = Visit(id=uuid.UUID(int=7**45), at=at, pet=pet)
        assert accepts(rule, visit.model_dump_json(indent=2))
    for tag in "kind", "coat":
        assert not accepts(rule, visit.model_dump_json(indent=2, exclude={"pet": {tag}}))


def test_just_the_dates_that_exist():
    rule = json_value({"type": "string", "format": "date"})
    days = itertools.product([2023], range(14), [0, 1, 28, 29, 30, 31, 32])
    for day in [*days, *((year, 2, day) for year in [0, 4, 400, *range(1896, 1905), 2000] for day in (28, 29, 30))]:
        try:
            exists = bool(datetime.date(*day))
        except ValueError:
            exists = False
        assert accepts(rule, '"{:04}-{:02}-{:02}"'.format(*day)) == exists, day


@pytest.mark.parametrize("time", ["24:00:00Z", "12:60:00Z", "12:00:60Z", "12:00:00", "12:00:00.Z", "12:00:00+24:00"])
def test_a_time_exists_and_has_its_offset(time):
    assert not accepts(json_value({"format": "time"}), f'"{time}"')
