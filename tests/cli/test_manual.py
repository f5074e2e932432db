"""The manual names everything that is public."""

import re

import typer.main

import pyweb
import pyweb.sync
from pyweb.cli import app
from pyweb.engine.settings import Settings
from pyweb.text.tokenizer import Tokenizer
from tests.support import ROOT


def words_in_code(page):
    prose = re.sub("```.*?```", "", (ROOT / "docs" / page).read_text("utf-8"), flags=re.DOTALL)
    return set(re.findall(r"[\w-]+", " ".join(re.findall("`([^`]*)`", prose))))


def commands_and_flags(command):
    yield from (flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-")
    for name, inner in getattr(command, "commands", {}).items():
        yield from (name, *commands_and_flags(inner))


def test_every_command_and_flag():
    names = set(commands_and_flags(typer.main.get_command(app)))
    assert {"remove", "--all", "--no-thinking"} <= names <= words_in_code("commands.md")


def test_every_public_name():
    exported = [getattr(module, name) for module in (pyweb, pyweb.sync) for name in module.__all__]
    classes = [each for each in (*exported, Tokenizer, Settings) if isinstance(each, type)]
    members = {name for each in classes for name in (*vars(each), *getattr(each, "__annotations__", ()))}
    assert {*pyweb.__all__, *(name for name in members if name[0] != "_")} - words_in_code("api.md") == set()
