"""`response_format` and tools."""

import json
import re
import threading
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from pyweb.text.grammar import schema as schemas
from pyweb.text.grammar.derivatives import accepts
from tests.server.openai.support import CHAT, PATIENCE, asking, call_to, events, refusal, scripted, strictly


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]
    hourly: bool


STRICT = openai.pydantic_function_tool(Weather, name="weather")
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": Weather.model_json_schema()}}]
ARGUMENTS = [{"city": "Oslo", "hourly": True}, {"city": "Zürich", "hourly": False}]
CALLS = "Let me see.\n" + "\n".join(call_to("weather", each) for each in ARGUMENTS)
# Reasoning is off, so the schema constrains the answer from its first token.
DIRECT = {"reasoning_effort": "none", "seed": 1, "max_tokens": 200}
MISNAMED_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"json_schema": {}}}}
UNIQUE = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
BACKTRACKING = {"properties": {"a": {"pattern": r"(a+)+\1b"}}}
BAD_TOOL = {"type": "function", "function": {"name": "a", "parameters": UNIQUE, "strict": True}}


def with_schema(schema, strict=True):
    described = {"name": "any", "schema": schema, "strict": strict}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": "[0-9]{3}-x"}, "[0-9]{3}-x"),
        ({"structured_outputs": {"regex": "[0-9]{3}"}}, "[0-9]{3}"),
        ({"structured_outputs": {"choice": ["a+b (é) #1-2&~", "c|d\n."]}}, r"a\+b \(é\) #1-2&~|c\|d\n\."),
        ({"structured_outputs": {"json": {"type": "boolean"}}}, r"\s*(true|false)"),
    ],
)
def test_random_weights_keep_to_a_regex_or_to_vllms_constraints(api, constraint, pattern):
    chat = api.chat(**DIRECT, **constraint).json()["choices"][0]["message"]["content"]
    body = {"model": CHAT, "prompt": "Once", "seed": 1, "max_tokens": 99, **constraint}
    completion = api.http.post("completions", json=body).json()["choices"][0]["text"]
    assert re.fullmatch(pattern, chat) and re.fullmatch(pattern, completion)


@pytest.mark.parametrize(
    "loose",
    [
        with_schema(UNIQUE, strict=False),
        with_schema(UNIQUE) | {"enforce": "supported"},
        {"tools": [BAD_TOOL, *TOOLS]},
        {"tools": [BAD_TOOL, *TOOLS], "parallel_tool_calls": False},
    ],
)
def test_without_strict_what_cannot_be_enforced_is_validated(api, loose):
    def answer(items):
        written = call_to("a", {"a": items}) if "tools" in loose else json.dumps({"a": items})
        # With one call allowed, the server must end the reply itself, so the model never does.
        with scripted(api, written, *[threading.Event()] * ("parallel_tool_calls" in loose)):
            return api.chat(**loose)

    assert answer([1, 2]).status_code == 200
    error = (response := answer([1, 1])).json()["error"]
    assert (response.status_code, error["code"]) == (422, "invalid_reply") and "[1, 1]" in json.dumps(error["reply"])
    assert "uniqueItems" in refusal(api.chat(**loose | {"enforce": "all"})).message


def test_other_requests_are_answered_while_a_schema_is_compiled(api, monkeypatch):
    entered, released, read_schema, reads = threading.Event(), threading.Event(), schemas.read_schema, []

    def slowly(*arguments):
        entered.set()
        reads.append(released.wait(PATIENCE))
        return read_schema(*arguments)

    monkeypatch.setattr(schemas, "read_schema", slowly)
    slow = api.send(asking(**with_schema({"const": "slow"}), max_tokens=1, n=2))
    try:
        assert entered.wait(PATIENCE) and api.chat(max_tokens=1).status_code == 200
    finally:
        released.set()
    assert slow.getresponse().status == 200 and reads == [True]


def allowing(mode, name):
    named = {"type": "function", "function": {"name": name}}
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named]}}


def test_only_allowed_tools_are_shown_and_called(api):
    tools = [*TOOLS, {"type": "function", "function": {"name": "tide"}}]
    (choice,) = api.chat(**DIRECT, tools=tools, tool_choice=allowing("required", "tide")).json()["choices"]
    assert [call["function"]["name"] for call in choice["message"]["tool_calls"]] == ["tide"]
    with scripted(api, "No.") as script:
        assert api.chat(tools=tools, tool_choice=allowing("auto", "tide")).json()["choices"][0]["message"]["content"]
    assert "tide" in script.prompts[0] and "weather" not in script.prompts[0]
    matcher = script.sequences[0].matcher
    assert [accepts(matcher.state, call_to(name, {})) for name in ("tide", "weather")] == [True, False]


@pytest.mark.parametrize(("stop", "text", "ending"), [("Observation:", '{"a": 1}', "stop"), ("}", '{"a": 1', "length")])
def test_a_stop_string_beside_json_never_passes_off_a_part_as_the_whole(api, stop, text, ending):
    with scripted(api, '{"a": 1}'):
        (choice,) = api.chat(response_format={"type": "json_object"}, stop=stop).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (text, ending)


def test_random_weights_answer_in_a_schema_or_with_an_object(api):
    parsed = api.client.chat.completions.parse(**asking(**DIRECT), response_format=Weather).choices[0].message.parsed
    assert isinstance(parsed, Weather)
    for kind, is_object in ("json_object", True), ("text", False):
        answer = api.client.chat.completions.create(
            **asking(**DIRECT | {"max_tokens": 8}), response_format={"type": kind}
        )
        assert answer.choices[0].message.content.lstrip().startswith("{") == is_object


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_required_or_named_call_is_held_to_its_schema(api, tool_choice):
    (choice,) = api.client.chat.completions.parse(**asking(**DIRECT), tools=[STRICT], tool_choice=tool_choice).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert isinstance(call.function.parsed_arguments, Weather)


def test_a_strict_tool_may_be_left_to_the_model(api):
    free = api.client.chat.completions.parse(**asking(**DIRECT | {"max_tokens": 40}), tools=[STRICT], stop="e")
    assert free.choices[0].message.tool_calls is None and free.choices[0].finish_reason == "stop"


@pytest.mark.parametrize(("parallel", "expected"), [(True, ARGUMENTS), (False, ARGUMENTS[:1])])
def test_calls_come_whole_or_streamed_and_never_as_text(api, parallel, expected):
    request = {"tools": TOOLS, "parallel_tool_calls": parallel}
    with scripted(api, CALLS):
        whole = strictly(ChatCompletion, api.chat(**request).json())
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for event in events(api.chat(**request, stream=True)):
            state.handle_chunk(strictly(ChatCompletionChunk, event))
    for (choice,) in (whole.choices, state.get_final_completion().choices):
        calls = choice.message.tool_calls
        assert [json.loads(call.function.arguments) for call in calls] == expected
        assert len({call.id for call in calls}) == len(expected)
        assert (choice.finish_reason, choice.message.content.strip()) == ("tool_calls", "Let me see.")


def test_a_call_and_its_result_go_back_to_the_model(api):
    with scripted(api, CALLS) as script:
        request = asking(tools=TOOLS)
        message = api.client.chat.completions.create(**request).choices[0].message
        request["messages"] += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}]
        last = api.client.chat.completions.create(**request, tool_choice="none").choices[0]
    assert f'"arguments": {json.dumps(ARGUMENTS[0])}' in script.prompts[1] and "tool\nRain" in script.prompts[1]
    assert ["<tools>" in prompt for prompt in script.prompts] == [True, False]
    assert (last.finish_reason, last.message.tool_calls) == ("stop", None)


@pytest.mark.parametrize(
    ("wrong", "param", "named"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools", "custom"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "tide"}}}, "tool_choice", "tide"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice", "allowed_tools"),
        (with_schema({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
        (with_schema({"$ref": "#/nowhere"}), "response_format", "nowhere"),
        (with_schema("object"), "response_format.json_schema.schema", "an object"),
        (with_schema(BACKTRACKING, strict=False), "response_format", "/properties/a"),
        (
            {"tools": [BAD_TOOL, {"type": "function", "function": {"name": "b", "parameters": BACKTRACKING}}]},
            "tools",
            "/a",
        ),
        (MISNAMED_SCHEMA, "response_format.json_schema.json_schema", "no parameter"),
        ({"tools": [BAD_TOOL], **with_schema({"type": "object"})}, "tools", "uniqueItems"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format", "json_schema"),
        ({"tools": TOOLS, "tool_choice": allowing("auto", "tide")}, "tool_choice", "tide"),
    ],
)
def test_what_cannot_be_promised_is_refused(api, wrong, param, named):
    error = refusal(api.chat(**wrong, stream=True))
    assert error.param == param and named in error.message
