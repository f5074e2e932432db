"""Hypothesis's strategies for schemas, and for values that may or may not satisfy them."""

from hypothesis import assume
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

NAMES = st.sampled_from(["a", "ab", "b", "", 'q"', "é", "\n"])
TEXTS = st.text('ab "\\\n\x00é好🌍', max_size=5)
NUMBERS = st.integers(-120, 120) | st.integers(-1200, 1200).map(lambda hundredths: hundredths / 100)
BOUNDS = NUMBERS | st.sampled_from([0, 0.1, 1e-30, 2**53 + 1, -(2**63), 1e19, 1e300])
COUNTS = st.integers(0, 4)
SCALARS = st.none() | st.booleans() | NUMBERS | TEXTS
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=2), max_leaves=5
)
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def _typed(types, **keywords):
    return st.fixed_dictionaries({"type": st.sampled_from(types)}, optional=keywords)


_LEAVES = st.one_of(
    _typed(["string", ["string", "null"]], minLength=COUNTS, maxLength=COUNTS),
    _typed(["integer", "number"], minimum=BOUNDS, maximum=BOUNDS),
    _typed(["integer", "number"], exclusiveMinimum=BOUNDS, exclusiveMaximum=BOUNDS, maximum=BOUNDS),
    _typed(TYPES, enum=st.lists(VALUES, min_size=2, max_size=6)),
    st.fixed_dictionaries({"enum": st.lists(SCALARS, min_size=1, max_size=4)}),
    st.fixed_dictionaries({"const": VALUES}),
    st.sampled_from([True, False, {"$ref": "#"}, {"$ref": "#/$defs/x"}]),
)


def _around(inner):
    several, properties = st.lists(inner, min_size=1, max_size=3), st.dictionaries(NAMES, inner, max_size=4)
    required = st.lists(NAMES, unique=True, max_size=2)
    return st.one_of(
        _typed(["object", ["object", "array"]], properties=properties, required=required, additionalProperties=inner),
        properties.map(lambda each: {"type": "object", "properties": each, "required": list(each)[::2]}),
        _typed(["array"], items=inner, prefixItems=several, minItems=COUNTS, maxItems=COUNTS),
        st.fixed_dictionaries({"anyOf": several}),
    )


_PARTS = st.recursive(_LEAVES, _around, max_leaves=6)
SCHEMAS = st.builds(
    lambda schema, other: schema if isinstance(schema, bool) else schema | {"$defs": {"x": other}},
    _around(_PARTS) | _PARTS,
    _PARTS,
)


def candidate(draw, schema, root, depth=0):
    """A value that roughly fits the schema, in the documented form; `jsonschema` decides whether it is valid."""

    def inner(part):
        return candidate(draw, part, root, depth + 1)

    if depth > 8:
        raise RecursionError
    if isinstance(schema, bool):
        return draw(VALUES)
    if "$ref" in schema:
        return inner(root if schema["$ref"] == "#" else root["$defs"]["x"])
    if "anyOf" in schema:
        value = inner(option := draw(st.sampled_from(schema["anyOf"])))
        validator = Draft202012Validator(root)
        # Another option may accept it only in a spelling of its own.
        assume(validator.evolve(schema=option).is_valid(value) == validator.evolve(schema=schema).is_valid(value))
        return value
    if "enum" in schema or "const" in schema:
        return draw(st.sampled_from(schema.get("enum", [schema.get("const")])))
    kind = schema["type"] if isinstance(schema["type"], str) else draw(st.sampled_from(schema["type"]))
    if kind == "array":
        parts = [*schema.get("prefixItems", []), *[schema.get("items", True)] * 4]
        return [inner(part) for part in parts[: draw(COUNTS)]]
    if kind == "object":
        listed, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        required = schema.get("required", [])
        names = [name for name in listed if name in required or draw(st.booleans())] + required
        if "additionalProperties" in schema or "properties" not in schema:
            names += draw(st.lists(st.sampled_from(["abc", "z\n", "è"]), max_size=2))
        return {name: inner(listed.get(name, others)) for name in dict.fromkeys(names)}
    if kind in ("integer", "number"):
        bounds = [value for keyword, value in schema.items() if "imum" in keyword and 1e-3 < abs(value) < 1e20]
        near = [int(bound) + step for bound in bounds for step in (-1, 0, 1)]
        if kind == "number":
            near += [bound + step for bound in bounds if abs(bound) < 1e9 for step in (0, 0.125, -0.125)]
        return draw(st.sampled_from([0, *near]) | (NUMBERS if kind == "number" else st.integers(-120, 120)))
    return draw({"null": st.none(), "boolean": st.booleans(), "string": TEXTS}[kind])
