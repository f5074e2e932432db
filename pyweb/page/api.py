"""What a script uses to become an app. All of it also runs natively. Users' pickles of `File` name this module."""

import inspect
import mimetypes
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pyweb import host
from pyweb.errors import BadArgument
from pyweb.host.text_io import decode_text
from pyweb.results import Progress, no_progress

Function = TypeVar("Function", bound=Callable[..., object])
Decorator = Literal["expose", "chat"]

call_progress: ContextVar[Progress] = ContextVar("call_progress", default=no_progress)
"""Where `progress` reports to. Each call from a page sets its own."""


@dataclass(frozen=True, init=False, repr=False)
class File:
    """A file in memory. As the type of an exposed function's parameter it is an upload, and as a result a download.

    name: the file's name. An upload's comes from the visitor, so check it before you use it as a path.
    data: the contents, as bytes. A string is saved as UTF-8.
    type: the media type, such as "application/pdf". If it is not given, it follows from the name.
    """

    name: str
    data: bytes
    type: str

    def __init__(self, name: str, data: bytes | bytearray | memoryview | str, type: str = "") -> None:
        if not (isinstance(name, str) and isinstance(data, bytes | bytearray | memoryview | str)):
            raise BadArgument('a File takes a name, then bytes or text; write pyweb.File("notes.txt", data)')
        if not isinstance(type, str):
            raise BadArgument(f"a File's type is {type!r:.40}; give a media type such as 'text/csv', or leave it out")
        data = data.encode() if isinstance(data, str) else bytes(data)
        vars(self).update(name=name, data=data, type=type or _media_type(name))

    def text(self) -> str:
        """The contents as text with plain line ends. They must be UTF-8, or UTF-16 or -32 with a byte-order mark."""
        return decode_text(self.data, self.name)

    def __repr__(self) -> str:
        return f"<pyweb.File {self.name!r}, {self.type}, {len(self.data):,} bytes>"


def _media_type(name: str) -> str:
    # `guess_type` takes a URL, so it would misread a whole name such as "Sales: #1.png".
    media_type, compression = mimetypes.guess_type(f"file{Path(name).suffix}")
    return media_type if media_type and not compression else "application/octet-stream"


class Markdown(str):
    """A string that a page or a notebook renders as Markdown. Pieces that are yielded in a row form one text."""

    def _repr_markdown_(self) -> str:
        return str(self)


def expose(function: Function) -> Function:
    """A decorator that lets the page of `pyweb serve --script` or `pyweb export --script` call a top-level function.

    The default page shows a form made from the function's type hints and docstring. The function may be async, and
    may yield pieces to stream its result. It is returned unchanged, so Python calls it as before.
    """
    return _mark(function, "expose")


def chat(function: Function) -> Function:
    """A decorator that puts a top-level function behind the chat page. It is returned unchanged.

    The function takes the conversation, as messages for `Model.stream`, and returns or yields its answer as text.
    If it has a second parameter, visitors may attach files, and it gets those of the last message as a list.
    Each message has its own as the attribute `files`.
    """
    return _mark(function, "chat")


def progress(stage: str, done: float = 0, total: float = 0) -> None:
    """Shows on the page what the running function is doing, with a bar if there is a `total`. Natively it does nothing.

    It fits every `progress=` argument, as in `model.embed(texts, progress=pyweb.progress)`.
    """
    call_progress.get()(stage, done, total)  # type: ignore[arg-type]


def storage() -> Path:
    """A folder for files that should outlast the visit. Each site has its own, in the visitor's browser.

    Natively each script has its own in the user's data folder, unless `PYWEB_STORAGE` names another.
    """
    return host.storage_folder()


def marked_in(namespace: Mapping[str, Any], decorator: Decorator) -> dict[str, Callable[..., Any]]:
    return {name: value for name, value in namespace.items() if getattr(value, f"_pyweb_{decorator}", None) is True}


def _mark(function: Function, decorator: Decorator) -> Function:
    if not inspect.isfunction(inspect.unwrap(function)) or inspect.ismethod(function):
        raise BadArgument(f"{decorator} takes a function, not {function!r:.60}; write @pyweb.{decorator} above a def")
    # The mark is an attribute, so that it survives other decorators that use `functools.wraps`.
    setattr(function, f"_pyweb_{decorator}", True)
    return function
