"""Reads and checks a developer's application: the files that `--script`, `--page`, `--include` and `--package` name."""

import itertools
import logging
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from pyweb.errors import BadArgument
from pyweb.host.text_io import read_text
from pyweb.results import Progress, no_progress
from pyweb.server.export import RECORD
from pyweb.server.packages import find_packages
from pyweb.server.packages.package import Package
from pyweb.server.script import Script
from pyweb.server.security import HtmlReader
from pyweb.server.wheels import zip_of

MAX_FILES = 20_000
MAX_BYTES = 1 << 30
"""The limit on all included files together, since a visitor's tab holds them in memory."""

_URL_ATTRIBUTES = {"script": "src", "link": "href", "img": "src", "source": "src", "video": "src", "audio": "src"}
_LOADED_LINKS = {"stylesheet", "icon", "preload", "modulepreload", "manifest"}
_OnSkip = Callable[[Path, str], None]
_log = logging.getLogger("pyweb")


class OwnPage(HtmlReader):
    """The HTML given to `--page`, and the URLs of the files that it loads."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self.html = html
        self.references: list[str] = []
        self.feed(html)
        self.close()

    def encode(self) -> bytes:
        # A static host may name no character set, or a wrong one. A byte-order mark overrules both.
        return self.html.encode("utf-8" if self.html.isascii() else "utf-8-sig")

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        values = {name: value for name, value in attrs if value}
        is_loaded = tag != "link" or _LOADED_LINKS.intersection(values.get("rel", "").lower().split())
        if is_loaded and (reference := values.get(_URL_ATTRIBUTES.get(tag, ""))):
            self.references.append(reference.strip())


@dataclass(frozen=True)
class Application:
    script: Script
    included: Mapping[str, Path]
    """The included files, by their paths relative to the script."""
    packages: Sequence[Package]
    page: OwnPage | None
    """None for the generated form, or the chat."""
    page_files: Mapping[str, Path]
    """The same files, by their paths relative to the page."""

    @property
    def is_chat(self) -> bool:
        """Whether the page is the chat's, answered by the script's `@pyweb.chat` function."""
        return self.script.chats and self.page is None

    def archive(self) -> bytes:
        """A zip of the script and the included files, which the browser unpacks as the script's folder."""
        members = {name: path.read_bytes() for name, path in self.included.items()}
        return zip_of(members | {self.script.name: self.script.source})


def read_application(
    script_path: Path,
    page_path: Path | None,
    includes: Sequence[Path],
    wanted: Sequence[str | Path],
    progress: Progress = no_progress,
) -> Application:
    script = Script(script_path)
    found = find_files(includes)
    included = _relative_to(script_path.parent, found)
    if not included.get(script.name, script_path).samefile(script_path):
        raise BadArgument(f"--include {included[script.name]} has the script's own name; rename one of them")
    packages = find_packages([*wanted, *script.dependencies], progress)
    own_modules = {name.split("/")[0].removesuffix(".py") for name in included}
    script.check_imports(own_modules.union(*(package.modules for package in packages)))
    if page_path is None:
        if script.chats and script.exposes:
            _log.warning("%s gets the chat page, which does not show its @pyweb.expose functions.", script.name)
        return Application(script, included, packages, None, {})

    page = OwnPage(read_text(page_path))
    if "<" not in page.html:
        raise BadArgument(f"--page {page_path} has no HTML in it; name the page, or leave it out for a form")
    for_page = _relative_to(page_path.parent, found)
    _warn_of_missing(page, page_path.name, for_page)
    if "index.html" in for_page and for_page["index.html"].samefile(page_path):
        del for_page["index.html"]  # The site has it already.
    return Application(script, included, packages, page, for_page)


def _warn_of_missing(page: OwnPage, name: str, included: Mapping[str, Path]) -> None:
    for reference in page.references:
        path = posixpath.normpath(unquote(reference.partition("#")[0].partition("?")[0]))
        if reference.lower().startswith(("http:", "https:", "//")):
            _log.warning("%s loads %s, which `serve` forbids; add a copy with --include.", name, reference)
        elif reference.startswith("/"):
            _log.warning("%s loads %s, which fails under a sub-path; drop the first slash.", name, reference)
        elif not (reference.startswith("data:") or path in included or path in ("pyweb.js", "icon.svg")):
            _log.warning("%s loads %s, which is not on the site; add it with --include.", name, reference)


def _warn_of_skip(path: Path, reason: str) -> None:
    _log.warning("Leaving out %s: %s.", path, reason)


def find_files(includes: Sequence[Path], on_skip: _OnSkip = _warn_of_skip) -> dict[Path, list[Path]]:
    """The files that each `--include` publishes: none that is hidden, or is a link out of its folder."""
    found: dict[Path, list[Path]] = {}
    count = size = 0
    for include in dict.fromkeys(includes):
        found[include] = _files_in(include, MAX_FILES - count + 1, on_skip)
        count += len(found[include])
        size += sum(path.stat().st_size for path in found[include])
        if count > MAX_FILES or size > MAX_BYTES:
            limit = f"{MAX_FILES:,} files" if count > MAX_FILES else f"{MAX_BYTES >> 30} GiB"
            raise BadArgument(
                f"--include {include} brings the included files to over {limit}; "
                "include only what the script and the page read, and ship models with --model"
            )
    return found


def _files_in(include: Path, most: int, on_skip: _OnSkip) -> list[Path]:
    if not (include.is_dir() or include.is_file()):
        raise BadArgument(f"--include {include} is no folder or file; name one that exists")
    if include.is_file():
        return [include]
    found = list(itertools.islice(_walk(include, (include.resolve(),), on_skip), most))
    if not found:
        raise BadArgument(f"--include {include} has no files to publish; put some in it, or leave it out")
    return found


def _relative_to(home: Path, found: Mapping[Path, Sequence[Path]]) -> dict[str, Path]:
    """The included files by their paths relative to `home`. An include from outside `home` is placed directly in it."""
    files: dict[str, Path] = {}
    for include, paths in found.items():
        for path in paths:
            name = (_place(include, home) / path.relative_to(include)).as_posix()
            _check_usable(name, path)
            if not files.setdefault(name, path).samefile(path):
                raise BadArgument(f"{files[name]} and {path} would both be {name} on the site; rename one of them")
    return files


def _place(include: Path, home: Path) -> Path:
    # Links stay unresolved, since the script knows a linked folder by the link's name.
    named, home = Path(os.path.normpath(include.absolute())), Path(os.path.normpath(home.absolute()))
    return named.relative_to(home) if named.is_relative_to(home) else Path(named.name)


def _walk(folder: Path, above: tuple[Path, ...], on_skip: _OnSkip) -> Iterator[Path]:
    """Yields the files to publish. `above` is the resolved path of each folder from the include down to this one."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise BadArgument(f"cannot read {folder} ({error.strerror}); move it out of --include") from error
    for path in entries:
        real = Path(os.path.realpath(path))
        if path.name == "__pycache__":
            continue
        if reason := _reason_to_skip(path, real, above):
            on_skip(path, reason)
        elif path.is_dir():
            yield from _walk(path, (*above, real), on_skip)
        else:
            yield path


def _reason_to_skip(path: Path, real: Path, above: tuple[Path, ...]) -> str | None:
    if path.name.startswith("."):
        return "it is hidden"
    if not real.is_relative_to(above[0]):
        return "it is a link out of the folder"
    if any(part.startswith(".") for part in real.relative_to(above[0]).parts):
        return "it is a link to something hidden"
    if real in above:
        return "it is a link to a folder that holds it"
    if not (os.path.isdir(path) or os.path.isfile(path)):  # noqa: PTH112, PTH113 (these never raise)
        return "it is not a plain file"
    if os.path.exists(path / RECORD):  # noqa: PTH110
        return "it is an exported site"
    if os.path.exists(path / "pyvenv.cfg"):  # noqa: PTH110
        return "it is a virtual environment"
    return None


def _check_usable(name: str, path: Path) -> None:
    if not name.isprintable():
        raise BadArgument(f"the name of {str(path)!r} cannot be part of an address; rename the file")
    if not os.access(path, os.R_OK):
        raise BadArgument(f"cannot read {path}; allow that, or move it out of --include")
