"""Finds a script's mistakes without running it: it is written for the browser, and may do anything on import."""

import ast
import importlib.util
import logging
import re
import sys
import tomllib
from collections.abc import Collection
from pathlib import Path

from packaging.specifiers import SpecifierSet

from pyweb.errors import BadArgument
from pyweb.server.packages.package import PYTHON

_MAX_BYTES = 16 << 20
_IN_THE_BROWSER = {"pyweb", "numpy", "jinja2", "markupsafe", "js", "pyodide", "pyodide_js"}
# Pyodide's Python may be newer than this one, and has these modules too.
_STDLIB = {*sys.stdlib_module_names, "annotationlib", "compression"}
_ONLY_NATIVE = "pyweb.sync"
_METADATA_START = re.compile(r"^# /// script[ \t]*$", re.MULTILINE)
_METADATA = re.compile(rf"{_METADATA_START.pattern}\n((?:#(?: .*)?\n)*)# ///[ \t]*$", re.MULTILINE)


class Script:
    def __init__(self, path: Path) -> None:
        self.name = path.name
        if path.suffix.lower() != ".py":
            raise BadArgument(f"--script {path} is not a .py file; name the Python file that has the functions")
        if not self.name.isprintable():
            raise BadArgument(f"the name of --script {str(path)!r} is not text in this locale; rename the file")
        try:
            with path.open("rb") as file:
                self.source = file.read(_MAX_BYTES + 1)
        except OSError as error:
            raise BadArgument(f"cannot read --script {path} ({error.strerror}); name a Python file") from error
        if len(self.source) > _MAX_BYTES:
            raise BadArgument(f"{self.name} is over {_MAX_BYTES >> 20} MiB; move its data to files, and --include them")
        self._tree = _parse(self.source, self.name)
        self.dependencies = _inline_dependencies(self.source, self.name)
        self._from_pyweb = _names_from_pyweb(self._tree)
        self.exposes = _exposes(self._tree)
        self.chats = self._has_chat_function()
        if not (self.exposes or self.chats):
            raise BadArgument(
                f"{self.name} exposes no function; put @pyweb.expose above each one that the page may call, "
                "or @pyweb.chat above the one that answers a chat"
            )

    def mentions(self, text: str) -> bool:
        return any(isinstance(node, ast.Constant) and node.value == text for node in ast.walk(self._tree))

    def loaded_models(self) -> list[str]:
        """The sources that the script passes to `pyweb.load` or `pyweb.shared` as literals or top-level constants."""
        constants = {
            target.id: statement.value
            for statement in self._tree.body
            if isinstance(statement, ast.Assign)
            for target in statement.targets
            if isinstance(target, ast.Name)
        }
        found = []
        for node in ast.walk(self._tree):
            match node:
                case ast.Call(func=function, args=[source]) if self._refers_to(function, "load", "shared"):
                    match constants.get(source.id) if isinstance(source, ast.Name) else source:
                        case ast.Constant(value=str(name)):
                            found.append(name)
        return list(dict.fromkeys(found))

    def check_imports(self, shipped: Collection[str]) -> None:
        """Refuses a top-level import that the browser lacks. A nested import may be meant only for native runs."""
        for statement in self._tree.body:
            where = f"{self.name}, line {statement.lineno}"
            for module in _imported_by(statement):
                top = module.partition(".")[0]
                if not top:
                    raise BadArgument(f"{where}: a script is in no package; make the relative import a plain one")
                if f"{module}.".startswith(f"{_ONLY_NATIVE}."):
                    raise BadArgument(f"{where}: {_ONLY_NATIVE} does not run in a browser; use `await pyweb.load`")
                if top not in {*_STDLIB, *_IN_THE_BROWSER, *shipped}:
                    raise BadArgument(
                        f"{where}: the browser has no module {top}; "
                        "name its package with --package or in the script's inline metadata, "
                        "or add your own file or folder with --include"
                    )

    def _has_chat_function(self) -> bool:
        lines = sorted(
            use.lineno
            for node in ast.walk(self._tree)
            for use in ([node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", []))
            if self._refers_to(use, "chat")
        )
        if len(lines) > 1:
            raise BadArgument(f"{self.name}, line {lines[1]}: line {lines[0]} has @pyweb.chat already; keep only one")
        return bool(lines)

    def _refers_to(self, node: ast.expr, *functions: str) -> bool:
        """Whether `node` is one of pyweb's `functions`, under whatever name the script imported it."""
        match node:
            case ast.Attribute(value=ast.Name(id=name), attr=function):
                return self._from_pyweb.get(name) == "pyweb" and function in functions
            case ast.Name(id=name):
                return self._from_pyweb.get(name) in functions
        return False


def _names_from_pyweb(tree: ast.Module) -> dict[str, str]:
    """Maps the script's names for pyweb and its members to their real names."""
    names = {"pyweb": "pyweb"}
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                names |= {alias.asname: "pyweb" for alias in aliases if alias.name == "pyweb" and alias.asname}
            case ast.ImportFrom(module="pyweb", names=[ast.alias(name="*")]):
                names |= {name: name for name in ("chat", "load", "shared")}
            case ast.ImportFrom(module="pyweb", names=aliases):
                names |= {alias.asname or alias.name: alias.name for alias in aliases}
    return names


def _exposes(tree: ast.Module) -> bool:
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr="expose") | ast.Name(id="expose") | ast.alias(name="expose", asname=str()):
                return True
    return False


def _parse(source: bytes, name: str) -> ast.Module:
    if b"\0" in source:
        raise BadArgument(f"{name} is UTF-16 or not text, which Python does not run; save it as UTF-8")
    try:
        # Some errors, such as a `return` outside a function, only the compiler finds.
        compile(source, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        return ast.parse(source, name)
    except SyntaxError as error:
        where = f"{name}, line {error.lineno}" if error.lineno else name
        way_out = "save it as UTF-8" if "codec can't decode" in error.msg else "mend the script"
        raise BadArgument(f"{where}: {type(error).__name__}: {error.msg}; {way_out}") from None
    except (RecursionError, MemoryError):  # The parser raises MemoryError when its stack is full.
        raise BadArgument(f"{name} is nested too deeply for Python; split its longest expression") from None


def _inline_dependencies(source: bytes, name: str) -> list[str]:
    """The requirements in a script's inline metadata (PEP 723), which must also allow the browser's Python."""
    text = importlib.util.decode_source(source)
    if not (starts := len(_METADATA_START.findall(text))):
        return []
    way_out = "write one block of comments, from `# /// script` to `# ///`, that has `dependencies = [...]`"
    if starts > 1 or not (block := _METADATA.search(text)):
        raise BadArgument(f"{name}'s inline metadata is {'repeated' if starts > 1 else 'not closed'}; {way_out}")
    # Blank lines stand for those above the block, so that an error has the script's own line number.
    toml = "\n" * text.count("\n", 0, block.start(1)) + re.sub(r"(?m)^# ?", "", block[1])
    try:
        metadata = tomllib.loads(toml)
        pythons = SpecifierSet(str(metadata.get("requires-python", "")))
    except (ValueError, RecursionError) as error:
        raise BadArgument(f"{name}'s inline metadata is malformed: {error}; {way_out}") from None
    if PYTHON not in pythons:  # The bound is often there for a package that only native runs use.
        logging.getLogger("pyweb").warning("%s asks for Python %s, but the browser has %s.", name, pythons, PYTHON)
    dependencies = metadata.get("dependencies", [])
    if not (isinstance(dependencies, list) and all(isinstance(each, str) for each in dependencies)):
        raise BadArgument(f"the dependencies in {name}'s inline metadata are not a list of strings; {way_out}")
    return dependencies


def _imported_by(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.Import(names=names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module=module, names=names, level=level):
            return [f"{'.' * level}{module}.{alias.name}" for alias in names]
    return []
