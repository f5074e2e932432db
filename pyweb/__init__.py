"""Language models on WebGPU, natively and in a browser tab. The names here and in `pyweb.sync` are the public API."""

from pyweb import early_interrupt  # noqa: F401
from pyweb.errors import BadArgument, ContextOverflow, DeviceError, Error, InvalidReply, LoadError, Unsupported
from pyweb.loader import load, shared
from pyweb.model import Model
from pyweb.page.api import File, Markdown, chat, expose, progress, storage
from pyweb.results import Event, Info, Reply, Segment, TokenLogprob, ToolCall, Transcript, Usage
from pyweb.stream import Stream
from pyweb.version import __version__

__all__ = [
    "BadArgument",
    "ContextOverflow",
    "DeviceError",
    "Error",
    "Event",
    "File",
    "Info",
    "InvalidReply",
    "LoadError",
    "Markdown",
    "Model",
    "Reply",
    "Segment",
    "Stream",
    "TokenLogprob",
    "ToolCall",
    "Transcript",
    "Unsupported",
    "Usage",
    "__version__",
    "chat",
    "expose",
    "load",
    "progress",
    "shared",
    "storage",
]
