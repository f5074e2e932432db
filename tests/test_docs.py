"""Runs each page's examples as they are written, in a folder where tiny models stand in for those that they name.

A shell command is run, or checked without running, or listed in SKIPPED. Any other fails.
"""

import ast
import asyncio
import importlib.util
import inspect
import itertools
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import typer.main

import pyweb
from pyweb.cli import app
from pyweb.cli.options import DEFAULT_MODEL
from pyweb.server.chromium import hosted
from pyweb.server.http import listen
from pyweb.train.dash.fit import Plan
from pyweb.weights.dash import DashConfig
from tests.support import DATA, ROOT, SMOLLM, TINY, altered
from tests.text.tools.support import calling_model

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "Air scatters blue light most, and so the sky is blue.\n"
FILES = dict.fromkeys(["notes.txt", "email.txt", "lines.txt", "long.txt"], TEXT * 2)
FILES |= dict.fromkeys(["manual.txt", "support-chats.txt", "handbook.md"], TEXT * 20)
FILES["booking.json"] = json.dumps({"properties": {"paid": {"type": "boolean"}}, "required": ["paid"]})
FILES["requests.jsonl"] = re.findall(
    "```json\n(.*?)```", (ROOT / "docs" / "commands.md").read_text("utf-8"), re.DOTALL
)[0]
# pyweb commands whose flags are parsed here, and whose work is tested elsewhere.
NOT_RUN = {
    "owner/repo": "needs that repository",
    "--host 0.0.0.0": "would listen beyond this machine",
    "--remote-models": "needs the Hub",
    "bench --browser": "is slow",
    "cache remove": "would empty the cache that other tests share",
    "run --system": "needs a terminal",
}
# Other projects' commands, which are neither run nor checked.
SKIPPED = {
    "python3 -m venv .venv": "tools/check makes its own environment in this way",
    ". .venv/bin/activate": "the tests already run in an environment",
    "pip install .": "tests/browser/test_installed.py installs the package",
    "pip install -q .": "tests/browser/test_installed.py installs the package",
    "pip install .[audio]": "the tests' environment has it",
    "pip install .[precompile]": "would change the tests' environment",
    "pip install .[ray]": "would change the tests' environment",
    "python3.14 -m pip install pyodide-build": "would change another Python's environment",
    "uv tool install --python 3.14 --with pyodide-build pyodide-cli": "would install a tool for the user",
}
NOT_EXAMPLES = {"", "html", "json", "mermaid"}


def blocks(page):
    found = re.findall(r"^ *```(\S*)\n(.*?)^ *```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [(language, text) for language, text in found if language not in NOT_EXAMPLES]


def commands(script):
    """The words of each command in a shell block."""
    for line in script.replace("\\\n", " ").splitlines():
        groups = itertools.groupby(shlex.split(line, comments=True), lambda word: word == "&&")
        yield from (list(words) for is_separator, words in groups if not is_separator)


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))


def check_module(module, arguments):
    """Fails unless `python -m` would find the module, and its help names each flag among the arguments."""
    spec = importlib.util.find_spec(module)
    if spec and spec.submodule_search_locations:
        spec = importlib.util.find_spec(f"{module}.__main__")
    assert spec, f"python -m cannot run {module}"
    if flags := flags_in(arguments):
        usage = subprocess.check_output([sys.executable, "-m", module, "--help"], cwd=ROOT, text=True, timeout=120)
        assert flags <= flags_in(usage), f"{module} lacks a flag"


class Reader:
    """Follows a page from top to bottom."""

    def __init__(self, patch, stack):
        self.patch, self.url = patch, None

        def serve(site, *_):
            self.url = stack.enter_context(hosted(site))
            self.while_serving()

        self.while_serving = lambda: None
        patch.setattr("pyweb.server.http.serve_until_stopped", serve)
        patch.setattr("pyweb.server.http.listen", lambda *_: listen("127.0.0.1", 0))
        small = Plan(length=320, windows=2, epochs=1, dash=DashConfig(width=16, block=16, top_k=4, local_blocks=2))
        patch.setattr("pyweb.train.dash.fit.Plan", lambda: small)
        patch.setattr("pyweb.train.dash.fit._MODULES", 1)
        patch.setattr("secrets.randbits", lambda _: 0)

    def shell(self, words):
        line = " ".join(words)
        match words:
            case _ if line in SKIPPED:
                pass
            case ["python", "-m", "pyweb", *arguments]:
                self.shell(["pyweb", *arguments])
            case ["pyweb", *arguments] if any(part in line for part in NOT_RUN):
                command = typer.main.get_command(app)
                while hasattr(command, "commands"):
                    command = command.commands[arguments.pop(0)]
                command.make_context("pyweb", arguments)
            case ["pyweb", *arguments, "<", piped]:
                self.pyweb(arguments, piped)
            case ["pyweb", *arguments]:
                self.pyweb(arguments, os.devnull)
            case ["python", script, *arguments] if script.endswith(".py"):
                self.patch.setattr(sys, "argv", [script, *arguments])
                runpy.run_path(script, run_name="__main__")
            case ["python", "-m", module, *arguments]:
                check_module(module, " ".join(arguments))
            case ["tools/check", *arguments]:
                header = (ROOT / "tools" / "check").read_text("utf-8").partition("\nset ")[0]
                assert set(arguments) <= flags_in(header)
            case _:
                pytest.fail(f"no rule covers `{line}`; add one to Reader.shell, or list it in SKIPPED with a reason")

    def pyweb(self, arguments, piped):
        with Path(piped).open() as file:
            self.patch.setattr(sys, "stdin", file)
            assert not app(arguments, standalone_mode=False)

    def python(self, code):
        if "micropip" in code or "import js\n" in code:  # It needs Pyodide, so tests/browser runs it.
            return
        if "import ray" in code:  # tests/bulk runs it, on a Ray that is kept to this machine.
            return
        if re.search("@pyweb.(expose|chat)", code):
            Path("app.py").write_text(code)
        if self.url:  # The stand-ins are folders, which the API names without an owner.
            code = re.sub(r'model="[\w-]+/', 'model="', code.replace("http://127.0.0.1:8000/", self.url))
        compiled = compile(code, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)

        async def awaiting():
            async with await pyweb.load(SMOLLM) as model:  # The page's Python tab provides `model`.
                await eval(compiled, {"model": model})

        if compiled.co_flags & inspect.CO_COROUTINE:
            asyncio.run(awaiting())
        else:
            exec(compiled, {})


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in SMOLLM, DEFAULT_MODEL:
        altered("llama", Path(name), max_position_embeddings=512)
    qwen = calling_model("qwen3", "qwen", Path("Qwen/Qwen3-0.6B"))
    # With many end tokens, a random model's answers end soon.
    (qwen / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(270, 300)]}))
    shutil.copytree(TINY / "bert", "sentence-transformers/all-MiniLM-L6-v2")
    shutil.copytree(TINY / "bert_reranker", "cross-encoder/ms-marco-MiniLM-L6-v2")
    shutil.copytree(TINY / "whisper", "openai/whisper-base")
    shutil.copy(DATA / "speech" / "meeting.ogg", ".")
    shutil.copy(DATA / "gguf" / "mixed.gguf", "model-Q4_K_M.gguf")
    shutil.copytree(DATA / "vision" / "smolvlm", "HuggingFaceTB/SmolVLM-256M-Instruct")
    shutil.copy(DATA / "vision" / "real" / "house.jpg", "photo.jpg")
    for name in "examples", "static":
        shutil.copytree(ROOT / name, name)
    for name, text in FILES.items():
        Path(name).write_text(text)
    with ExitStack() as stack:
        yield Reader(monkeypatch, stack)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, reader):
    steps = []
    for language, text in blocks(page):
        assert language in ("python", "sh"), "a block in another language belongs in NOT_EXAMPLES"
        steps += [(reader.python, text)] if language == "python" else [(reader.shell, each) for each in commands(text)]

    def follow():
        while steps:
            run, example = steps.pop(0)
            run(example)

    reader.while_serving = follow  # `serve` blocks, so the rest of the page runs inside it.
    follow()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tools_named_in_prose_exist_and_take_their_flags(page):
    for module, arguments in re.findall(r"`python -m (tools[\w.]*)([^`]*)`", page.read_text("utf-8")):
        check_module(module, arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)\s:]+)\)", page.read_text("utf-8"))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
