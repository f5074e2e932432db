"""The request models cover every parameter of OpenAI's client, and each kind of wrong request is refused."""

import inspect
import json

import openai
import pytest

from pyweb.errors import DeviceError
from pyweb.server.openai import protocol
from pyweb.server.openai.responses_protocol import Reasoning
from pyweb.server.openai.routes import MAX_BYTES
from tests.server.openai.support import BODIES, CHAT, CHATS, EMBEDDER, TABLES, asking, refusal, scripted, table_of

OURS = {"top_k", "min_p", "repetition_penalty", "speculate", "thinking", "continue_final_message", "kind", "truncate"}
OURS |= {"regex", "enforce", "structured_outputs"}
OURS |= {"add_generation_prompt", "chat_template_kwargs", "keep_alive", "cache_prompt", "priority", "request_id"}
OBJECTS = {"structured_outputs", "stream_options", "chat_template_kwargs", "reasoning", "text"}
UNPARSABLE_CALL = {"function": {"name": "f", "arguments": "{"}}
# For each parameter that we do not support, a value that would change the result at OpenAI.
CHANGING = {
    "max_chunks_per_doc": 2,
    "max_tokens_per_doc": 9,
    "rank_fields": ["title"],
    "truncate_prompt_tokens": 9,
    "audio": {"voice": "alloy", "format": "wav"},
    "best_of": 2,
    "function_call": "auto",
    "functions": [{"name": "f"}],
    "modalities": ["text", "audio"],
    "moderation": {"model": "omni-moderation-latest"},
    "background": True,
    "context_management": [{"type": "compaction"}],
    "conversation": "conv_1",
    "previous_response_id": "resp_1",
    "prompt": {"id": "pmpt_1"},
    "truncation": "auto",
    "suffix": "end",
    "verbosity": "low",
    "web_search_options": {},
}


def parameters_of(method):
    return inspect.signature(method).parameters.keys() - {"extra_headers", "extra_query", "extra_body", "timeout"}


def classed(table):
    names = [*table.required, *table.supported, *table.harmless, *table.refused]
    assert len(names) == len(set(names))
    return set(names) - OURS


def test_each_parameter_of_the_client_is_classed_once(api):
    client, types = api.client, openai.types
    assert classed(TABLES[CHATS]) == parameters_of(client.chat.completions.create)
    assert classed(TABLES["completions"]) == parameters_of(client.completions.create)
    only_chats = {"frequency_penalty", "presence_penalty", "logit_bias", "seed", "stop"}
    assert classed(TABLES["responses"]) - only_chats == parameters_of(client.responses.create)
    assert classed(table_of(Reasoning)) == types.shared_params.Reasoning.__annotations__.keys()
    assert classed(TABLES["embeddings"]) == parameters_of(client.embeddings.create)
    options = types.chat.ChatCompletionStreamOptionsParam
    assert classed(table_of(protocol.StreamOptions)) == options.__annotations__.keys()
    described = types.shared_params.response_format_json_schema.JSONSchema
    assert classed(table_of(protocol.JsonSchema)) == described.__annotations__.keys()
    assert classed(table_of(protocol.ModelsQuery)) == parameters_of(client.models.list)
    assert parameters_of(client.models.retrieve) == {"model"}


@pytest.mark.parametrize("path", BODIES)
def test_a_parameter_is_refused_by_name_unless_it_asks_for_nothing(api, path):
    def post(more):
        return api.http.post(path, json=BODIES[path] | more)

    table = TABLES[path]
    for name in [*table.refused, "best_guess"]:
        error = refusal(post({name: CHANGING.get(name, 1)}))
        assert error.param == name and name in error.message
        assert error.code == ("unsupported_parameter" if name in CHANGING else "unknown_parameter")
    for name in table.required:
        assert refusal(post({name: None})).param == name
    for name in table.supported:
        assert refusal(post({name: 0.5 if name in OBJECTS else {"a": 1}})).param == name

    def result(more):
        if path == "responses":  # Its items have random ids.
            return [item["content"] for item in post(more).json()["output"]]
        return post(more).json()[{"embeddings": "data", "rerank": "results"}.get(path, "choices")]

    nulls = dict.fromkeys({*table.supported, *table.refused} - BODIES[path].keys())
    neutral = {"presence_penalty": 0, "frequency_penalty": 0, "logit_bias": {}, "top_logprobs": 0}
    neutral = {name: value for name, value in neutral.items() if name in table.supported}
    for nothing in (table.refused | neutral, dict.fromkeys(table.harmless, "any"), nulls):
        assert result(nothing) == result({})


@pytest.mark.parametrize(
    ("path", "wrong", "param"),
    [
        (CHATS, {"model": EMBEDDER}, "model"),
        (CHATS, {"model": [CHAT]}, "model"),
        (CHATS, {"messages": "Why?"}, "messages"),
        (CHATS, {"messages": []}, "messages"),
        (CHATS, {"messages": [{"role": "wizard", "content": "a"}]}, "messages"),
        (CHATS, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        (CHATS, {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages[0].function_call"),
        (CHATS, {"messages": [{"role": "assistant", "tool_calls": [UNPARSABLE_CALL]}]}, "messages"),
        (CHATS, {"max_completion_tokens": 4}, "max_tokens"),
        (CHATS, {"max_tokens": 0}, "max_tokens"),
        (CHATS, {"temperature": 10**400, "stream": True}, "temperature"),
        (CHATS, {"stop": ["a"] * 65}, "stop"),
        (CHATS, {"stop": ""}, "stop"),
        (CHATS, {"reasoning_effort": "hard"}, "reasoning_effort"),
        (
            CHATS,
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            "chat_template_kwargs",
        ),
        (CHATS, {"add_generation_prompt": True, "continue_final_message": True}, "add_generation_prompt"),
        (CHATS, {"n": 129}, "n"),
        (CHATS, {"n": 1.5}, "n"),
        (CHATS, {"regex": "("}, "regex"),
        (CHATS, {"regex": "a", "response_format": {"type": "json_object"}}, "regex"),
        (CHATS, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        (CHATS, {"reasoning_effort": "none", "thinking": True}, "thinking"),
        (CHATS, {"stream_options": {"usage": True}}, "stream_options.usage"),
        (CHATS, {"top_k": -1}, "top_k"),
        (CHATS, {"top_p": 2}, "top_p"),
        (CHATS, {"logprobs": 0}, "logprobs"),
        (CHATS, {"top_logprobs": 2}, "top_logprobs"),
        (CHATS, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHATS, {"presence_penalty": 3}, "presence_penalty"),
        (CHATS, {"logit_bias": {"-5": 1}}, "logit_bias"),
        (CHATS, {"logit_bias": {"5": 101}}, "logit_bias"),
        (CHATS, {"logit_bias": {"999999": 1}}, "logit_bias"),
        (CHATS, {"messages": None, "message": []}, "message"),
        ("completions", {"logprobs": True}, "logprobs"),
        ("completions", {"logprobs": 21}, "logprobs"),
        ("completions", {"prompt": [1, -2]}, "prompt"),
        ("completions", {"prompt": [[1, 999_999]]}, "prompt"),
        ("completions", {"prompt": ["a", "b"], "n": 65}, "n"),
        ("completions", {"prompt": []}, "prompt"),
        ("completions", {"prompt": ""}, "prompt"),
        ("embeddings", {"model": CHAT}, "model"),
        ("embeddings", {"input": [[1, 2]]}, "input"),
        ("embeddings", {"input": ["a"] * 2049}, "input"),
    ],
)
def test_a_wrong_value_is_named(api, path, wrong, param):
    assert refusal(api.http.post(path, json=BODIES[path] | wrong)).param == param


@pytest.mark.parametrize(
    ("path", "name", "value", "way_out"),
    [
        (CHATS, "messages", asking("sky " * 9000)["messages"], "a larger --context"),
        ("completions", "prompt", ["short", "sky " * 9000], "a larger --context"),
        ("embeddings", "input", "sky " * 200, "set truncate to true"),
    ],
)
def test_too_long_a_text(api, path, name, value, way_out):
    error = refusal(api.http.post(path, json=BODIES[path] | {name: value}))
    assert (error.code, error.param) == ("context_length_exceeded", name)
    assert error.message.endswith(way_out)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not JSON"),
        (b"[]", "not an object"),
        (b'{"model": "\xff"}', "not UTF-8"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b'{"temperature": NaN}', "nan"),
        (b'{"temperature": -1e999}', "-inf"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "digits"),
        (b'{"stop": ["\\ud83d"]}', "U+D83D"),
        (b'{"\\udc00": 1}', "U+DC00"),
        (b'{"a": ' + b"[" * 64 + b"]" * 64 + b"}", "nested"),
        (b"[" * 100_000, "nested"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_malformed_body(api, body, cause):
    assert cause in refusal(api.http.post(CHATS, content=body)).message


def test_a_byte_order_mark_a_surrogate_pair_and_huge_numbers_are_taken(api):
    body = asking("😀", max_tokens=10**30, seed=10**30, top_k=10**30, stop=[*"etaoins"])
    assert api.http.post(CHATS, content=json.dumps(body).encode("utf-8-sig")).status_code == 200


def test_a_whole_number_may_have_a_point(api):
    assert api.chat(max_tokens=2.0, seed=1.0).json()["choices"] == api.chat(max_tokens=2, seed=1).json()["choices"]


def test_a_large_body_is_refused_before_its_end(api):
    declared, chunked = api.connection(), api.connection()
    for connection, header in (
        (declared, ("Content-Length", MAX_BYTES + 1)),
        (chunked, ("Transfer-Encoding", "chunked")),
    ):
        connection.putrequest("POST", "/v1/embeddings")
        connection.putheader(*header)
        connection.endheaders()
    chunked.send(b"%x\r\n%s\r\n" % (MAX_BYTES + 1, b" " * (MAX_BYTES + 1)))
    assert declared.getresponse().status == chunked.getresponse().status == 413

    assert api.http.post("embeddings", content=json.dumps(BODIES["embeddings"]).ljust(MAX_BYTES)).status_code == 200
    with pytest.raises(openai.APIStatusError, match=r"413.*4 MiB"):
        api.client.embeddings.create(model=EMBEDDER, input="a" * 2 * MAX_BYTES)


def test_other_paths_and_methods_get_json(api):
    for path in ("images", "chat/completions/", api.url + "v1"):
        assert refusal(api.http.post(path), 404).code == "unknown_url"
    response = api.http.get(CHATS)
    assert refusal(response, 405) and response.headers["Allow"] == "POST"
    assert refusal(api.http.delete(f"models/{CHAT}"), 405)


def test_a_base_url_that_lacks_v1_is_told_of_it(api):
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        api.client.with_options(base_url=api.url).chat.completions.create(**asking())


@pytest.mark.parametrize(
    ("error", "code"), [(DeviceError("the GPU is lost"), "device_error"), (KeyError("a bug"), "internal_error")]
)
def test_a_failure_has_a_status_before_the_first_token_and_an_event_after(api, caplog, error, code):
    with scripted(api, error):
        assert refusal(api.chat(), 500).code == refusal(api.chat(stream=True), 500).code == code
    assert error.args[0] in caplog.text
    said = ""
    with scripted(api, "Blue.", error), pytest.raises(openai.APIError) as caught:
        for chunk in api.client.chat.completions.create(**asking(stream=True)):
            said += chunk.choices[0].delta.content
    assert (said, caught.value.code, caught.value.type) == ("Blue.", code, "server_error")
    assert api.chat(max_tokens=1).status_code == 200
