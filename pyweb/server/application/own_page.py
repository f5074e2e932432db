"""Reads the HTML given to `--page`: what is inline in it, and which files it asks for."""

import base64
import hashlib
from html.parser import HTMLParser

_LOADED = {"script": "src", "link": "href", "img": "src", "source": "src", "video": "src", "audio": "src"}
_LOADED_LINKS = {"stylesheet", "icon", "preload", "modulepreload", "manifest"}


class OwnPage(HTMLParser):
    def __init__(self, html: str) -> None:
        super().__init__()
        self.html = html
        self.references: list[str] = []
        self._inline: dict[str, list[str]] = {"script-src": [], "style-src": []}
        self._text: list[str] = []
        self.feed(html)
        self.close()

    def encode(self) -> bytes:
        # A static host may name no character set, or a wrong one. A byte-order mark overrules both.
        return self.html.encode("utf-8" if self.html.isascii() else "utf-8-sig")

    def widen(self, policy: str) -> str:
        """A content security policy that also allows this page's inline scripts and styles, and no others."""
        directives = {name: sources for name, *sources in (part.split() for part in policy.split(";") if part.strip())}
        for name, allowed in self._inline.items():
            if allowed:
                directives[name] = [*directives.get(name, directives["default-src"]), *dict.fromkeys(allowed)]
        directives["img-src"] = [*directives.get("img-src", directives["default-src"]), "data:", "blob:"]
        return "; ".join(" ".join([name, *sources]) for name, sources in directives.items())

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._text = []
        values = {name: value for name, value in attrs if value}
        for name, value in values.items():
            if name == "style" or name.startswith("on"):
                self._inline["style-src" if name == "style" else "script-src"] += ["'unsafe-hashes'", _hash(value)]
        is_loaded = tag != "link" or _LOADED_LINKS.intersection(values.get("rel", "").lower().split())
        if is_loaded and (reference := values.get(_LOADED.get(tag, ""))):
            self.references.append(reference.strip())

    def handle_data(self, data: str) -> None:
        self._text.append(data)

    def handle_endtag(self, tag: str) -> None:
        if tag in ("script", "style") and self._text:
            self._inline[f"{tag}-src"].append(_hash("".join(self._text)))


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
