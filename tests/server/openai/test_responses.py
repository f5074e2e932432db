"""/v1/responses, against the types of OpenAI's client, and against what a chat gives."""

import itertools
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from pyweb.errors import DeviceError
from tests.server.openai.support import CHAT, refusal, scripted, strictly, typed_events

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "name": "weather", "parameters": PARAMETERS, "description": None}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TURN = f"<think>\nHm, so.\n</think>\n\nLet me see.\n{CALL}\n{CALL}"


def post(api, **parameters):
    return api.http.post("responses", json={"model": CHAT, "input": "Why?", **parameters})


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


def test_a_response_is_the_models_own_answer(api, alone):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    expected = alone.generate(messages, seed=3, max_tokens=9, logprobs=2)
    answer = strictly(Response, post(api, instructions="Be brief.", seed=3, max_output_tokens=9, top_logprobs=2).json())
    assert (answer.output_text, answer.usage.input_tokens) == (expected.text, expected.usage.prompt_tokens)
    assert (answer.status, answer.output[0].status) == ("incomplete", "incomplete")
    assert (answer.incomplete_details.reason, answer.usage.output_tokens) == ("max_output_tokens", 9)
    logprobs = answer.output[0].content[0].logprobs
    assert [each.logprob for each in logprobs] == pytest.approx([each.logprob for each in expected.logprobs], abs=1e-3)
    assert {len(each.top_logprobs) for each in logprobs} == {2}
    sent = typed_events(post(api, seed=3, max_output_tokens=3, include=["message.output_text.logprobs"], stream=True))
    assert [EVENT.validate_python(event).type for event in sent][-1] == "response.incomplete"
    assert sum(len(event["logprobs"]) for event in sent if "delta" in event) == 3


def test_reasoning_text_and_calls_are_items_whole_or_streamed(api, alone):
    with scripted(api, TURN):
        whole = strictly(Response, post(api, tools=TOOLS).json())
        sent = typed_events(post(api, tools=TOOLS, stream=True))
        with api.client.responses.stream(model=CHAT, input="Why?", tools=TOOLS) as stream:
            snapshots = [event.snapshot for event in stream if hasattr(event, "snapshot")]
        single = strictly(Response, post(api, tools=TOOLS, parallel_tool_calls=False).json())
    reasoning, _, first, second = whole.output
    assert (reasoning.content[0].text, whole.output_text, whole.status) == ("Hm, so.", "Let me see.", "completed")
    assert (first.name, json.loads(first.arguments)) == (
        "weather",
        {"city": "Oslo"},
    ) and first.call_id != second.call_id
    thought = alone.tokenizer.encode("<think>\nHm, so.", add_special_tokens=False)
    assert whole.usage.output_tokens_details.reasoning_tokens == len(thought)
    assert (without_ids(single), single.status) == (without_ids(whole)[:3], "completed")

    parsed = [EVENT.validate_python(event, strict=True) for event in sent]
    assert without_ids(parsed[-1].response) == without_ids(whole) and parsed[0].response.output == []
    assert [event.item for event in parsed if event.type == "response.output_item.done"] == parsed[-1].response.output
    assert snapshots[-3:] == ["Let me see.", first.arguments, second.arguments]

    def item(*names):
        return ["output_item.added", *names, "output_item.done"]

    def part(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    expected = ["created", "in_progress", *part("reasoning_text"), *part("output_text"), *call, *call, "completed"]
    assert [name for name, _ in itertools.groupby(event.type.removeprefix("response.") for event in parsed)] == expected


def test_items_go_back_as_the_same_prompt_that_a_chat_gives(api):
    question = {"role": "user", "content": "Why?"}
    function = {"name": "weather", "parameters": PARAMETERS}
    with scripted(api, TURN) as script:
        output = api.client.responses.create(model=CHAT, input=[question], tools=TOOLS).output
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain"} for call in output[2:]]
        api.client.responses.create(model=CHAT, input=[question, *output, *results], tools=TOOLS)
        tools = [{"type": "function", "function": function}]
        message = api.chat(tools=tools).json()["choices"][0]["message"]
        api.chat(messages=[question, message, *[{"role": "tool", "content": "Rain"}] * 2], tools=tools)
    assert script.prompts[1] == script.prompts[3] and "Hm, so.Let me see.<tool_call>" in script.prompts[1]


def test_random_weights_keep_to_a_format_and_to_a_choice_of_tool(api):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    direct = {"model": CHAT, "input": "Why?", "reasoning": {"effort": "none"}, "extra_body": {"seed": 1}}
    assert isinstance(api.client.responses.parse(**direct, text_format=Verdict).output_parsed, Verdict)
    tools, named = [{"type": "function", "name": "other"}, *TOOLS], {"type": "function", "name": "weather"}
    for choice in named, {"type": "allowed_tools", "mode": "required", "tools": [named]}:
        (call,) = api.client.responses.create(**direct, tools=tools, tool_choice=choice, max_output_tokens=99).output
        assert (call.name, json.loads(call.arguments)["city"]) == ("weather", "Oslo")


def test_a_model_that_says_nothing_gives_an_empty_message(api):
    with scripted(api):
        assert [item.content[0].text for item in strictly(Response, post(api).json()).output] == [""]


@pytest.mark.parametrize(
    ("wrong", "param", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stateless"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "stateless"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "stateless"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "web_search_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input", "input_file"),
        ({"input": [{"type": "reasoning", "summary": ["Hm."]}]}, "input[0]", "reasoning"),
        ({"input": ["Why?"]}, "input[0]", "unknown form"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        ({"text": {"format": {"type": "json_schema", "schema": {"$ref": "#/nowhere"}}}}, "text.format", "nowhere"),
    ],
)
def test_what_cannot_be_done_is_refused(api, wrong, param, named):
    error = refusal(post(api, **wrong, stream=True))
    assert error.param == param and named in error.message


def test_a_failure_has_a_status_before_the_first_token_and_an_event_after(api):
    with scripted(api, DeviceError("the GPU is lost")):
        assert refusal(post(api, stream=True), 500).code == "device_error"
    with scripted(api, "Blue.", KeyError("a bug")):
        assert EVENT.validate_python(typed_events(post(api, stream=True))[-1]).code == "internal_error"
        with pytest.raises(openai.APIError, match="KeyError"):
            list(api.client.responses.create(model=CHAT, input="Why?", stream=True))
