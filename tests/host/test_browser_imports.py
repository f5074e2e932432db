"""The modules that a tab imports work with only the packages that a tab has."""

import functools
import importlib.metadata
import json
import re
import subprocess
import sys
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
DEPENDENCIES = PYPROJECT["project"]["dependencies"]
(CONTRACT,) = (each for each in PYPROJECT["tool"]["importlinter"]["contracts"] if each["type"] == "forbidden")
providers = functools.cache(importlib.metadata.packages_distributions)

IMPORT_AS_A_TAB = """
import asyncio, importlib, json, sys
from unittest.mock import MagicMock

import numpy  # A native build may only be imported on its real platform.

modules, blocked = json.load(sys.stdin)
sys.modules.update(dict.fromkeys(blocked))  # Python refuses to import a name whose entry is None.
sys.modules.update({name: MagicMock() for name in ("js", "pyodide", "pyodide.code", "pyodide.ffi")})
sys.platform = "emscripten"
for name in modules:
    importlib.import_module(name)
assert sys.modules["pyweb.host"].IN_BROWSER
"""


def installed_in_a_tab(requirements):
    """The distributions that micropip would install for these requirements."""
    names = set()
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"sys_platform": "emscripten", "extra": ""}):
            names.add(canonicalize_name(requirement.name))
            names |= installed_in_a_tab(importlib.metadata.requires(requirement.name) or [])
    return names


def modules_of(distributions):
    """The top-level names that these installed distributions provide."""
    return {module for module, names in providers().items() if distributions & set(map(canonicalize_name, names))}


def browser_modules():
    for name in CONTRACT["source_modules"]:
        yield name
        for path in sorted(ROOT.joinpath(*name.split(".")).rglob("*.py")):
            yield ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def test_every_browser_module_imports_with_the_native_packages_blocked():
    allowed = {"pyweb", *modules_of(installed_in_a_tab(DEPENDENCIES)), *sys.stdlib_module_names}
    blocked = {*providers(), *CONTRACT["forbidden_modules"]} - allowed
    modules = ["pyweb", *browser_modules()]
    assert {"wgpu", "httpx"} <= blocked and {"pyweb.models.llama", "pyweb.host.browser.device"} <= set(modules)
    lists = json.dumps([modules, sorted(blocked)])
    done = subprocess.run(
        [sys.executable, "-c", IMPORT_AS_A_TAB], input=lists, capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr


def test_the_import_contract_forbids_every_native_dependency():
    declared = {canonicalize_name(Requirement(each).name) for each in DEPENDENCIES}
    for name in declared - installed_in_a_tab(DEPENDENCIES):
        assert modules_of({name}) & set(CONTRACT["forbidden_modules"]), name


def test_few_modules_outside_host_ask_where_they_run():
    """import-linter cannot see these questions, since they need no import of their own."""

    def asking(pattern, *exempt_folders):
        sources = {path.relative_to(ROOT / "pyweb"): path.read_text("utf-8") for path in ROOT.glob("pyweb/**/*.py")}
        found = (path for path, source in sources.items() if re.search(pattern, source))
        return {path.as_posix() for path in found if path.parts[0] not in exempt_folders}

    assert asking(r"\bIN_BROWSER\b", "host") <= {"loader.py", "sync.py"}
    # The commands and the server only run natively, and may ask for the operating system.
    assert not asking(r"\b(sys\.platform|os\.name|platform\.system)\b", "host", "cli", "server")
