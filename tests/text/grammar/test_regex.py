"""Regular expressions against Python's `re`, their limits, and the formats that are made of them."""

import ipaddress
import itertools
import json
import random
import re
import uuid
from datetime import timedelta
from email.headerregistry import Address

import pytest
from pydantic import TypeAdapter

from pyweb.errors import BadArgument, Unsupported
from pyweb.text.grammar import automata, json_value
from pyweb.text.grammar.automata import Pattern, automaton
from pyweb.text.grammar.derivatives import accepts, derivative
from pyweb.text.grammar.patterns import matching
from pyweb.text.grammar.rules import NOTHING
from tests.text.grammar.support import check_mask, walk
from tests.text.properties import EFFORT
from tools.benchmarks.real_schemas import random_text

ATOMS = [
    *[
        "a",
        "b",
        "1",
        "-",
        '"',
        "é",
        "🌍",
        "]",
        "{",
        "a{",
        ".",
        r"\.",
        r"\\",
        r"\n",
        r"\x61",
        r"\u00e9",
        "^",
        "$",
        r"\A",
        r"\Z",
    ],
    *[
        r"\d",
        r"\D",
        r"\w",
        r"\W",
        r"\s",
        r"\S",
        "[ab]",
        "[^a]",
        "[a-é]",
        "[-a]",
        "[a-]",
        r"[^\d\s]",
        r"[\s\S]",
        r"[\]1]",
    ],
]
QUANTIFIERS = ["*", "+", "?", "*?", "+?", "{2}", "{0,2}", "{1,3}?", "{2,}", "{0}"]
AGREED = 'ab1- "\\🌍'  # characters that ECMAScript and Python read alike
DISPUTED = "é٣\n\r\x1c\ufeff"


def expression(rng, depth=3):
    match rng.randrange(7) if depth else 0:
        case 0:
            return rng.choice(ATOMS)
        case 1 | 2 | 3:
            return "".join(expression(rng, depth - 1) for _ in range(rng.randint(0, 3)))
        case 4:
            return f"{expression(rng, depth - 1)}|{expression(rng, depth - 1)}"
        case 5:
            return f"{rng.choice(['(', '(?:', '(?=', '(?!'])}{expression(rng, depth - 1)})"
    return rng.choice([f"({expression(rng, depth - 1)})", "a", ".", r"\w"]) + rng.choice(QUANTIFIERS)


def test_a_random_expression_matches_what_python_matches():
    rng, matched = random.Random(0), 0
    short = ["".join(each) for length in range(3) for each in itertools.product(AGREED, repeat=length)]
    for _ in range(200 * EFFORT):
        source, whole = expression(rng), rng.random() < 0.5
        judge = re.compile(source).fullmatch if whole else re.compile(source).search
        wanted, avoided = (automaton(frozenset({Pattern(source, each, whole)})) for each in (True, False))
        for text in [*short, *("".join(rng.choices("aab1" + AGREED, k=rng.randint(3, 6))) for _ in range(30))]:
            matched += (expected := bool(judge(text)))
            assert (wanted.matches(text), avoided.matches(text)) == (expected, not expected), (source, whole, text)
        for text in ("".join(rng.choices("a1" + DISPUTED, k=rng.randint(1, 3))) for _ in range(30)):
            assert not (avoided if judge(text) else wanted).matches(text), (source, whole, text)
    assert matched > 2000


def test_random_syntax_is_read_as_python_reads_it_or_is_an_error():
    rng, read = random.Random(0), 0
    for _ in range(1500 * EFFORT):
        source = "".join(rng.choices("ab1,-^$.|()[]{}*+?\\:=!", k=rng.randint(1, 6)))
        try:
            python = re.compile(source) if not re.search(r"\[\[|--|\|\|", source) else None  # It warns of these.
        except re.error:
            python = None
        try:
            ours = automaton(frozenset({Pattern(source)}))
        except BadArgument:
            assert python is None, source
        except Unsupported:
            continue
        else:
            for text in ("".join(rng.choices(source + "ab", k=rng.randint(0, 4))) for _ in range(20 * bool(python))):
                read += 1
                assert ours.matches(text) == bool(python.search(text)), (source, text)
    assert read > 5000


def test_masks_are_what_trying_each_token_gives_and_every_walk_matches():
    rng, ended = random.Random(1), 0
    for _ in range(25 * EFFORT):
        source, in_json = f"^(?:{expression(rng)})$", rng.random() < 0.5
        rule = matching(frozenset({Pattern(source)}), rng.choice([None, 3]), '"' * in_json, in_json)
        if rule is not NOTHING and (text := walk(rule, rng, most=8, check=check_mask)) is not None:
            assert re.search(source, json.loads(f'"{text}') if in_json else text), (source, text)
            ended += 1
    assert ended > 10


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (r"\p{Lu}\p{Ll}+", ["Émile", "Ωμ"], ["émile", "A1"]),
        (r"[\P{L}]", ["1", "🌍"], ["é", "好"]),
        (r"(?<year>\d{4})(?P<rest>x)", ["2024x"], ["202x"]),
        (r"[\w-.]+", ["a-b.c"], ["a,b"]),
        (r".\S\W", ["é好—"], ["\ra-", "\u2028a-", "a\ufeff-", "a\x1c-", "aaé"]),
        ("a.{1,2100}", ["a" + "é" * 2100], ["a", "a" + "é" * 2101]),
    ],
)
def test_what_python_lacks_or_reads_otherwise(source, good, bad):
    rule = matching(frozenset({Pattern(source, whole=True)}))
    assert [text for text in good + bad if accepts(rule, text)] == good


def test_only_valid_utf_8_matches():
    rule = matching(frozenset({Pattern(r"[\s\S]", whole=True)}))
    edges = [0x41, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0]
    for first, second, more in itertools.product(range(0x80, 0x100), edges, range(3)):
        text = bytes([first, second, *[0x80] * more])
        is_one_character = len(decoded := text.decode(errors="ignore")) == 1 and decoded.encode() == text
        assert derivative(rule, text).nullable == is_one_character, text


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("a" * 10_001, "10,000 characters"),
        ("(" * 33 + ")" * 33, "32 groups"),
        ("^(ab){1001}$", "2,000 states"),
        ("a[ab]{30}$", "too complex"),
        ("((a{999}){999}){999}b", "too complex"),
        ("(){999999999}", "too complex"),
        ("".join(f"(?=.*{letter})" for letter in "abcdefghijklmnopqrstuvwxyz"), "too complex"),
        ("|".join(map(chr, range(0x4E00, 0x6000))), "too complex"),
        *((each, "is not enforced") for each in [r"(a)\1", "(?<!a)", r"\b", "(?i)a", "a++", "a{,2}", "[[:digit:]]"]),
    ],
    ids=lambda value: value[:20],
)
def test_an_expression_past_a_limit_is_refused_after_little_work(source, cause, monkeypatch):
    monkeypatch.setattr(automata, "MAX_WORK", 20_000)
    with pytest.raises(Unsupported, match=cause):
        automaton(frozenset({Pattern(source)}))


def is_hostname(text):
    labels = text.encode("idna").split(b".")  # The codec checks the labels' lengths.
    assert len(text) <= 253 and all(each.replace(b"-", b"").isalnum() and each.strip(b"-") == each for each in labels)


def is_uri(text):
    assert re.fullmatch(r"(?i)[a-z][a-z\d+.-]*:([\w.~!$&'()*+,;=:@/?#-]|%[\da-f]{2})*", text) and text.count("#") < 2


@pytest.mark.parametrize(
    ("format", "judge", "good", "bad"),
    [
        ("email", lambda text: Address(addr_spec=text), ["a.b+c@mail.example.org"], ["a..b@example.org", "a@b", "a"]),
        ("uri", is_uri, ["https://u@example.org:8/a%20b?c=d#e", "urn:x:1"], ["/a", "http://a b", "a:%zz", "a://b:c"]),
        ("duration", TypeAdapter(timedelta).validate_python, ["P1Y2M3DT4H5M6S", "P2W"], ["P", "PT", "P1H", "P1W1D"]),
        ("hostname", is_hostname, ["a-1.example.org", "a" * 63], ["-a", "a..b", "a_b", "a" * 64, "a." * 127 + "a"]),
        ("ipv4", ipaddress.IPv4Address, ["0.10.199.255"], ["256.1.1.1", "01.1.1.1", "1.1.1"]),
        ("ipv6", ipaddress.IPv6Address, ["::", "fe80::1", "1:2:3:4:5:6:7:8", "::ffff:1.2.3.4"], ["1::2::3", ":1"]),
        ("uuid", uuid.UUID, [str(uuid.UUID(int=7**45))], ["0" * 32]),
    ],
)
def test_a_format_has_only_valid_texts_and_the_usual_ones(format, judge, good, bad):
    rule, rng = json_value({"format": format}), random.Random(0)
    assert [text for text in good + bad if accepts(rule, json.dumps(text))] == good
    for _ in range(40 * EFFORT):
        text = json.loads(random_text(rule, rng))
        if format != "duration" or not re.search(r"\d{6}", text):  # A timedelta has its limits.
            judge(text)
