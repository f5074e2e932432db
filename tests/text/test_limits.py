"""The limits in docs/api.md. A refusal must come before any copy is made."""

import functools
import tracemalloc

import pytest

import pyweb.sync
from pyweb import BadArgument, ContextOverflow
from pyweb.text.messages import as_messages
from pyweb.text.stops import StopStrings
from pyweb.text.tools.definitions import as_tool_set
from tests.support import TINY
from tests.text.tools.support import tool

TOO_LONG = "a" * (2**22 + 1)
HELLO = {"role": "user", "content": "Hello"}
DOUBLED = functools.reduce(lambda inner, _: ["a" * 1000, inner, inner], range(60), [])
ENDLESS = []
ENDLESS.append(ENDLESS)
CALL = {"function": {"name": "f", "arguments": TOO_LONG}}


@pytest.fixture(scope="module")
def model():
    with pyweb.sync.load(TINY / "qwen3", device="cpu") as model:
        yield model


REFUSED = {
    "prompt": (TOO_LONG, {}, ContextOverflow, "over 4 MiB"),
    "raw prompt": (TOO_LONG, {"raw": True}, ContextOverflow, "over 4 MiB"),
    "parts": ([HELLO | {"content": [{"type": "text", "text": "a" * 1000}] * 9000}], {}, ContextOverflow, "4 MiB"),
    "arguments": ([{"role": "assistant", "tool_calls": [CALL]}], {}, ContextOverflow, "4 MiB of messages"),
    "doubling": ([HELLO | {"extra": DOUBLED}], {}, ContextOverflow, "4 MiB of messages"),
    "nesting": ([HELLO | {"extra": ENDLESS}], {}, BadArgument, "over 128 levels"),
    "messages": ([HELLO] * 10_001, {}, BadArgument, "10,001 messages, and the limit is 10,000"),
    "tools": ("Hello", {"tools": [tool("f")] * 1001}, BadArgument, "1,001 tools"),
    "a tool": ("Hello", {"tools": [tool("f", a={"enum": DOUBLED})]}, ContextOverflow, "4 MiB of tools"),
    "stops": ("Hello", {"stop": ["a"] * 1001}, BadArgument, "1,001 stop strings"),
    "a stop": ("Hello", {"stop": "a" * 1001}, BadArgument, "1,001 characters"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_too_much_is_refused_in_little_memory(model, name):
    prompt, settings, error, cause = REFUSED[name]
    tracemalloc.start()
    try:
        with pytest.raises(error, match=cause):
            model.stream(prompt, **settings)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_the_tokenizer_counts_bytes(model):
    with pytest.raises(ContextOverflow, match="over 4 MiB"):
        model.tokenizer.encode("🌍" * (2**20 + 1))


def test_counts_may_reach_their_limits():
    assert len(as_messages([HELLO] * 10_000)) == 10_000
    assert len(as_tool_set([tool(f"f{index}") for index in range(1000)], None).tools) == 1000
    assert StopStrings([f"{index:a<1000}" for index in range(1000)]).push("b 999a") == "b "
