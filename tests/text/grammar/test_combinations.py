"""Schemas that combine keywords, of every draft, with the `jsonschema` package as the judge."""

import itertools
import json
import random

import jsonschema
import pytest

from pyweb.errors import BadArgument, Unsupported
from pyweb.text.grammar import json_value
from pyweb.text.grammar.derivatives import accepts
from pyweb.text.grammar.schema import fault_finder
from tests.text.properties import EFFORT
from tools.benchmarks.real_schemas import random_text

NAMES = ["a", "b", "ab"]
SCALARS = [None, True, False, -3, 0, 1, 2, 6, 1.5, "", "a", "b", "ab", "bab"]
FEW = [None, 1, 2, "a", [], {}]
VALUES = [
    *SCALARS,
    *(list(each) for length in range(3) for each in itertools.product(FEW, repeat=length)),
    *({name: each} for name in NAMES for each in [*FEW, {"a": 1}]),
    *({"a": one, "b": other} for one, other in itertools.product(FEW[:4], repeat=2)),
    *[{}, {"a": 1, "b": 1, "ab": 1}, [1, 2, "a"]],
]
PATTERNS = ["a", "^a", "b$", "^(ab)*$", "^.{1,2}$"]


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def some(choices):
        return rng.sample(choices, rng.randint(1, 2))

    plain = {
        "type": lambda: some(["null", "boolean", "integer", "number", "string", "array", "object", "object"]),
        "enum": lambda: some(SCALARS) + some(FEW),
        "const": lambda: rng.choice(SCALARS),
        "required": lambda: some(NAMES),
        "pattern": lambda: rng.choice(PATTERNS),
        "multipleOf": lambda: rng.choice([2, 3]),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {rng.choice(NAMES): some(NAMES)},
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], lambda: rng.randint(0, 2)),
        **{
            side + unit: lambda: rng.randint(0, 2)
            for side in ("min", "max")
            for unit in ("Length", "Items", "Properties")
        },
    }
    nested = {
        **dict.fromkeys(
            ["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [inner() for _ in range(rng.randint(1, 3))]
        ),
        **dict.fromkeys(["properties", "dependentSchemas"], lambda: {name: inner() for name in some(NAMES)}),
        **dict.fromkeys(["not", "if", "items", "additionalProperties", "propertyNames", "contains"], inner),
        **dict.fromkeys(["unevaluatedProperties", "unevaluatedItems"], inner),
        "patternProperties": lambda: {pattern: inner() for pattern in some(PATTERNS)},
    }
    if rng.random() < 0.1:
        return rng.choice([True, False, {"items": {"$ref": "#"}}, {"properties": {"a": {"$ref": "#"}}}])
    keywords = [*plain, *["type"] * 4, *[*nested, "oneOf", "properties"] * 2 * (depth > 0)]
    schema = {keyword: (plain | nested)[keyword]() for keyword in rng.choices(keywords, k=rng.randint(1, 3))}
    if "type" in schema:
        schema["type"] = sorted(set(schema["type"]))
    return schema | ({"then": inner(), "else": inner()} if "if" in schema else {})


def test_random_schemas_allow_only_valid_values_and_the_validator_agrees_with_jsonschema():
    rng, walked, valid, accepted = random.Random(0), 0, 0, 0
    for _ in range(150 * EFFORT):
        schema = random_schema(rng, 2)
        judge, find = jsonschema.Draft202012Validator(schema), fault_finder(schema)
        verdicts = [(value, judge.is_valid(value)) for value in rng.sample(VALUES, 40)]
        for value, verdict in verdicts:
            assert (find(value) is None) == verdict, (schema, value)
        try:
            rule = json_value(schema)
        except (BadArgument, Unsupported):
            continue
        for value, verdict in verdicts:
            passes = accepts(rule, json.dumps(value))
            assert verdict or not passes, (schema, value)
            valid, accepted = valid + verdict, accepted + passes
        for text in filter(None, (random_text(rule, rng) for _ in range(3))):
            assert judge.is_valid(json.loads(text)), (schema, text)
            walked += 1
    # Many valid values are of a type that the keywords do not imply.
    assert walked > 250 and accepted > valid / 4


def draft(number, **keywords):
    return {"$schema": f"http://json-schema.org/draft-0{number}/schema#", **keywords}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
OBJECTS = [dict.fromkeys(names, 1) for count in range(5) for names in itertools.combinations("abcd", count)]
ABCD = record(**dict.fromkeys("abcd", INTEGER))
SIXTEENTHS = [0.1, 1, -1, *(count / 16 for count in range(-50, 200))]
OPENINGS = [{f"{kind}Properties": each} for kind in ("additional", "unevaluated") for each in (True, {}, INTEGER)]
ANNOTATIONS = {"id": "x", "x-unit": "m", "self": {"vendor": 1}, "readonly": True, "nullable": True, "format": "int32"}


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (INTEGER | ANNOTATIONS | {"$id": "urn:x", "contentMediaType": "text/plain", "uniqueItems": True}, SCALARS),
        (draft(7, type="array", items=[INTEGER, STRING], additionalItems=False), [[1], [1, "a"], ["a"], [1, "a", 1]]),
        (draft(7, type="array", items=[STRING], additionalItems=INTEGER), [["a", 1, 2], ["a", "a"]]),
        (draft(3, type="string", maxLength=1), SCALARS),
        (draft(4, type="number", minimum=0, exclusiveMinimum=True, maximum=2, exclusiveMaximum=False), SCALARS),
        (draft(4, type="array", items={"$ref": "#x"}, definitions={"a": INTEGER | {"id": "#x"}}), [[1], ["a"]]),
        (draft(7, definitions={"a": INTEGER}, minimum=2) | {"$ref": "#/definitions/a"}, SCALARS),
        ({"$defs": {"a": INTEGER}, "minimum": 2, "$ref": "#/$defs/a"}, SCALARS),
        (
            {
                "$ref": "urn:b",
                "$defs": {"a": STRING, "b": {"$id": "urn:b", "$ref": "#/$defs/a", "$defs": {"a": INTEGER}}},
            },
            SCALARS,
        ),
        ({"$dynamicAnchor": "tree", "type": "array", "items": {"$dynamicRef": "#tree"}}, [[[], [[]]], [[1]]]),
        ({"allOf": [record("a", a=INTEGER), record(a={"minimum": 1}, b=STRING)]}, [{"a": 1, "b": ""}, {"a": 0}, {}]),
        ({"enum": SCALARS, "minLength": 2, "not": {"multipleOf": 2}}, SCALARS),
        (STRING | {"pattern": "^(ab)*$", "minLength": 3, "maxLength": 7}, ["ab" * count for count in range(5)]),
        (STRING | {"pattern": r'^"\\\n'}, ['"\\\n', '"\\\nx', '"\\n']),
        (INTEGER | {"multipleOf": 7, "minimum": -20, "maximum": 1010}, [*range(-30, 30), *range(990, 1020)]),
        (INTEGER | {"allOf": [{"multipleOf": 4}, {"multipleOf": 6.0}]}, [*range(30), 12 * 10**15, 12 * 10**15 + 6]),
        ({"multipleOf": 0.5, "exclusiveMinimum": -1.5, "maximum": 10.7}, SIXTEENTHS),
        ({"multipleOf": 0.125, "minimum": 0.3, "exclusiveMaximum": 2}, SIXTEENTHS),
        ({"allOf": [{"multipleOf": 0.0625}, {"multipleOf": 0.25}], "maximum": -0.25}, SIXTEENTHS),
        (INTEGER | {"multipleOf": 0.5}, SCALARS),
        *((record(a=INTEGER) | opening, [{"a": 1, "z": 2}, {"z": 2}, {"a": ""}]) for opening in OPENINGS),
        ({"oneOf": [STRING, INTEGER | {"maximum": 1}, INTEGER | {"minimum": 1}]}, SCALARS),
        ({"oneOf": [STRING | {"pattern": "a"}, STRING | {"pattern": "b"}]}, SCALARS),
        ({"oneOf": [{"type": "array", "items": each} for each in (INTEGER, STRING)]}, [[], [1], ["a"], [1, "a"]]),
        ({"type": ["string", "integer", "boolean"], "not": {"enum": ["a", 1, 6, True]}}, SCALARS),
        (ABCD | {"oneOf": [{"required": ["a", "b"]}, {"required": ["b", "c"]}, {"required": ["d"]}]}, OBJECTS),
        (ABCD | {"if": {"required": ["a"]}, "then": {"required": ["c"]}, "else": {"required": ["b"]}}, OBJECTS),
        (draft(7, **ABCD, dependencies={"c": ["a"], "b": {"required": ["d"]}}), OBJECTS),
        *((ABCD | {"required": ["c"], "minProperties": n, "maxProperties": n + 1}, OBJECTS) for n in range(4)),
        (record("a", a=INTEGER) | {"additionalProperties": True, "minProperties": 2, "maxProperties": 3}, OBJECTS),
        ({"allOf": [record(a=True)], "properties": {"b": True}, "unevaluatedProperties": False}, OBJECTS),
        ({"type": "object", "propertyNames": {"enum": ["a", "c"]}}, OBJECTS),
        ({"type": "object", "propertyNames": {"pattern": "^[ab]", "maxLength": 1}}, [*OBJECTS, {"ab": 1}]),
        (
            record(ab={"minimum": 1})
            | {"patternProperties": {"^a": INTEGER, "b$": {"maximum": 2}}, "additionalProperties": STRING},
            [{name: value} for name in ("a", "ab", "aab", "b", "c") for value in (0, 2, 3)] + [{"c": ""}, {"a": ""}],
        ),
        (
            {"items": {"enum": [1, 2, "a"]}, "uniqueItems": True, "minItems": 2},
            [[1], [2, 1], [1, 1], [1, "a", 2], [1, 2, 1]],
        ),
    ],
)
def test_just_the_valid_values_are_accepted(schema, values):
    rule, judge = json_value(schema), jsonschema.validators.validator_for(schema)(schema)
    valid = list(filter(judge.is_valid, values))
    assert [value for value in values if accepts(rule, json.dumps(value))] == valid
    assert 0 < len(valid) < len(values)


@pytest.mark.parametrize(
    ("schema", "good", "afterwards", "held"),
    [
        ({"type": "number", "multipleOf": 0.05}, 0.15, 0.07, 0.151),
        (STRING | {"pattern": r"^(.)\1$", "maxLength": 2}, "aa", "ab", "aaa"),
        (STRING | {"format": "regex"}, "a+", "(", 1),
        ({"items": INTEGER, "contains": {"const": 1}, "maxContains": 1}, [2, 1], [1, 1], [1, "a"]),
        ({"oneOf": [{"format": "date"}, {"format": "ipv4"}], "not": {"pattern": r"\b1"}}, "2.2.2.2", "1.1.1.1", "a"),
        (record(a=INTEGER) | {"patternProperties": {r"\bb": STRING}}, {"a": 1}, {"b": 1}, {"a": ""}),
        (ABCD | {"dependentRequired": {"a": ["b"]} | {str(n): [f"{n}!"] for n in range(30)}}, {"b": 1}, {"a": 1}, []),
    ],
)
def test_what_cannot_be_enforced_is_left_to_the_validator(schema, good, afterwards, held):
    with pytest.raises(Unsupported):
        json_value(schema)
    rule, find = json_value(schema, "supported"), fault_finder(schema)
    assert [accepts(rule, json.dumps(each)) for each in (good, afterwards, held)] == [True, True, False]
    assert find(good) is None and find(afterwards)
