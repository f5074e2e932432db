"""The strings that a schema allows, and the values of `format` as regular expressions."""

from typing import NamedTuple

from pyweb.text.grammar.automata import Pattern
from pyweb.text.grammar.patterns import matching
from pyweb.text.grammar.rules import Lazy, Rule, free_text, literal, sequence, text_until
from pyweb.text.grammar.scanners import json_string


class String(NamedTuple):
    """Strings of `least` to `most` characters. If there are `patterns`, they enforce `least`, and can be met."""

    least: int = 0
    most: int | None = None
    patterns: frozenset[Pattern] = frozenset()

    def as_json(self) -> Rule:
        if self.patterns:
            return sequence(literal('"'), Lazy(matching, (self.patterns, self.most, '"', True)))
        return sequence(literal('"'), free_text(json_string(), self.least, self.most))

    def until(self, terminator: str) -> Rule:
        """The string with no quotes or escapes, and then `terminator`. Under a pattern, it lacks `terminator[0]`."""
        if self.patterns:
            return sequence(matching(self.patterns, self.most, terminator[0]), literal(terminator[1:]))
        return text_until(terminator, self.least, self.most)


_MONTH_AND_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"((?!0000)\d{{4}}-({_MONTH_AND_DAY})|(\d\d{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
LOCAL_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,6}})?"
LOCAL_DATE_TIME = f"{_DATE}T{LOCAL_TIME}"
_OFFSET = f"(Z|[+-]{_CLOCK})"
_PERIOD = "T(nH(nM(nS)?)?|nM(nS)?|nS)"
_DURATION = f"P((nY(nM(nD)?)?|nM(nD)?|nD)({_PERIOD})?|{_PERIOD}|nW)".replace("n", r"\d{1,6}")

_HEX = "[0-9a-fA-F]"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
# Eight groups, or at most seven around a double colon.
_IPV6 = "|".join(
    [
        f"{_GROUP}(:{_GROUP}){{7}}|::(ffff:)?{_IPV4}|({_GROUP}:){{7}}:|::({_GROUP}(:{_GROUP}){{0,6}})?",
        *(f"({_GROUP}:){{{before}}}:({_GROUP}(:{_GROUP}){{0,{6 - before}}})?" for before in range(1, 7)),
    ]
)
_LABEL = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"
DOMAIN = rf"({_LABEL}\.)+[a-zA-Z]{{2,}}"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"


def _uri_character(more: str) -> str:
    return f"([a-zA-Z0-9._~!$&'()*+,;={more}-]|%{_HEX}{_HEX})"


_PATH = f"(/{_uri_character(':@/')}*)?"
_AUTHORITY = rf"//({_uri_character(':')}*@)?{_uri_character('')}*(:\d*)?{_PATH}"
_QUERY = rf"(\?{_uri_character(':@/?')}*)?(#{_uri_character(':@/?')}*)?"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:({_AUTHORITY}|(?!//){_uri_character(':@/')}*){_QUERY}"
_RELATIVE_URI = f"({_AUTHORITY}|(?!//){_uri_character('@')}*{_PATH}){_QUERY}"
_POINTER = "(/([^~]|~[01])*)?"


def _whole(*sources: str) -> frozenset[Pattern]:
    return frozenset(Pattern(source, whole=True) for source in sources)


def _uuid(version: str, variant: str) -> frozenset[Pattern]:
    return _whole(f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}")


FORMATS = {
    "date": _whole(_DATE),
    "time": _whole(LOCAL_TIME + _OFFSET),
    "date-time": _whole(LOCAL_DATE_TIME + _OFFSET),
    "duration": _whole(_DURATION),
    # 64 characters in all keep each part of an address within its own limit.
    **dict.fromkeys(["email", "idn-email"], _whole(rf"{_ATOM}(\.{_ATOM})*@{DOMAIN}", ".{0,64}")),
    **dict.fromkeys(
        ["hostname", "idn-hostname"], _whole(rf"{_LABEL}(\.{_LABEL})*", r"[^.]{1,63}(\.[^.]{1,63})*", ".{0,253}")
    ),
    "ipv4": _whole(_IPV4),
    "ipv6": _whole(_IPV6),
    **dict.fromkeys(["uri", "iri"], _whole(_URI)),
    **dict.fromkeys(["uri-reference", "iri-reference"], _whole(f"{_URI}|{_RELATIVE_URI}")),
    "uri-template": _whole(rf"([a-zA-Z0-9._~!#$&()*+,;=:@/?-]|%{_HEX}{_HEX}|\{{[+#./;?&]?\w+\*?(,\w+\*?)*\}})*"),
    "json-pointer": _whole(_POINTER),
    "relative-json-pointer": _whole(f"(0|[1-9]{{1,2}})(#|{_POINTER})"),
    "uuid": _uuid(_HEX, _HEX),
    # The rest are Pydantic's.
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "ipvanyaddress": _whole(f"{_IPV4}|{_IPV6}"),
}
"""Each matches only valid texts, and the usual ones. Of JSON Schema's formats, only `regex` is missing."""
