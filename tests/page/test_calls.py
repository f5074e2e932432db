"""The Python that answers a page's calls. It is the same natively, where it is quick to test."""

import asyncio
import sys

import pytest

import pyweb
from pyweb import loader
from pyweb.page import wire
from pyweb.page.calls import Calls
from tests.support import TINY

SCRIPT = """
from __future__ import annotations
import enum, functools, sys, typing
import numpy, pyweb

class Tone(enum.Enum):
    DRY = "dry"

class Size(enum.Enum):
    SMALL = enum.auto()
    LARGE = enum.auto()

@pyweb.expose
def kinds(first, /, tone: Tone, *, ratio: typing.Annotated[float, "x"] = 0, count=1) -> OnlyForCheckers:
    return repr([first, tone.name, ratio, count])

@pyweb.expose
def defaults(size: Size = Size.LARGE, words: list[str] = ["the", "a"], years={2025: 1, 2023: 2}, seed=3**35,
             unknown: OnlyForCheckers = 1.5):
    return size.name

@pyweb.expose
def upload(one: pyweb.File = None, many: list[pyweb.File] = (), data: bytes = None, other: dict = None, loose=None):
    return repr(one or many or data or other or loose)

@functools.cache
@pyweb.expose
def give(what: str, most=float("inf")):
    return eval(what)

@pyweb.expose
async def work(model: str):
    for done in range(1001):
        pyweb.progress("Counting", done, total=1000)
    await pyweb.shared(model, device="cpu")

def fail(error):
    raise error
"""
NOTE = pyweb.File("a.txt", b"hi")


@pytest.fixture
def converse(tmp_path, monkeypatch):
    """Starts a script and sends it one request. Gives every message that came back."""
    # Starting a script changes all of these.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(loader, "listeners", [])
    monkeypatch.setitem(sys.modules, "script", sys)

    async def exchange(request):
        posted, heard = asyncio.Queue(), []
        calls = Calls(str(tmp_path / "script.py"), lambda *message: posted.put_nowait(wire.decode(*message)))
        for id, message in enumerate([{"type": "start"}, request]):
            calls.obey(*wire.encode({"id": id, **message}))
            heard.append(await posted.get())
            while heard[-1]["type"] not in ("result", "error"):
                heard.append(await posted.get())
            if heard[-1]["type"] == "error":
                break
        return heard

    def converse(script, **request):
        (tmp_path / "script.py").write_text(script)
        return asyncio.run(exchange(request))

    return converse


@pytest.fixture
def answer(converse):
    def answer(name, script=SCRIPT, **values):
        last = converse(script, type="call", name=name, values=values)[-1]
        return last["text" if last["type"] == "error" else "value"]

    return answer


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


def test_fields_show_their_defaults_and_an_enum_s_names(converse, answer):
    functions = converse(SCRIPT, type="call", name="defaults", values={})[0]["value"]["functions"]
    size, words, years, seed, unknown = functions[1]["parameters"]
    assert (size["choices"], size["default"]) == (["SMALL", "LARGE"], "LARGE")
    assert [each["text"] for each in (words, years, seed)] == ["the\na", '{"2025": 1, "2023": 2}', "50031545098999707"]
    assert unknown["kind"] == "number"
    assert answer("defaults", size="SMALL") == answer("defaults", size=1) == "SMALL"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"one": NOTE}, "<pyweb.File 'a.txt', text/plain, 2 bytes>"),
        ({"many": [NOTE]}, "[<pyweb.File 'a.txt', text/plain, 2 bytes>]"),
        ({"data": NOTE}, "b'hi'"),
        ({"data": "aGk="}, "'aGk='"),  # Pages that send base64 keep working.
        ({"other": {"all": [NOTE]}}, "{'all': [b'hi']}"),
        ({"loose": NOTE}, "b'hi'"),
        ({"one": "a.txt"}, "one must be a file, not 'a.txt'"),
        ({"many": ["a.txt"]}, "many must be a list of files, not ['a.txt']"),
    ],
)
def test_an_upload_is_a_file_where_one_is_asked_for_and_otherwise_bytes(answer, values, expected):
    assert answer("upload", **values) == expected


@pytest.mark.parametrize(
    ("what", "expected"),
    [
        ("sys.exit(3)", "SystemExit: 3 (script.py, line"),
        ("fail(KeyboardInterrupt)", "KeyboardInterrupt (script.py, line"),
        ("fail(ValueError('one\\ntwo'))", "ValueError: one\ntwo (script.py, line"),
        ("object()", "a page cannot be sent a value of the type object"),
    ],
)
def test_every_failure_ends_the_call(answer, what, expected):
    assert answer("give", what=what).startswith(expected)


def test_a_script_that_fails_or_exposes_nothing_says_so(answer):
    assert answer("any", script="\nmissing") == "NameError: name 'missing' is not defined (script.py, line 2)"
    assert "exposes nothing" in answer("any", script="import pyweb\nclass A:\n  @pyweb.expose\n  def f(self): ...")


def test_progress_reaches_the_page_thinned_out_and_so_does_a_load(converse):
    model = str(TINY / "llama")
    heard = converse(SCRIPT, type="call", name="work", values={"model": model})
    counted = [message["done"] for message in heard if message["type"] == "status" and message["id"] == 1]
    assert (counted[0], counted[-1]) == (0, 1000) and len(counted) < 1000
    stages = [message["stage"] for message in heard if message.get("model") == model]
    assert "weights" in stages and stages[-1] == "done"


def test_a_shared_model_is_loaded_anew_after_a_device_error(answer):
    def shared():
        return asyncio.run(pyweb.shared(TINY / "llama", device="cpu"))

    first = shared()
    answer("give", what="fail(ValueError)")
    assert shared() is first
    answer("give", what="fail(pyweb.DeviceError('the GPU was lost'))")
    assert shared() is not first


def test_a_chat_s_keyword_parameters_do_not_take_attachments(converse):
    script = "import pyweb\n@pyweb.chat\ndef respond(messages, *, word='Hi'): return word"
    started, answered = converse(script, type="answer", messages=[{"role": "user", "content": ""}])
    assert (started["value"]["attachments"], answered["value"]["text"]) == (False, "Hi")


def test_a_chat_gets_messages_that_a_model_takes_and_each_one_s_files(converse):
    script = f"""
import pyweb

@pyweb.chat
async def respond(messages, files):
    yield repr([[file.name for file in each] for each in (files, *(message.files for message in messages))])
    model = await pyweb.shared({str(TINY / "llama")!r}, device="cpu")
    yield pyweb.Event("reasoning", str(model.count_tokens(messages)))
    yield 3
"""
    turns = [("user", [pyweb.File("old.txt", b"")]), ("assistant", []), ("user", [NOTE])]
    messages = [{"role": role, "content": "Hi", "attachments": files} for role, files in turns]
    started, *heard = converse(script, type="answer", messages=messages)
    assert started["value"]["attachments"] is True
    names, count = [message["value"] for message in heard if message["type"] == "piece"]
    assert names == {"kind": "text", "text": "[['a.txt'], ['old.txt'], [], ['a.txt']]"}
    assert count["kind"] == "reasoning" and int(count["text"]) > 0
    assert heard[-1]["text"].startswith("a chat function gave 3; return or yield strings")
