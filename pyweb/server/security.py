"""Who may reach the server (host names and origins), and what its pages may run (the content security policy)."""

import base64
import codecs
import hashlib
import ipaddress
import re
from collections.abc import Collection
from html.parser import HTMLParser

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from pyweb.errors import BadArgument

_NAME = r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*"
_AUTHORITY = rf"(?P<host>{_NAME}\.?|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{{1,5}}))?"
_DEFAULT_PORTS = {"http": 80, "https": 443}


class HostCheck:
    """Refuses unknown Host headers, so that another site cannot read from this server by DNS rebinding.

    Any IP address is accepted, since a page can have that origin only if this server sent it.
    """

    def __init__(self, app: ASGIApp, names: Collection[str], refusal: ASGIApp) -> None:
        self._app, self._refusal = app, refusal
        self._names = {"localhost", *names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and not self._knows(Headers(scope=scope).get("Host", "")):
            app = self._refusal
        await app(scope, receive, send)

    def _knows(self, header: str) -> bool:
        match = re.fullmatch(_AUTHORITY, header.lower())
        host = match["host"].removesuffix(".") if match else ""
        return host in self._names or _is_address(host.strip("[]"))


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def parse_host_name(text: str) -> str:
    name = text.lower().removesuffix(".")
    if not (re.fullmatch(_NAME, name) or _is_address(name)):
        raise BadArgument(f"--allow-host is {text!r}; give a bare ASCII name, such as models.example.org")
    return name


def parse_origin(text: str) -> str:
    """Normalizes an origin to the form that a browser sends in its Origin header."""
    if text == "*":
        return text
    match = re.fullmatch(rf"(?P<scheme>https?)://{_AUTHORITY}/?", text.lower())
    if not match or int(match["port"] or 0) > 65535 or not (host := _normalized_host(match["host"])):
        raise BadArgument(
            f"--allow-origin is {text!r}; give a scheme and an ASCII host with no path, as in https://example.org"
        )
    default = _DEFAULT_PORTS[match["scheme"]]
    port = int(match["port"] or default)
    return f"{match['scheme']}://{host}" + ("" if port == default else f":{port}")


def _normalized_host(host: str) -> str | None:
    try:
        return f"[{ipaddress.IPv6Address(host[1:-1])}]" if host.startswith("[") else host
    except ValueError:
        return None


def content_security_policy(page: bytes = b"") -> str:
    """A policy that allows only the site's files, and the inline scripts, handlers and styles of `page`."""
    inline = _InlineElements()
    # The hashes must be of the text as a browser sees it: decoded by its byte-order mark, with plain line ends.
    encoding = "utf-16" if page.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    inline.feed(re.sub(r"\r\n?", "\n", page.decode(encoding, errors="replace")))
    directives = [
        ["default-src", "'self'"],
        ["script-src", "'self'", "'wasm-unsafe-eval'", *inline.hashes["script"]],
        ["style-src", "'self'", *inline.hashes["style"]],
        ["img-src", "'self'", "data:"],
        ["media-src", "'self'", "blob:"],  # A script may return a sound.
        ["connect-src", "'self'", "https:"],  # Python may load a pack from the Hub, or from any URL.
        ["object-src", "'none'"],
        ["base-uri", "'none'"],
        ["form-action", "'self'"],
        ["frame-ancestors", "'self'"],
    ]
    return "; ".join(" ".join(directive) for directive in directives)


class HtmlReader(HTMLParser):
    """An HTML parser that accepts any text, as a browser does."""

    def parse_html_declaration(self, i: int) -> int:
        # A browser reads `<![...>` as a comment, where older Pythons raise.
        return self.parse_bogus_comment(i) if self.rawdata.startswith("<![", i) else super().parse_html_declaration(i)


class _InlineElements(HtmlReader):
    def __init__(self) -> None:
        super().__init__()
        self.hashes: dict[str, list[str]] = {"script": [], "style": []}
        self._text = ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._text = ""
        for name, value in attrs:
            if value and (name == "style" or name.startswith("on")):
                self.hashes["style" if name == "style" else "script"] += ["'unsafe-hashes'", _hash_source(value)]

    def handle_data(self, data: str) -> None:
        self._text += data

    def handle_endtag(self, tag: str) -> None:
        if tag in self.hashes and self._text:
            self.hashes[tag].append(_hash_source(self._text))


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
