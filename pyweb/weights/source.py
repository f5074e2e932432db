"""The syntax of `load`'s `source` and `quant` arguments. A browser needs this too, so it touches no file."""

import re

from pyweb.errors import BadArgument

QUANTS = ("auto", "q4tp", "q8", "f16")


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
