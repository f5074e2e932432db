"""`expose`, and the Python that answers a page's calls. It is the same natively, where it is quick to test."""

import asyncio
import json
import sys

import pytest

import pyweb
from pyweb.page.calls import Calls

SCRIPT = """
from __future__ import annotations
import enum, functools, sys, typing
import numpy, pyweb

class Tone(enum.Enum):
    DRY = "dry"

@pyweb.expose
def kinds(first, /, tone: Tone, *, ratio: typing.Annotated[float, "x"] = 0, count=1) -> OnlyForCheckers:
    return repr([first, tone.name, ratio, count])

@functools.cache
@pyweb.expose
def give(what: str, most=float("inf")):
    return eval(what)
"""


@pytest.fixture
def answer(tmp_path, monkeypatch):
    # Starting a script changes all of these.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(pyweb, "load", pyweb.load)
    monkeypatch.setitem(sys.modules, "script", sys)

    async def converse(request):
        answers = asyncio.Queue()
        calls = Calls(str(tmp_path / "script.py"), lambda text: answers.put_nowait(json.loads(text)))
        for message in [{"type": "start", "id": 1}, {"type": "call", "id": 2, **request}]:
            calls.obey(json.dumps(message))
            if (last := await answers.get())["type"] == "error":
                return last["text"]
        return last["value"]

    def answer(name, script=SCRIPT, **values):
        (tmp_path / "script.py").write_text(script)
        return asyncio.run(converse({"name": name, "values": values}))

    return answer


def test_expose_leaves_a_function_as_it_is_and_refuses_anything_else():
    def double(number):
        return 2 * number

    assert pyweb.expose(double) is double
    for other in ("name", int, len):
        with pytest.raises(pyweb.BadArgument, match="takes a function"):
            pyweb.expose(other)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"first": "a", "tone": "dry", "ratio": 2}, "['a', 'DRY', 2.0, 1]"),
        ({"first": "a", "tone": "wet"}, "tone must be one of 'dry', not 'wet'"),
        ({"first": "a", "tone": "dry", "count": 1.5}, "count must be a whole number, not 1.5"),
        ({"first": "a", "tone": "dry", "count": True}, "count must be a whole number, not True"),
        ({"first": None, "tone": "dry"}, "first must be a string, not None"),
        ({"first": "a"}, "kinds needs tone; give it a value"),
        ({"frist": "a"}, "kinds has no parameter 'frist'; it takes first, tone, ratio, count"),
    ],
)
def test_arguments_are_checked_against_the_signature(answer, values, expected):
    assert answer("kinds", **values) == expected


def test_results_become_json_or_an_error(answer):
    assert answer("give", what="[numpy.eye(1), numpy.float32(0.5), Tone.DRY]") == [[[1.0]], 0.5, "dry"]
    assert answer("give", what="pyweb.Event('text', 'a')") == {"kind": "text", "text": "a", "tool_call": None}
    assert "it was given a set" in answer("give", what="{1}")
    assert "only what JSON holds" in answer("give", what="float('nan')")
    assert answer("give", what="sys.exit(3)").startswith("SystemExit: 3 (script.py, line")


def test_a_script_that_fails_or_exposes_nothing_says_so(answer):
    assert answer("any", script="\nmissing") == "NameError: name 'missing' is not defined (script.py, line 2)"
    assert "exposes nothing" in answer("any", script="import pyweb\nclass A:\n  @pyweb.expose\n  def f(self): ...")
