"""JSON as grammar rules: the values that a schema allows, and how they are laid out.

White space is that of `json.dumps`: an array or object is on one line, or has a line for each member. Once the model
has shown which, the rest of its white space is forced, and so is all the text between two values.
"""

import json
import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any

from pyweb.text.grammar.rules import (
    EMPTY,
    MANY_LITERALS,
    NOTHING,
    Lazy,
    Literals,
    Restricted,
    Rule,
    Table,
    branch_on_byte,
    choice,
    free_text,
    literal,
    literals,
    optional,
    repeat,
    sequence,
)
from pyweb.text.grammar.scanners import START, json_string, remaining
from pyweb.text.grammar.strings import String

MAX_DEPTH = 64  # arrays and objects open at once
_INDENTS = (2, 4)


@dataclass(frozen=True)
class Layout:
    """The spelling inside `level` open arrays and objects: `indent` spaces a level, or one line if that is 0.

    Some models' tool calls spell keys and scalars in their own way, and subclass this.
    """

    level: int
    indent: int

    def inside(self) -> "set[Layout]":
        """The layouts that an array or object may have here."""
        return {type(self)(self.level + 1, indent) for indent in (0, self.indent)}

    def scalars(self, value: "JsonValue") -> Rule:
        return value.scalars

    def key(self, name: str) -> str:
        return to_json(name) + ": "

    def other_key(self, names: String, listed: list[str]) -> Rule:
        """The key of an additional property. Unless `names` is any string, it already leaves out the listed ones."""
        if names != String():
            return sequence(names.as_json(), literal(": "))
        taken = frozenset(to_json(name)[1:].encode() for name in listed)
        return sequence(literal('"'), _name_except(taken, START), literal(": "))

    def member(self, value: "JsonValue") -> Rule:
        """The value that follows a key."""
        return value.rule(self)

    def line(self, level: int) -> str:
        return "\n" + " " * (self.indent * level) if self.indent else ""

    def separator(self) -> Rule:
        return literal("," + (self.line(self.level) or " "))

    def enclose(self, brackets: str, members: Rule, allow_empty: bool) -> Rule:
        filled = sequence(literal(self.line(self.level)), members, literal(self.line(self.level - 1) + brackets[1]))
        return sequence(literal(brackets[0]), choice(filled, literal(brackets[1]) if allow_empty else NOTHING))


@dataclass(eq=False)
class JsonValue:
    """The values that one subschema allows: the union of its scalars, containers and alternatives."""

    path: str
    scalars: Rule = NOTHING
    containers: "list[Array | Object]" = field(default_factory=list)
    alternatives: "list[JsonValue]" = field(default_factory=list)
    constants: list[Any] = field(default_factory=list)
    string: String | None = None
    """`scalars` already covers `constants` and `string`. They are kept for unquoted tool arguments."""
    depth: float = math.inf  # the nesting of the shallowest allowed value, set once the whole schema has been read

    def least_depth(self) -> float:
        """One step of the fixed-point iteration for `depth`, from the depths of the parts so far."""
        if self.scalars is not NOTHING:
            return 0
        nested = (1 + max((part.depth for part in each.required_parts()), default=0) for each in self.containers)
        return min([*nested, *(each.depth for each in self.alternatives)], default=math.inf)

    def rule(self, layout: Layout) -> Rule:
        return Lazy(self._build, (layout,)) if layout.level + self.depth <= MAX_DEPTH else NOTHING

    def as_json(self) -> Rule:
        """The value as a whole document, in any of the layouts."""
        return choice(*(self.rule(Layout(0, indent)) for indent in _INDENTS))

    def _build(self, layout: Layout) -> Rule:
        inner = layout.inside() if layout.level < MAX_DEPTH else set()
        options = []
        for value in self.leaves():
            options += [
                layout.scalars(value),
                *(container.rule(each) for container in value.containers for each in inner),
            ]
        # A union of constants is one set of literals, as an `enum` is.
        texts = (text for option in options if isinstance(option, Literals) for text in option.texts)
        return choice(literals(texts), *(option for option in options if not isinstance(option, Literals)))

    def leaves(self) -> list["JsonValue"]:
        """The cases of a union, or else the value itself."""
        return self.alternatives or [self]

    def objects(self) -> list["Object"]:
        """The objects that this value may be, or none if it may also be anything else."""
        leaves = self.leaves()
        if any(leaf.scalars is not NOTHING or list(map(type, leaf.containers)) != [Object] for leaf in leaves):
            return []
        return [each for leaf in leaves for each in leaf.containers if isinstance(each, Object)]


@dataclass(eq=False)
class Array:
    prefix: list[JsonValue]
    items: JsonValue
    least: int
    most: int | None

    def required_parts(self) -> list[JsonValue]:
        return [*self.prefix, self.items][: self.least]

    def rule(self, layout: Layout) -> Rule:
        first, *others = self.prefix[: self.most] or [self.items]
        count = 1 + len(others)
        item = sequence(layout.separator(), self.items.rule(layout))
        rest = repeat(item, max(self.least - count, 0), remaining(self.most, count))
        for index, value in reversed(list(enumerate(others, 1))):
            rest = sequence(layout.separator(), value.rule(layout), rest)
            rest = rest if index < self.least else optional(rest)
        return layout.enclose("[]", sequence(first.rule(layout), rest), self.least == 0)


@dataclass(eq=False)
class DistinctArray(Array):
    """An array that holds each of the `choices` once at most. `items` is their union."""

    choices: list[JsonValue]

    def rule(self, layout: Layout) -> Rule:
        members = self._items(frozenset(self.choices), layout) if self.most != 0 else NOTHING
        return layout.enclose("[]", members, self.least == 0)

    def _items(self, unused: frozenset[JsonValue], layout: Layout) -> Rule:
        count, options = len(self.choices) - len(unused) + 1, []
        for value in unused:
            rest = EMPTY if count >= self.least else NOTHING
            if count not in (self.most, len(self.choices)):
                rest = choice(rest, sequence(layout.separator(), Lazy(self._items, (unused - {value}, layout))))
            options.append(sequence(value.rule(layout), rest))
        return choice(*options)


@dataclass(eq=False)
class Object:
    """An object whose listed properties come in the schema's order, and any others after them.

    It has `least` to `most` members. Only one of the others counts towards `least`, since their names may repeat.
    """

    properties: list[tuple[str, JsonValue]]
    required: frozenset[str]
    others: list[tuple[String, JsonValue]]
    least: int
    most: int | None

    def required_parts(self) -> list[JsonValue]:
        """The values of the required properties, and of the shallowest others that it takes to reach `least`."""
        parts = [value for name, value in self.properties if name in self.required]
        if len(parts) < self.least:
            spare = [value for name, value in self.properties if name not in self.required]
            spare += sorted((value for _, value in self.others), key=lambda value: value.depth)[:1]
            parts += sorted(spare, key=lambda value: value.depth)[: self.least - len(parts)]
        return parts

    def rule(self, layout: Layout) -> Rule:
        if any(layout.level + value.depth > MAX_DEPTH for value in self.required_parts()):
            return NOTHING
        return layout.enclose("{}", _Members(self, layout).rule(0, 0), not self.required and not self.least)

    @cached_property
    def by_name(self) -> dict[str, JsonValue]:
        return dict(self.properties)


class _Trie:
    """A radix tree of the keys at these `indices`, which ascend. None of the keys begins with another."""

    def __init__(self, keys: list[bytes], indices: list[int]) -> None:
        self._keys, self.indices = keys, indices
        under = [keys[index] for index in indices]
        first, last = min(under, default=b""), max(under, default=b"")
        self.prefix = bytes(
            byte for byte, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
        )

    @cached_property
    def children(self) -> "list[_Trie]":
        groups: dict[int, list[int]] = {}
        for index in self.indices:
            groups.setdefault(self._keys[index][len(self.prefix)], []).append(index)
        return [_Trie(self._keys, group) for group in groups.values()]


class _Members:
    """The rules for an object's members in one layout.

    The properties that may come next are a range of indices. Their keys are read through a trie, so that the cost of a
    token does not grow with the number of optional properties.
    """

    def __init__(self, schema: Object, layout: Layout) -> None:
        self._layout, self._least, self._most = layout, schema.least, schema.most
        usable = [(name, value) for name, value in schema.properties if layout.level + value.depth <= MAX_DEPTH]
        self._keys = [layout.key(name).encode() for name, _ in usable]
        self._values = [value for _, value in usable]
        self._required = [index for index, (name, _) in enumerate(usable) if name in schema.required]
        self._trie = _Trie(self._keys, list(range(len(usable))))
        self._other = choice(
            *(
                sequence(layout.other_key(names, [*schema.by_name]), layout.member(value))
                for names, value in schema.others
            )
        )

    def rule(self, start: int, count: int) -> Rule:
        """One or more members, from the property at index `start` on, after `count` members."""
        listed, other = self._next(start, count)
        options = [self._keys_within(self._trie, 0, listed, count)]
        if other:
            more = sequence(self._layout.separator(), self._other)
            options.append(sequence(self._other, repeat(more, 0, remaining(self._most, count + 1))))
        return choice(*options)

    def _next(self, start: int, count: int) -> tuple[range, bool]:
        """The indices of the properties that may come next, and whether an unlisted one may."""
        passed = bisect_left(self._required, start)
        owed, has_other = len(self._required) - passed, self._other is not NOTHING
        stop = self._required[passed] + 1 if owed else len(self._keys)
        if count + owed == self._most:  # There is room only for the required ones.
            return range(stop - bool(owed), stop), False
        stop = min(stop, len(self._keys) + has_other + count + 1 - self._least)  # Enough must be left to reach `least`.
        return range(start, stop), has_other and not owed and count + 1 >= self._least

    def _keys_within(self, node: _Trie, offset: int, allowed: range, count: int) -> Rule:
        """The allowed keys under a node, from the byte at `offset` on, each with all that follows it."""
        first, stop = bisect_left(node.indices, allowed.start), bisect_left(node.indices, allowed.stop)
        if first >= stop:
            return NOTHING
        within = range(node.indices[first], node.indices[stop - 1] + 1)
        if len(within) == 1:
            return sequence(
                literals([self._keys[within.start][offset:]]), Lazy(self._from_value, (within.start, count))
            )
        arguments = node, within, count
        many = stop - first > MANY_LITERALS
        rest = Table(self._branches, arguments, self._entries) if many else Lazy(self._branches, arguments)
        return sequence(literals([node.prefix[offset:]]), rest)

    def _branches(self, node: _Trie, allowed: range, count: int) -> Rule:
        return choice(*(self._keys_within(child, len(node.prefix), allowed, count) for child in node.children))

    def _entries(self, node: _Trie, allowed: range, count: int) -> tuple[list[bytes], Callable[[int], Rule]]:
        indices = [index for index in node.indices if index in allowed]
        rests = [self._keys[index][len(node.prefix) :] for index in indices]
        return rests, lambda entry: Lazy(self._from_value, (indices[entry], count))

    def _from_value(self, index: int, count: int) -> Rule:
        start, count = index + 1, count + 1 if self._most is not None else min(count + 1, self._least)
        more = sequence(self._layout.separator(), Lazy(self.rule, (start, count)))
        may_end = count >= self._least and not (self._required and self._required[-1] >= start)
        rest = choice(more if any(self._next(start, count)) else NOTHING, EMPTY if may_end else NOTHING)
        return sequence(self._layout.member(self._values[index]), rest)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _name_except(names: frozenset[bytes], state: int) -> Rule:
    """The rest of a string that is none of `names`. No escape, which could disguise a name, comes until it differs."""
    anything = free_text(json_string(), state=state)
    return Restricted(_branches_except, (names, state), anything, b'"\\') if names else anything


def _branches_except(names: frozenset[bytes], state: int) -> Rule:
    tails: dict[int, set[bytes]] = {}
    for name in names:
        tails.setdefault(name[0], set()).add(name[1:])
    moves = {byte: (frozenset(tails.get(byte, ())), json_string().step(state, byte)[0]) for byte in range(256)}
    rests = {move: _name_except(*move) for move in set(moves.values()) if b"" not in move[0]}
    return branch_on_byte({byte: rests[move] for byte, move in moves.items() if move in rests and byte != ord("\\")})
