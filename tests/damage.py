"""Damaged files, for the property tests of their parsers."""

import copy
import json
import math
from contextlib import contextmanager

from hypothesis import strategies as st

from pyweb.errors import Error

EDGES = [None, True, False, 0, 1, 2, 3, -1, 64, 1 << 24, 10**400, 0.5, 1e-30, 1e30, 1e308, math.inf, math.nan, "", "\n"]
VALUES = st.sampled_from(EDGES) | st.recursive(
    st.sampled_from(EDGES) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


def stored(path):
    return json.loads(path.read_text("utf-8"))


@st.composite
def edited(draw, original, more_keys=()):
    """A JSON value with a few of its parts replaced, removed or added."""
    containers = [value := copy.deepcopy(original)]
    places = []
    for container in containers:
        keys = [*container, *more_keys] if isinstance(container, dict) else range(len(container))
        places += [(container, key) for key in keys]
        parts = container.values() if isinstance(container, dict) else container
        containers += [part for part in parts if isinstance(part, dict | list)]
    for index in draw(st.lists(st.integers(0, len(places) - 1), min_size=1, max_size=2)):
        container, key = places[index]
        container[key] = draw(VALUES)
        if container[key] is None and isinstance(container, dict):
            del container[key]
    return value


def spoilt(data, changes):
    data = bytearray(data)
    for position, byte in changes:
        data[position] = byte
    return bytes(data)


@contextmanager
def or_refused():
    try:
        yield
    except Error as error:
        assert "\n" not in str(error)
