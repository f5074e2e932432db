"""The headers, origins and host names that the server accepts, against what RFC 9110 and URLs allow."""

import asyncio
import gzip
import ipaddress
import re
from contextlib import suppress

from hypothesis import example, given
from hypothesis import strategies as st
from starlette.requests import Request
from starlette.responses import Response

from pyweb.errors import BadArgument
from pyweb.server.security import HostCheck, content_security_policy, parse_host_name, parse_origin
from pyweb.server.static_files import FileTable
from tests.text.properties import examples

BODY = bytes(range(40))
FILE = FileTable({"a.txt": BODY}, immutable=re.compile("none"))


def jumble(*pieces):
    return st.lists(st.sampled_from(pieces) | st.characters(codec="latin-1"), max_size=8).map("".join)


numbers = st.integers(0, 50) | st.integers(0, 10**18 - 1)
spaces = st.sampled_from(["", " ", "\t"])
names = st.lists(st.text("abXY09-_", min_size=1, max_size=4), max_size=3).map(lambda labels: ".".join([*labels, "Org"]))
addresses = st.ip_addresses().filter(lambda address: not getattr(address, "ipv4_mapped", None))
authorities = jumble("http://", "localhost", "127.0.0.1", "[", "]", "::1", ":", ".", "/", "@", "80", "099999")


def ask(make_app, **headers):
    encoded = [(name.lower().replace("_", "-").encode(), value.encode("latin-1")) for name, value in headers.items()]
    scope, sent = {"type": "http", "method": "GET", "headers": encoded, "asgi": {"spec_version": "2.4"}}, []

    scope["path_params"] = {"path": "a.txt"}

    async def send(message):
        sent.append(message)

    asyncio.run(make_app(Request(scope))(scope, None, send))
    start, *pieces = sent
    found = {name.decode(): value.decode() for name, value in start["headers"]}
    return start["status"], found, b"".join(piece["body"] for piece in pieces)


def is_let_in(host, allowed=()):
    return ask(lambda _: HostCheck(Response(), allowed, Response(status_code=400)), Host=host)[0] == 200


@examples(50)
@given(numbers, st.none() | numbers)
def test_a_range_is_its_slice_or_cannot_be_satisfied(first, last):
    status, _, body = ask(FILE.respond, Range=f"bytes={first}-{'' if last is None else last}", Accept_Encoding="gzip")
    if last is not None and last < first < len(BODY):  # RFC 9110 lets a server reject a range that runs backwards.
        assert status == 400
    else:
        expected = BODY[first : None if last is None else last + 1]
        assert (status, body) == (206 if expected else 416, expected)


@examples(80)
@given(
    st.dictionaries(
        st.sampled_from(["Range", "If_Range", "Accept_Encoding", "If_None_Match"]),
        jumble("bytes=", "bytes=3-", "-", "7", "9" * 5000, ",", "gzip", ";q=", "0.", '"', "*"),
    )
)
@example({"Range": "bytes=3-7,-7"})
@example({"Range": "bytes=7-3"})
def test_whatever_is_asked_the_headers_describe_the_body(headers):
    status, found, body = ask(FILE.respond, **headers)
    assert status == 304 or int(found["content-length"]) == len(body)
    if status == 206 and found["content-type"].startswith("multipart/byteranges"):
        parts = re.findall(rb"bytes (\d+)-(\d+)/40\r\n\r\n(.*?)\r\n--", body, re.DOTALL)
        assert len(parts) > 1 and all(part == BODY[int(first) : int(last) + 1] for first, last, part in parts)
    elif status == 206:
        first, last = map(int, found["content-range"].removeprefix("bytes ").removesuffix("/40").split("-"))
        assert body == BODY[first : last + 1] != b""
    elif status == 200:
        assert (gzip.decompress(body) if "content-encoding" in found else body) == BODY
    elif status == 400:
        assert "Range" in headers and b"range" in body.lower()
    else:
        assert (status, body) in ((304, b""), (416, b""))


@examples(60)
@given(
    st.dictionaries(
        st.sampled_from(["gzip", "br", "deflate", "identity", "not-gzip"]),
        st.sampled_from([None, "0", "0.", "0.0", "0.000", "0.001", "0.5", "1", "1.000"]),
    ),
    spaces,
    st.sampled_from([str.lower, str.upper]),
)
def test_gzip_is_sent_to_those_who_weigh_it_above_nought(weights, space, case):
    offers = [name + (f"{space};{space}q={weight}" if weight else "") for name, weight in weights.items()]
    _, found, _ = ask(FILE.respond, Accept_Encoding=case(f"{space},{space}".join(offers)))
    assert ("content-encoding" in found) == ("gzip" in weights and float(weights["gzip"] or 1) > 0)


@examples(50)
@given(st.sampled_from([("HTTP", 80), ("https", 443)]), names | addresses, st.integers(1, 65535), st.booleans())
@example(("https", 443), ipaddress.ip_address("::1"), 443, True)
def test_an_origin_is_spelled_as_a_browser_would(kind, host, port, padded):
    scheme, default = kind
    typed, spelled = (f"[{host.exploded}]", f"[{host}]") if getattr(host, "version", 4) == 6 else (host, host)
    expected = f"{scheme}://{spelled}".lower() + (f":{port}" if port != default else "")
    assert parse_origin(f"{scheme}://{typed}:{port:0{5 if padded else 1}}/") == expected


@examples(80)
@given(authorities)
def test_any_text_is_refused_or_gives_what_would_match(text):
    with suppress(BadArgument):
        origin = parse_origin(f"http://{text}")
        assert parse_origin(origin) == origin and origin.count("/") == 2 and "@" not in origin
    with suppress(BadArgument):
        name = parse_host_name(text)
        assert is_let_in(f"[{name}]" if ":" in name else f"{name.upper()}:8000", [name])


@examples(60)
@given(authorities, st.sampled_from(["", ".", ":80"]))
def test_no_foreign_name_gets_in_whatever_precedes_it(before, after):
    assert not is_let_in(f"{before}other.example{after}", ["example", "models.example"])


@examples(60)
@given(jumble("<script>", "</script>", "<style>", "<p onclick=", "<![", "<!--", "&#", ">", '"', "\r\n", ";"))
@example("<![ if old ]><script>1</script>")
def test_no_page_adds_a_directive_and_its_encoding_does_not_matter(page):
    policy = content_security_policy(page.encode())
    assert policy.isascii() and policy.isprintable() and policy.count(";") == content_security_policy().count(";")
    assert content_security_policy(page.encode("utf-16")) == policy
