"""Messages as clients send them, and as strict templates want them."""

import pytest

from pyweb.errors import BadArgument, Unsupported
from pyweb.text.chat import ChatTemplate
from pyweb.text.messages import as_messages

HELLO = [{"role": "user", "content": "Hello"}]


def test_openai_messages_take_the_form_that_templates_read():
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    assert as_messages("Hello") == as_messages([{"role": "user", "content": parts}]) == HELLO
    assert as_messages([{"role": "developer", "content": "a"}]) == [{"role": "system", "content": "a"}]
    reply = {"role": "assistant", "content": "", "name": "b"}
    assert as_messages([{**reply, "tool_calls": []}]) == [reply]


def calling(arguments, role="assistant"):
    return [{"role": role, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (None, "not NoneType"),
        (b"Hello", "not bytes"),
        (HELLO[0], "not dict"),
        ([], "empty"),
        ([*HELLO, "Hello"], r"messages\[1\] must be a dict"),
        ([{"content": "a"}], "role None"),
        ([{"role": "human", "content": "a"}], "'human'; use one of system"),
        ([{"role": "user"}], r"messages\[0\] has no content"),
        ([{"role": "user", "content": 1}], "not int"),
        ([{"role": "user", "content": [{"type": "text"}]}], r"content\[0\] must look like"),
        ([{"role": "assistant", "tool_calls": "f()"}], "tool_calls must be a list"),
        ([{"role": "assistant", "tool_calls": [{"name": "f"}]}], r"tool_calls\[0\] must look like"),
        (calling("{"), "JSON object"),
        (calling("[1]"), "not list"),
        (calling({}, role="user"), "must be assistant"),
    ],
)
def test_bad_messages_are_named(prompt, cause):
    with pytest.raises(BadArgument, match=cause):
        as_messages(prompt)


def test_an_image_is_refused_rather_than_dropped():
    with pytest.raises(Unsupported, match="image_url"):
        as_messages([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}])


@pytest.mark.parametrize(
    ("sent", "content"),
    [
        ({"role": "assistant"}, ""),
        ({"role": "assistant", "content": None, "tool_calls": None, "refusal": None}, ""),
        ({"role": "assistant", "content": None, "refusal": "No."}, "No."),
        ({"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}, "No."),
        ({"role": "assistant", "content": [{"type": "output_text", "text": "So.", "annotations": []}]}, "So."),
        ({"role": "assistant", "content": [{"type": "text", "text": None}]}, ""),
        ({"role": "user", "content": ["Hel", {"type": "input_text", "text": "lo"}]}, "Hello"),
        ({"role": "system", "content": None}, ""),
        ({"role": "tool", "content": []}, ""),
        ({"role": "tool"}, ""),
    ],
)
def test_content_that_is_empty_missing_or_in_another_form(sent, content):
    assert as_messages([sent])[0]["content"] == content


@pytest.mark.parametrize("given", [{}, *({"arguments": nothing} for nothing in (None, "", " ", "null", "{}"))])
def test_a_call_with_no_arguments_and_no_type(given):
    (message,) = as_messages([{"role": "assistant", "tool_calls": [{"function": {"name": "f", **given}}]}])
    assert message["tool_calls"] == [{"type": "function", "function": {"name": "f", "arguments": {}}}]


@pytest.mark.parametrize(
    "sent",
    [
        {"content": "So.", "reasoning_content": "", "reasoning": "Hm."},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}]},
    ],
)
def test_reasoning_reaches_the_template_wherever_it_was_sent(sent):
    template = ChatTemplate("{{ messages[0].reasoning_content }} {{ messages[0].content }}", {})
    assert template.render(as_messages([{"role": "assistant", **sent}])) == "Hm. So."


def chat(written):
    """`s1 u2` is a system message that says s1, and a user's that says u2. A bare letter says nothing."""
    roles = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
    return as_messages([{"role": roles[word[0]], "content": word if word[1:] else ""} for word in written.split()])


REPEATS = "{{ raise_exception('no') if not loop.first and m.role == loop.previtem.role != 'tool' }}"
WRITE = "{{ m.role[0] }}({{ m.content.replace('\n\n', '+') }})"


@pytest.mark.parametrize(
    ("body", "written", "expected"),
    [
        (WRITE, "s1 d2 u3 u4 a s5", "s(s1)s(d2)u(u3)u(u4)a()s(s5)"),
        (REPEATS + WRITE, "s1 d2 u3 u4 a5 t6 t s7", "s(s1+d2)u(u3+u4)a(a5)t(t6)t()s(s7)"),
        ("{{ raise_exception('no') if not m.content }}" + WRITE, "u1 a u2", "u(u1+u2)"),
        ("{{ raise_exception('no') if m.role == 'system' and not loop.first }}" + WRITE, "u1 s2 u3", "s(s2)u(u1+u3)"),
        ("{% if m.role != 'system' or loop.first %}" + WRITE + "{% endif %}", "s1 d2 u3", "s(s1+d2)u(u3)"),
        ("{{ raise_exception('no') if m.role == 'system' }}" + WRITE, "s1 u2 a3 u4", "u(s1+u2)a(a3)u(u4)"),
    ],
)
def test_messages_are_joined_only_as_far_as_the_template_needs(body, written, expected):
    template = ChatTemplate("{% for m in messages %}" + body + "{% endfor %}", {})
    assert template.render_fitted(chat(written)) == expected


def test_joining_keeps_every_call_and_thought():
    source = "{% for m in messages %}" + REPEATS + "{{ m.reasoning_content }} {{ m.tool_calls | length }}{% endfor %}"
    messages = [calling({})[0] | {"reasoning_content": thought} for thought in "ab"]
    assert ChatTemplate(source, {}).render_fitted(as_messages(messages)) == "a\n\nb 2"


def test_what_no_joining_mends_is_still_refused():
    with pytest.raises(BadArgument, match="never"):
        ChatTemplate("{{ raise_exception('never') }}", {}).render_fitted(chat("s1 u2 u3"))
