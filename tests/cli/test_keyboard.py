"""A chat on a terminal, and Ctrl-C."""

import json
import os
import pty
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from unittest.mock import Mock

import pytest

from pyweb.host.native.cpu import CpuDevice
from pyweb.text.output_parser import OutputParser
from pyweb.weights.writer import PackWriter
from tests.cli.in_process import pyweb
from tests.cli.support import EMBED, RUN, command
from tests.support import ROOT, TINY


@contextmanager
def chatting(*flags):
    """Starts a chat on a pseudo-terminal. Yields a function that types into it and returns the process."""
    keyboard, terminal = pty.openpty()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command(*RUN, "--json", *flags), stdin=terminal, cwd=ROOT, **pipes) as chat:

        def say(typed):
            os.write(keyboard, typed)
            return chat

        try:
            yield say
            assert say(b"\x04").wait(60) == 0
        finally:
            chat.kill()
            os.close(keyboard)
            os.close(terminal)


def token_ids(chat):
    return json.loads(chat.stdout.readline().lstrip(b"> "))["token_ids"]


def next_error(chat):
    return next(line for line in chat.stderr if line.startswith(b"error: "))


def test_a_chat_remembers_through_mistakes_until_it_is_cleared(answer):
    first = answer("Hello")
    history = [{"role": "user", "content": "Hello"}, first.message, {"role": "user", "content": "Two\npasted lines"}]
    with chatting("--context=200") as say:
        assert token_ids(say(b"Hello\n")) == first.token_ids
        assert b"neither UTF-8" in next_error(say(b"caf\xe9\n"))
        assert b"/clear starts afresh" in next_error(say(b"~" * 200 + b"\n"))
        assert token_ids(say(b"Two\npasted lines\n")) == answer(history).token_ids
        assert token_ids(say(b"/clear\nHello\n")) == first.token_ids


def press_ctrl_c_in(monkeypatch, owner, name, call):
    """Sends SIGINT during the method's nth call, where n is `call`. Returns a list that records each call."""
    method, calls = getattr(owner, name), []

    def pressing(*arguments, **options):
        calls.append(arguments)
        if len(calls) == call:
            time.sleep(0.05)  # Lets the main thread print the earlier tokens and block again.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.05)
        return method(*arguments, **options)

    monkeypatch.setattr(owner, name, pressing)
    return calls


def interrupted(*arguments, **options):
    done = pyweb(*arguments, **options)
    assert (done.returncode, done.stderr.replace(b"Converting...\n", b"")) == (130, b"")
    return done.stdout


def test_ctrl_c_keeps_the_answer_so_far(monkeypatch, answer):
    whole = answer("Hello", max_tokens=400).token_ids
    press_ctrl_c_in(monkeypatch, OutputParser, "push", 8)
    reply = json.loads(interrupted(*RUN, "--max-tokens=400", "--json", "Hello"))
    assert reply["finish_reason"] == "cancelled"
    assert reply["token_ids"] == whole[: len(reply["token_ids"])] != whole


def test_ctrl_c_in_a_chat_ends_the_answer_or_the_line_and_the_chat_goes_on(monkeypatch, answer):
    typed = Mock(side_effect=["Hello", KeyboardInterrupt, "Go on", "/clear", "Hello", EOFError])
    monkeypatch.setattr(sys.modules["pyweb.cli.run"], "gather_prompt", lambda argument: None)
    monkeypatch.setattr(sys.modules["pyweb.cli.run"], "read_message", typed)
    press_ctrl_c_in(monkeypatch, OutputParser, "push", 8)
    done = pyweb(*RUN, "--max-tokens=100", "--json")
    cut, following, afresh = (json.loads(line) for line in done.stdout.splitlines() if line)
    assert (done.returncode, cut["finish_reason"]) == (0, "cancelled")
    history = zip(["user", "assistant", "user"], ["Hello", cut["text"], "Go on"], strict=True)
    messages = [{"role": role, "content": content} for role, content in history]
    assert following["token_ids"] == answer(messages, max_tokens=100).token_ids
    assert afresh["token_ids"] == answer("Hello", max_tokens=100).token_ids


@pytest.mark.parametrize(
    ("arguments", "method"),
    [([*RUN, "Hello"], "allocate"), (EMBED, "read"), (["perplexity", ROOT / "LICENSE", *RUN[1:7]], "read")],
    ids=["loading", "embedding", "measuring"],
)
def test_ctrl_c_ends_other_work(monkeypatch, arguments, method):
    press_ctrl_c_in(monkeypatch, CpuDevice, method, 2)
    assert interrupted(*arguments, piped=b"the sky\n" * 5000) == b""


def test_ctrl_c_leaves_no_part_of_a_conversion(monkeypatch, tmp_path):
    press_ctrl_c_in(monkeypatch, PackWriter, "add_tensor", 2)
    assert interrupted("convert", TINY / "llama", tmp_path / "pack") == b""
    assert [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size] == []
