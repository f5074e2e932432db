"""Hypothesis settings and strategies that the property tests share."""

import os
from itertools import pairwise

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

# PYWEB_TEST_EFFORT=100 tries a hundred times as many examples, and new ones each time.
EFFORT = int(os.environ.get("PYWEB_TEST_EFFORT", "1"))


def examples(count):
    return settings(
        max_examples=count * EFFORT,
        derandomize=EFFORT == 1,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def cut_anywhere(draw, fragments):
    """A text made of those fragments, in pieces that need not end where they do."""
    text = "".join(draw(st.lists(st.sampled_from(fragments), max_size=16)))
    cuts = draw(st.just(range(len(text))) | st.lists(st.integers(0, len(text)), max_size=12).map(sorted))
    return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]
