"""Where `pyweb.sync` runs the caller's own code, and what becomes of a model in a forked child."""

import _thread
import asyncio
import itertools
import json
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import pytest

import pyweb
import pyweb.sync
from tests.support import LOGITS_TOLERANCE, ROOT, TINY, relative_error, transformers_logits

SHORT = {"temperature": 0, "max_tokens": 3}
TEXTS = ["the sky", "bread", "rain"]


@pytest.fixture(scope="module")
def chat():
    with pyweb.sync.load(TINY / "llama", quant="f16", device="cpu") as model:
        yield model


@pytest.fixture(scope="module")
def embedder():
    with pyweb.sync.load(TINY / "bert", quant="f16", device="cpu") as model:
        yield model


def texts_of(replies):
    return [reply.text for reply in replies]


def test_a_generator_may_call_a_model(chat, embedder):
    def answers():
        return (chat.generate(text, **SHORT).text for text in TEXTS)

    listed = list(answers())
    np.testing.assert_array_equal(embedder.embed(answers()), embedder.embed(listed))
    assert texts_of(chat.generate_many(answers(), **SHORT)) == [chat.generate(text, **SHORT).text for text in listed]
    tokens = chat.generate("a", **SHORT).token_ids
    found = chat.logits(token for text in "a" for token in chat.generate(text, **SHORT).token_ids)
    np.testing.assert_array_equal(found, chat.logits(tokens))


def test_a_cursor_is_read_on_the_thread_that_made_it(chat, embedder):
    tokens, expected = transformers_logits("llama")
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = lambda _, row: row[0]

        def cursor(values):
            return database.execute("values " + ", ".join(["(?)"] * len(values)), values)

        assert relative_error(chat.logits(cursor(tokens))[-len(expected) :], expected) < LOGITS_TOLERANCE
        np.testing.assert_array_equal(embedder.embed(cursor(TEXTS)), embedder.embed(TEXTS))
        assert texts_of(chat.generate_many(cursor(TEXTS), **SHORT)) == texts_of(chat.generate_many(TEXTS, **SHORT))


def test_progress_runs_on_the_callers_thread_and_may_call_a_model(chat, embedder):
    reports = []

    def progress(*report):
        reports.append((*report, threading.current_thread(), chat.generate("a", **SHORT).text))

    rest = threading.current_thread(), chat.generate("a", **SHORT).text
    chat.generate_many(TEXTS, progress, **SHORT)
    embedder.embed(TEXTS, progress)
    counts = [("generate", done, 3) for done in range(4)] + [("embed", 0, 3), ("embed", 3, 3)]
    assert reports == [(*count, *rest) for count in counts]


def test_loads_progress_cannot_call_a_model_and_is_told_so(chat):
    with pytest.raises(pyweb.Error, match="would wait for itself"):
        pyweb.sync.load(TINY / "llama", device="cpu", progress=lambda *_: chat.generate("a", **SHORT))
    assert chat.generate("a", **SHORT).finish_reason == "length"


def test_an_error_in_the_callers_code_ends_the_work(chat):
    def fail(stage="", done=1, total=0):
        if done:
            raise KeyError("the caller's own")

    for prompts, progress in (itertools.chain("ab", map(fail, "c")), None), (itertools.repeat("a"), fail):
        with pytest.raises(KeyError, match="the caller's own"):
            chat.generate_many(prompts, progress, **SHORT)
    chat.generate("a", **SHORT)
    assert not chat._inner._engine.scheduler.waiting


def test_bad_iterables_are_refused_even_if_they_are_endless(chat, embedder):
    for call in embedder.embed, chat.generate_many, chat.logits:
        for wrong in "one text", 7, itertools.repeat(None):
            with pytest.raises(pyweb.BadArgument):
                call(wrong)
    with pytest.raises(pyweb.BadArgument, match="progress must be"):
        embedder.embed(TEXTS, "query")


FORKING = """
import asyncio, json, os, signal, sys, pyweb, pyweb.sync
tiny, device = sys.argv[1:]
short = {"temperature": 0, "max_tokens": 3}
model, embedder = pyweb.sync.load(tiny + "/llama", device=device), pyweb.sync.load(tiny + "/bert", device="cpu")
plain = asyncio.run(pyweb.load(tiny + "/llama", device="cpu"))
asyncio.run(plain.generate("a", **short))
begun, unread = model.stream("a", temperature=0, max_tokens=20), plain.stream("b", **short)
next(begun)
async def first(stream):
    return await anext(stream)
calls = {
    "generate": lambda: model.generate("a"),
    "generate_many": lambda: model.generate_many(["a"]),
    "logits": lambda: model.logits([5]),
    "embed": lambda: embedder.embed(["a"]),
    "stream": lambda: list(begun),
    "async": lambda: asyncio.run(plain.generate("a")),
    "async stream": lambda: asyncio.run(first(unread)),
    "cancel": begun.cancel,
    "close": model.close,
    "load": lambda: pyweb.sync.load(tiny + "/llama", device=device).generate("a", **short),
}
if not (child := os.fork()):
    signal.alarm(100)  # This ends a child that hangs.
    errors = {}
    for name, call in calls.items():
        try:
            call()
        except pyweb.Error as error:
            errors[name] = str(error)
    print(json.dumps(errors), flush=True)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
list(begun)
assert begun.reply.finish_reason == "length"
"""


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.posix
def test_a_forked_child_is_told_to_load_its_own_model(device):
    # In a process of its own: pytest's has other tests' GPU drivers and browsers in it, whose threads a fork loses.
    done = subprocess.run([sys.executable, "-c", FORKING, TINY, device], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout)
    if device == "gpu":
        assert "spawn" in errors.pop("load")
    assert list(errors) == ["generate", "generate_many", "logits", "embed", "stream", "async", "async stream"]
    assert all("forked" in message for message in errors.values())


def test_ctrl_c_is_heard_though_it_wakes_no_wait_and_the_work_is_cancelled(chat, monkeypatch):
    """`interrupt_main` only sets a flag, which is all that Ctrl-C does to a waiting thread on Windows."""
    cancelled = threading.Event()

    async def generate(*_):
        await asyncio.sleep(0.1)
        _thread.interrupt_main()
        try:
            await asyncio.sleep(30)
        except asyncio.CancelledError:
            cancelled.set()

    monkeypatch.setattr(type(chat._inner), "generate", generate)
    with pytest.raises(KeyboardInterrupt):
        chat.generate("a")
    assert cancelled.wait(30)
