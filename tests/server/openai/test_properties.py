"""Bodies made at random: each is answered or refused, and none is taken for the server's own failure."""

import json

from hypothesis import given
from hypothesis import strategies as st

from pyweb.server.openai.errors import ApiError
from pyweb.server.openai.parameters import parse_body
from tests.server.openai.support import BODIES, CHATS, TABLES, events, refusal, typed_events
from tests.text.properties import examples

WORDS = st.sampled_from(
    [
        *["role", "content", "user", "assistant", "tool", "type", "text", "function", "name", "parameters", "strict"],
        *["arguments", "tool_calls", "json_schema", "schema", "object", "properties", "required", "$ref", "none"],
    ]
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    SCALARS | WORDS | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
RICH_CHAT = BODIES[CHATS] | {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Why?"}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "So."},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "strict": True, "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    "stream": True,
    "stream_options": {"include_usage": True},
}
RICH_RESPONSE = BODIES["responses"] | {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Why?"}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "So."},
    ],
    "tools": [{"type": "function", "name": "f", "strict": True, "parameters": SCHEMA}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
    "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
    "chat_template_kwargs": {"enable_thinking": False},
}
RICH = {CHATS: RICH_CHAT, "responses": RICH_RESPONSE}


@st.composite
def damaged(draw, value):
    """A copy of `value` with one part, at any depth, replaced by a random value."""
    if not isinstance(value, list | dict) or draw(st.integers(0, 4)) == 4:
        return draw(VALUES)
    copy = value.copy()
    place = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[place] = draw(damaged(value[place]))
    return copy


@st.composite
def requests(draw):
    path, body = draw(st.sampled_from([*RICH.items(), *BODIES.items()]))
    names = {*body, *(() if body is RICH.get(path) else (*TABLES[path].supported, *TABLES[path].refused))}
    name = draw(st.sampled_from(sorted(names - {"max_tokens", "max_output_tokens", "n"})))  # to keep answers short
    return path, body | {name: draw(damaged(body.get(name)))}


@examples(100)
@given(request=requests())
def test_any_value_anywhere_is_answered_or_refused(api, request):
    path, body = request
    response = api.http.post(path, json=body)
    if response.status_code != 200:
        assert refusal(response, 404 if response.status_code == 404 else 400).type == "invalid_request_error"
    elif body.get("stream"):
        assert (typed_events if path == "responses" else events)(response)
    else:
        assert response.json()["usage"]["total_tokens"] > 0


def test_the_requests_that_are_damaged_above_are_sound(api):
    assert api.http.post("responses", json=RICH_RESPONSE).status_code == 200
    assert events(api.http.post(CHATS, json=RICH_CHAT))


@examples(100)
@given(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), st.booleans(), st.integers(0), st.binary(max_size=2))
def test_a_body_parses_back_and_damage_to_it_is_a_400(body, escaped, place, damage):
    data = json.dumps(body, ensure_ascii=escaped).encode()
    assert parse_body(data) == body
    place %= len(data)
    try:
        json.dumps(parse_body(data[:place] + damage + data[place + 1 :]), ensure_ascii=False, allow_nan=False).encode()
    except ApiError as failure:
        assert failure.status == 400
