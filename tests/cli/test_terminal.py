"""Output that is not UTF-8, that nobody reads, or that tries to drive the terminal."""

import json
import os
import subprocess
import sys

import pytest

from pyweb.cli import terminal
from pyweb.cli.terminal import printable
from tests.cli.in_process import Terminal, error_of, pyweb
from tests.cli.support import EMBED, RUN, command, error_in
from tests.support import ROOT, TINY

BUFFERED = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}


def test_control_characters_cannot_drive_the_terminal(tmp_path):
    assert printable("a\x1b[2J\r\x9b\n\té") == "a\\x1b[2J\\x0d\\x9b\n\té"
    assert "\\x1b[2J" in error_of(*EMBED, tmp_path / "\x1b[2J")
    assert "\\x9b2J" in error_of("run", "--model", tmp_path / "\x9b2J", "Hello")


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_an_answer_and_its_reasoning_are_escaped(monkeypatch, encoding):
    pieces = iter([("\x1b[2J雨", ""), ("", "\x1b]0;雨")])
    monkeypatch.setattr("pyweb.text.reasoning.ReasoningParser.push", lambda *_: next(pieces, ("", "")))
    done = pyweb(*RUN, "Hello", encoding=encoding, output=Terminal)
    assert done.stdout == "\\x1b]0;雨\n".encode(encoding, "backslashreplace")
    assert done.stderr.endswith("\\x1b[2J雨\n\n".encode(encoding, "backslashreplace"))


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252"])
def test_an_answer_to_a_schema_is_json_on_any_terminal(tmp_path, encoding):
    (file := tmp_path / "schema.json").write_text(json.dumps({"const": "\x7f\x9bé雨🌍"}))
    printed = pyweb(
        *RUN, "--schema", file, "--max-tokens=40", "Hello", encoding=encoding, output=Terminal
    ).stdout.decode()
    assert json.loads(printed) == "\x7f\x9bé雨🌍"
    assert printed.strip().isprintable() and printed.isascii() == (encoding != "utf-8")


def test_a_name_that_the_terminal_lacks_is_escaped(tmp_path):
    assert b"\\u96e8" in pyweb("convert", TINY / "llama", tmp_path / "雨", encoding="ascii", output=Terminal).stdout


def test_a_file_or_pipe_gets_utf_8_whatever_the_code_page(tmp_path):
    assert "雨".encode() in pyweb("convert", TINY / "llama", tmp_path / "雨", encoding="cp1252").stdout


def run_buffered(*arguments, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run(command(*arguments), input=b"a", cwd=ROOT, env=BUFFERED, **streams)


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("arguments", [RUN, ["cache", "list"]], ids=["as it goes", "as it exits"])
def test_a_command_that_writes_to_a_closed_pipe_ends_quietly(closed_pipe, arguments):
    done = run_buffered(*arguments, stdout=closed_pipe)
    assert (done.returncode, done.stderr.replace(b"Converting...", b"").strip()) == (1, b"")


def test_the_work_goes_on_when_nobody_reads_its_notices(closed_pipe, tmp_path):
    done = run_buffered("convert", TINY / "llama", tmp_path / "pack", stderr=closed_pipe)
    assert (done.returncode, done.stdout[:5]) == (0, b"Wrote")


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs Linux's /dev/full")
def test_a_full_disk():
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        done = run_buffered("cache", "list", stdout=full)
    done.stdout = b""
    assert "No space left" in error_in(done)


@pytest.mark.parametrize(("piped", "prompt"), [(b"", "Why?"), (b"Rain.", "Why?\n\nRain.")])
def test_a_pipe_that_stays_silent_is_not_waited_for(monkeypatch, piped, prompt):
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "wb") as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(terminal, "_PIPE_SECONDS", 0.05)
        if writer.write(piped):
            writer.close()
        assert terminal.gather_prompt("Why?") == prompt
