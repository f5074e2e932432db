"""The syntax of `load`'s arguments that name a model. A browser needs this too, so it touches no file."""

import re
from pathlib import Path
from typing import NamedTuple

from pyweb.errors import BadArgument

QUANTS = ("auto", "q4tp", "q8", "f16")


class Origin(NamedTuple):
    """What a pack is made from."""

    source: str | Path
    adapter: str | Path | None = None
    revision: str | None = None

    def __str__(self) -> str:
        """`source@revision+adapter`, by which the cache and a site find the pack."""
        revision = f"@{self.revision}" if self.revision else ""
        return f"{self.source}{revision}" + (f"+{self.adapter}" if self.adapter not in (None, self.source) else "")


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def is_hub_id(source: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII) is not None


def hub_gguf(source: str) -> tuple[str, str] | None:
    """Splits `owner/repo:file.gguf` into the repository and the file. Any other source gives None."""
    repository, _, file = source.partition(":")
    inside = file.isprintable() and not set(file) & set("\\:") and not set(file.split("/")) & {"", ".", ".."}
    return (repository, file) if is_hub_id(repository) and inside else None


def check_quant(asked: str, stored: str, source: str) -> None:
    if asked not in ("auto", stored):
        cause = f"{source} is a GGUF file or pack in {stored}, which cannot become {asked}"
        raise BadArgument(f"{cause}; leave quant out, or convert the original checkpoint")
