"""The errors that pyweb raises on purpose. A message is one line: `cause; way out`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any


class Error(Exception):
    """The base class of pyweb's errors. The message is one line that gives the cause, then the way out."""

    replies: Mapping[int, Any] = MappingProxyType({})
    """If this error ended `generate_many`, each `Reply` that was finished by then, by its prompt's index."""

    # Set by `about`: the argument that is wrong, such as "top_p", or else the part of the model that
    # cannot serve the request ("context" or "chat_template").
    _subject: str | None = None


class BadArgument(Error, ValueError):
    """An argument has the wrong type, or a value that makes no sense. This is also a `ValueError`."""


class ContextOverflow(Error):
    """A prompt leaves no room for an answer, or a text is too long to embed or tokenize. The model stays usable."""


class DeviceError(Error):
    """There is no GPU adapter, the device is lost or out of memory, or the logits are not finite."""


class InvalidReply(Error):
    """A finished reply fails a check that could not be enforced while it was written. `reply` holds that `Reply`."""

    def __init__(self, message: str, reply: Any = None) -> None:
        super().__init__(message)
        self.reply = reply


class LoadError(Error):
    """A model or runtime file cannot be found, fetched, read or written, or is damaged."""


class Unsupported(Error):
    """The input is well formed, but asks for a model family, an option or a format that pyweb does not run."""


class TextFault(Exception):
    """The `__cause__` of an error about one text of a batch, so that a command can name its line in a file instead."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index, self.problem = index, problem


@contextmanager
def about(subject: str, kind: type[Error] = Error) -> Iterator[None]:
    """Sets the subject of an error of this `kind` that leaves the block, unless an inner block has set it."""
    try:
        yield
    except kind as error:
        error._subject = error._subject or subject
        raise
