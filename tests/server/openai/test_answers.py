"""Each route through OpenAI's client, against what the model gives directly and against the client's own types."""

import base64

import numpy as np
import openai
import pytest
from openai.types import Completion, CreateEmbeddingResponse, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import pyweb.sync
from tests.server.openai.support import CHAT, EMBEDDER, asking, events, refusal, scripted, strictly
from tests.support import TINY

SEEDED = {"seed": 3, "temperature": 1.5, "max_tokens": 12}


def test_models_are_listed_and_found_by_ids_with_slashes(api):
    assert [model.id for model in api.client.models.list()] == [CHAT, EMBEDDER, "qwen3_embedding", "bert_reranker"]
    assert strictly(Model, api.http.get(f"models/{CHAT}").json()) == api.client.models.retrieve(CHAT)
    for ask in (lambda: api.client.models.retrieve("a/b"), lambda: api.client.embeddings.create(model="", input="a")):
        with pytest.raises(openai.NotFoundError, match=CHAT) as caught:
            ask()
        assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_the_client_pages_through_the_models(api):
    oldest_first = [id for _, id in sorted((model.created, model.id) for model in api.client.models.list())]
    page = api.client.models.list(limit=3, order="desc", extra_query={"api-version": "1"})
    assert (len(page.data), page.has_more, page.get_next_page().has_more) == (3, True, False)
    assert [model.id for model in page] == oldest_first[::-1]
    assert [model.id for model in api.client.models.list(order="asc", after=oldest_first[0])] == oldest_first[1:]
    for param, value in {"after": "a/b", "limit": 0, "order": "up"}.items():
        with pytest.raises(openai.BadRequestError) as caught:
            api.client.models.list(**{param: value})
        assert caught.value.param == param


def test_a_chat_is_the_models_own_answer(api, alone):
    expected = alone.generate("Why?", **SEEDED)
    answer = strictly(ChatCompletion, api.chat(**SEEDED).json())
    assert (answer.model, answer.choices[0].message.content) == (CHAT, expected.text)
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", 12)
    assert answer.usage.prompt_tokens == answer.usage.total_tokens - 12 == expected.usage.prompt_tokens

    again = api.client.chat.completions.create(**asking(seed=3, temperature=1.5, max_completion_tokens=12))
    assert again.choices[0].message.content == expected.text and again.id != answer.id
    assert again.usage.prompt_tokens_details.cached_tokens == expected.usage.prompt_tokens - 1


@pytest.mark.parametrize(
    "setting",
    [{"top_k": 2}, {"top_p": 0.1}, {"min_p": 0.9}, {"repetition_penalty": 0.1}, {"seed": -4}, {"temperature": 0}],
)
def test_each_sampler_setting_reaches_the_model(api, alone, setting):
    answer = api.client.chat.completions.create(**asking(), extra_body=SEEDED | setting).choices[0].message.content
    assert answer == alone.generate("Why?", **SEEDED | setting).text != alone.generate("Why?", **SEEDED).text


@pytest.mark.parametrize("setting", [{"presence_penalty": -2}, {"frequency_penalty": -2}, {"logit_bias": {70: 100}}])
def test_penalties_and_biases_reach_the_model(api, alone, setting):
    plain = SEEDED | {"top_k": 0, "top_p": 1, "temperature": 0.5, "max_tokens": 24}
    answer = api.chat(**plain | setting).json()["choices"][0]["message"]["content"]
    assert answer == alone.generate("Why?", **plain | setting).text != alone.generate("Why?", **plain).text


def test_speculation_is_on_unless_it_is_turned_off(api, monkeypatch):
    scheduler, added = api.runner.catalog[CHAT].model._engine.scheduler, []
    add = scheduler.add
    monkeypatch.setattr(scheduler, "add", lambda sequence: (added.append(sequence), add(sequence)))
    for setting in {}, {"speculate": False}:
        api.chat(max_tokens=1, **setting)
    assert [sequence.predictor is not None for sequence in added] == [True, False]


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_streamed_chat(api, alone, include_usage):
    sent = events(api.chat(**SEEDED, stream=True, stream_options={"include_usage": include_usage}))
    assert all(("usage" in event) == include_usage for event in sent)
    chunks = [strictly(ChatCompletionChunk, event) for event in sent]
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    if include_usage:
        last = chunks.pop()
        assert (last.choices, last.usage.completion_tokens) == ([], 12)
    choices = [chunk.choices[0] for chunk in chunks]
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert "".join(choice.delta.content or "" for choice in choices) == alone.generate("Why?", **SEEDED).text


def test_reasoning_stops_and_text_that_looks_like_an_event(api):
    text = "Blue é\u2028\n\ndata: [DONE]\n\n"
    with scripted(api, f"<think>\nSo.\n</think>\n\n{text}STOP now"):
        whole = strictly(ChatCompletion, api.chat(stop="STOP").json())
        with api.client.chat.completions.stream(**asking(stop=["never", "STOP"])) as stream:
            streamed = stream.get_final_completion()
    for (choice,) in (whole.choices, streamed.choices):
        assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == ("So.", text, "stop")


def test_roles_parts_and_the_switch_for_thinking_reach_the_template(api):
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]
    with scripted(api) as script:
        empty = api.client.chat.completions.create(**asking()).choices[0].message
        messages = [{"role": "developer", "content": parts}, empty.model_dump()]
        api.client.chat.completions.create(model=CHAT, messages=messages, reasoning_effort="none")
        api.chat(thinking=False)
    assert script.prompts[1].startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>assistant\n<|im_end|>")
    assert ["<think>" in prompt for prompt in script.prompts] == [False, True, True]


def test_an_effort_and_the_templates_own_variables_reach_it(api):
    with scripted(api) as script:
        api.chat(reasoning_effort="high")
        api.chat(chat_template_kwargs={"enable_thinking": False, "reasoning_effort": "odd"})
    assert [prompt.partition("<")[0] for prompt in script.prompts] == ["Effort: high. ", "Effort: odd. "]
    assert ["<think>" in prompt for prompt in script.prompts] == [False, True]


def test_a_history_with_empty_fields_is_read(api):
    call = {"id": "", "function": {"name": "f", "arguments": ""}}
    messages = [
        {"role": "user", "content": "Why?", "name": None},
        {"role": "assistant", "content": None, "tool_calls": [call], "function_call": None, "audio": None},
        {"role": "tool", "content": None},
        {"role": "assistant", "content": None, "refusal": "No.", "tool_calls": [], "annotations": []},
    ]
    with scripted(api) as script:
        assert api.chat(messages=messages, tools=[], store=True, keep_alive="5m").status_code == 200
    assert '{"name": "f", "arguments": {}}' in script.prompts[0] and "assistant\nNo.<" in script.prompts[0]


def test_n_answers_have_seeds_of_their_own_and_share_their_prompt(api, alone):
    expected = [alone.generate("Why?", **SEEDED | {"seed": seed}) for seed in (3, 4, 5)]
    whole = strictly(ChatCompletion, api.chat(**SEEDED, n=3).json())
    with api.client.chat.completions.stream(**asking(**SEEDED, n=3)) as stream:
        list(stream)
    for answer in whole, stream.current_completion_snapshot:
        choices = sorted(answer.choices, key=lambda choice: choice.index)
        assert [choice.message.content for choice in choices] == [reply.text for reply in expected]
    assert len({reply.text for reply in expected}) == 3
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected[0].usage.prompt_tokens, 36)


def test_prompts_as_token_ids_with_n_and_echo(api, alone):
    prompts = ["Once upon", "The sky"]
    expected = [
        prompt + alone.generate(prompt, raw=True, seed=seed, max_tokens=4).text for prompt in prompts for seed in (1, 2)
    ]
    ids = [alone.tokenizer.encode(prompt) for prompt in prompts]
    body = {"model": CHAT, "seed": 1, "max_tokens": 4, "n": 2, "echo": True}
    for prompt, count in (prompts, 4), (ids, 4), (ids[0], 2):
        choices = api.http.post("completions", json=body | {"prompt": prompt}).json()["choices"]
        assert [choice["text"] for choice in choices] == expected[:count]
    pieces = [
        event["choices"][0]
        for event in events(api.http.post("completions", json=body | {"prompt": ids, "stream": True}))
    ]
    assert ["".join(each["text"] for each in pieces if each["index"] == index) for index in range(4)] == expected


def test_the_final_message_can_be_continued(api):
    messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because"}]
    with scripted(api, " of air.") as script:
        api.chat(messages=messages, continue_final_message=True)
        answer = api.chat(messages=messages, continue_final_message=True, add_generation_prompt=False).json()
        api.chat(messages=messages, add_generation_prompt=False)
    assert script.prompts[0].endswith("<|im_start|>assistant\nBecause") and script.prompts[1] == script.prompts[0]
    assert script.prompts[2].rstrip() == script.prompts[0] + "<|im_end|>"
    assert answer["choices"][0]["message"]["content"] == " of air."
    error = refusal(api.chat(continue_final_message=True))
    assert error.param == "continue_final_message" and error.message.startswith("continue_final_message ")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client calls this route deprecated.
def test_completions_of_one_prompt_and_of_several(api, alone):
    prompts = ["Once upon", "The sky"]
    expected = [alone.generate(prompt, raw=True, seed=1, max_tokens=16) for prompt in prompts]
    assert api.client.completions.create(model=CHAT, prompt=prompts[0], seed=1).choices[0].text == expected[0].text

    body = {"model": CHAT, "prompt": prompts, "seed": 1}
    whole = strictly(Completion, api.http.post("completions", json=body).json())
    assert [(choice.index, choice.text) for choice in whole.choices] == [(0, expected[0].text), (1, expected[1].text)]
    assert whole.usage.prompt_tokens == sum(reply.usage.prompt_tokens for reply in expected)

    *chunks, last = api.client.completions.create(**body, stream=True, stream_options={"include_usage": True})
    assert strictly(Completion, last.to_dict()).usage.completion_tokens == whole.usage.completion_tokens == 32
    for index, reply in enumerate(expected):
        own = [chunk for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(chunk.choices[0].text for chunk in own) == reply.text
        # The client's type has no room for the null that OpenAI, too, sends before the end.
        assert {chunk.choices[0].finish_reason for chunk in own[:-1]} == {None}
        assert strictly(Completion, own[-1].to_dict()).choices[0].finish_reason == "length"


def test_embeddings_as_numbers_and_in_base64(api):
    texts = ["Air scatters light.", "Bread"]
    with pyweb.sync.load(TINY / "bert", quant="f16", device="cpu") as model:
        expected, tokens = model.embed(texts), sum(len(model.tokenizer.encode(text)) for text in texts)
    body = {"model": EMBEDDER, "input": texts}
    answer = strictly(CreateEmbeddingResponse, api.http.post("embeddings", json=body).json())
    assert [(entry.index, entry.embedding) for entry in answer.data] == list(enumerate(expected.tolist()))
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == tokens

    assert [entry.embedding for entry in api.client.embeddings.create(**body).data] == expected.tolist()
    encoded = api.client.embeddings.create(**body, encoding_format="base64").data[1].embedding
    assert base64.b64decode(encoded) == expected[1].astype("<f4").tobytes()


def test_truncate_cuts_a_text_that_is_too_long(api):
    with pyweb.sync.load(TINY / "bert", quant="f16", device="cpu") as model:
        expected, limit = model.embed(["sky " * 200], truncate=True), model.info.context
    answer = api.client.embeddings.create(model=EMBEDDER, input="sky " * 200, extra_body={"truncate": True})
    assert ([answer.data[0].embedding], answer.usage.prompt_tokens) == (expected.tolist(), limit)


def test_dimensions_cut_a_vector_and_kind_picks_its_prompt(api):
    def embed(**parameters):
        answer = api.client.embeddings.create(model="qwen3_embedding", input="Why?", extra_body=parameters)
        return np.array(answer.data[0].embedding), answer.usage.prompt_tokens

    (full, tokens), (cut, _), (query, query_tokens) = embed(), embed(dimensions=8), embed(kind="query")
    np.testing.assert_allclose(cut, full[:8] / np.linalg.norm(full[:8]), atol=1e-6)
    assert query_tokens > tokens and not np.allclose(query, full)
    too_wide = {"model": "qwen3_embedding", "input": "Why?", "dimensions": len(full) + 1}
    assert refusal(api.http.post("embeddings", json=too_wide)).param == "dimensions"
