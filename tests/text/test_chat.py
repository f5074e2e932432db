import copy
import json

import jinja2
import pytest

from pyweb.errors import BadArgument, Unsupported
from pyweb.text import chat
from pyweb.text.chat import ChatTemplate
from pyweb.text.messages import as_messages
from tests.support import DATA

EXPECTED = json.loads((DATA / "chats.json").read_bytes())
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def template():
    return ChatTemplate(EXPECTED["template"], EXPECTED["tokenizer_config"])


@pytest.mark.parametrize("name", EXPECTED["chats"])
def test_the_prompt_equals_transformers(template, name):
    expected = EXPECTED["chats"][name]
    assert template.render(expected["messages"], **expected["variables"]) == expected["prompt"]
    assert template.render(as_messages(expected["messages"]), **expected["variables"]) == expected["prompt"]


def test_tool_arguments_may_be_json_text(template):
    expected = copy.deepcopy(EXPECTED["chats"]["tools"])
    function = expected["messages"][1]["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(function["arguments"])
    assert template.render(as_messages(expected["messages"]), **expected["variables"]) == expected["prompt"]
    assert isinstance(function["arguments"], str), "the caller's messages were changed"


def test_the_template_file_wins_over_the_config():
    assert ChatTemplate("file", {"chat_template": "config"}).render(HELLO) == "file"
    assert ChatTemplate(None, {"chat_template": "config"}).render(HELLO) == "config"


def test_a_named_template_is_chosen_by_the_presence_of_tools():
    named = [{"name": "tool_use", "template": "with"}, {"name": "default", "template": "without"}]
    template = ChatTemplate(None, {"chat_template": named})
    assert (template.render(HELLO), template.render(HELLO, tools=[{}])) == ("without", "with")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "no chat template"),
        ("", "no chat template"),
        ("{% for %}", "TemplateSyntaxError"),
        ("{{ nothing.at.all }}", "'nothing' is undefined"),
        ("{{ 1 + 'a' }}", "TypeError"),
        ("{% include 'other' %}", "no loader"),
        ("{{ ''.__class__ }}", "__class__"),
        ("{{ raise_exception['__globals__'] }}", "__globals__"),
        ("{{ messages | attr('__class__') }}", "__class__"),
        ("{{ '{0.__class__}'.format(messages) }}", "__class__"),
        ("{{ (messages | map('string')).gi_frame }}", "gi_frame"),
        ("{{ dict.mro() }}", "mro"),
        ("{{ namespace(__html__=1) }}", "__html__"),
        ("{% set n = namespace() %}{% set n.__html__ = 1 %}", "__html__"),
        ("{{ messages.append(1) }}", "append"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ range(10 ** 9) }}", "Range too big"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
        ("{{ 'a' * 10 ** 9 }}", "longer than"),
        ("{% for i in range(99) %}{{ 'a' * 10 ** 6 }}{% endfor %}", "longer than"),
        ("{{ messages | tojson(indent=10 ** 12) }}", "indents"),
    ],
)
def test_a_missing_broken_or_prying_template_is_an_error_that_names_raw(source, cause):
    template = ChatTemplate(source, {})  # does not raise, so that the model still loads
    with pytest.raises(Unsupported, match=rf"^.*{cause}.*raw=True.*\Z"):
        template.render(HELLO)


@pytest.mark.parametrize(
    "double",
    [
        "{% set n.text = n.text ~ n.text %}",
        "{% set n.text = n.text + n.text %}",
        "{% set n.text = [n.text, n.text] | join %}",
        "{% set n.text = n.text.join(['', '', '']) %}",
        "{% set n.text %}{{ n.text }}{{ n.text }}{% endset %}",
    ],
)
def test_text_cannot_grow_without_end(double, monkeypatch):
    monkeypatch.setattr(chat, "RENDER_SECONDS", 60)
    source = "{% set n = namespace(text='a') %}{% for i in range(26) %}" + double + "{% endfor %}"
    with pytest.raises(Unsupported, match="longer than"):
        ChatTemplate(source, {}).render(HELLO)


@pytest.mark.parametrize(
    "step",
    [
        *(f"'a'.{pad}(huge)" for pad in ("center", "ljust", "rjust", "zfill")),
        *["'a' | center(width=huge)", "['a'] | map('center', huge) | first", "(1).to_bytes(huge, 'big')"],
        *["'\\t'.expandtabs(huge)", "'a' | indent(huge)", "('\\n' * 10 ** 6) | indent(long)", "1 | round(-10 ** 9)"],
        *["'%1000000000000d' % 1", "'%*d' % (huge, 1)", "'%*d' | format(huge, 1)", "('%(a)s' * 10**5) % {'a': long}"],
        *["'{:1000000000000}'.format(1)", "'{:{}}'.format(1, huge)", "('{a}' * 10 ** 5).format_map({'a': long})"],
        *["long.replace('a', long)", "long | replace('', long)", "long.translate({97: long})"],
        *["long.join(long)", "long | join(long)", "([long] * 10 ** 5) | select | join"],
        "long | wordwrap(1, wrapstring=long)",
    ],
)
def test_a_step_that_would_exhaust_memory_is_never_taken(step, monkeypatch):
    monkeypatch.setattr(chat, "RENDER_SECONDS", 60)
    with pytest.raises(Unsupported, match="longer than"):
        ChatTemplate("{{ " + step + " }}", {}).render(HELLO, huge=10**12, long="a" * 10**6)


@pytest.mark.parametrize(
    "nest",
    [
        *["[n.x, n.x]", "(n.x, n.x)", "{1: n.x, 2: n.x}", "[n.x] * 2", "[n.x] + [n.x]", "dict(a=n.x, b=n.x)"],
        *["dict.fromkeys('ab', n.x).values()", "[n.x] | batch(2, n.x) | list"],
    ],
)
def test_a_small_list_cannot_stand_for_a_vast_one(nest):
    source = "{% set n = namespace(x='a') %}{% for i in range(26) %}{% set n.x = " + nest + " %}{% endfor %}"
    with pytest.raises(Unsupported, match="longer than"):
        ChatTemplate(source, {}).render(HELLO)


def test_a_macros_arguments_or_a_namespace_cannot_stand_for_a_vast_list():
    doubling = "{% macro f(n) %}{{ f(n - 1, varargs, varargs) if n }}{% endmacro %}{{ f(26) }}"
    with pytest.raises(Unsupported, match="longer than"):
        ChatTemplate(doubling, {}).render(HELLO)
    assert ChatTemplate("{{ namespace(x=messages) }}", {}).render(HELLO) == "<Namespace>"


def test_those_steps_work_as_in_plain_jinja_at_ordinary_sizes():
    source = """{% for m in messages %}{{ m.content.center(9) }}{{ '%5s|%*d' % (m.role, 3, 1) }}
        {{ '{:>{}}'.format(m.role, 7) ~ '{a:,}'.format(a=10 ** 12) }}
        {{ m.content | replace('l', 'LL') | indent(2, true) }}
        {{ '-'.join(messages | map(attribute='role')) }}{{ m | select | join(', ') }}{{ 2.55 | round(1) }}
        {{ m.content | batch(2, '.') | list }}{{ 7 % 4 }}{{ m.content | wordwrap(2) }}{% endfor %}"""
    assert ChatTemplate(source, {}).render(HELLO) == jinja2.Template(source).render(messages=HELLO)


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}" + "{% for a in r %}" * 3 + "{% endfor %}" * 3,
        "{% set r = range(99999) %}{% for a in r if -1.0 in r %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "{% for a in [1, 2] recursive %}{{ loop([1, 2]) if loop.depth < 60 }}{% endfor %}",
        "{{ [] | slice(1000000000000) | select | first }}",
    ],
)
def test_a_template_cannot_run_without_end(source, monkeypatch):
    monkeypatch.setattr(chat, "RENDER_SECONDS", 0.02)
    with pytest.raises(Unsupported, match="too long"):
        ChatTemplate(source, {}).render(HELLO)


def test_a_template_that_refuses_is_quoted_harmlessly_and_stays_usable():
    template = ChatTemplate("{{ raise_exception(refusal) if refusal else 'fine' }}", {})
    with pytest.raises(BadArgument, match="Roles must alternate") as error:
        template.render(HELLO, refusal="Roles must alternate\n\x1b[2J")
    assert str(error.value).isprintable()
    assert template.render(HELLO) == "fine"


def test_a_template_is_handed_no_object_with_methods(template):
    with pytest.raises(BadArgument, match="Path"):
        template.render([{**HELLO[0], "file": DATA}])
    endless = []
    endless.append(endless)
    with pytest.raises(BadArgument, match="contain themselves"):
        template.render(HELLO, tools=endless)
