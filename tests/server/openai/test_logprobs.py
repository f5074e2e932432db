"""Log-probabilities in both of OpenAI's forms, whole and streamed."""

import numpy as np
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.openai.support import CHAT, events, strictly
from tests.support import transformers_logits

SEEDED = {"seed": 3, "temperature": 1.5, "max_tokens": 12}
CONSTANT = "a 你🌍 b"


def log_softmax_after(model, prompt_ids, reply):
    """For each token of the reply, every token's log-probability, from the model's logits."""
    logits = model.logits(prompt_ids + reply.token_ids[:-1], last=len(reply.token_ids))
    # The token table's spare rows count in the sum, as they do in Transformers, but are never alternatives.
    return (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[:, : model.tokenizer.size]


def chat_logprobs(api, **parameters):
    """An answer's choice, after checking that its stream has the same log-probabilities; and the stream's choices."""
    (whole,) = strictly(ChatCompletion, api.chat(logprobs=True, **parameters).json()).choices
    sent = events(api.chat(logprobs=True, stream=True, **parameters))
    choices = [strictly(ChatCompletionChunk, event).choices[0] for event in sent]
    streamed = [entry for choice in choices[1:] for entry in choice.logprobs.content]
    assert [entry.bytes for entry in streamed] == [entry.bytes for entry in whole.logprobs.content]
    assert [each.logprob for each in streamed] == pytest.approx([each.logprob for each in whole.logprobs.content], 1e-3)
    return whole, choices


def test_a_chat_has_each_tokens_logprob_and_its_alternatives(api, alone):
    reply = alone.generate("Why?", **SEEDED)
    prompt = alone.tokenizer.encode("<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n")
    assert len(prompt) == reply.usage.prompt_tokens
    whole, _ = chat_logprobs(api, top_logprobs=3, **SEEDED)
    rows = log_softmax_after(alone, prompt, reply)
    for entry, token, row in zip(whole.logprobs.content, reply.token_ids, rows, strict=True):
        assert entry.logprob == pytest.approx(row[token], abs=1e-3)
        assert [other.logprob for other in entry.top_logprobs] == pytest.approx(np.sort(row)[:-4:-1], abs=1e-3)
    assert api.chat(**SEEDED).json()["choices"][0]["logprobs"] is None


def test_bytes_join_to_the_text_and_each_chunk_has_those_of_its_own_text(api):
    forced = {"type": "json_schema", "json_schema": {"schema": {"const": CONSTANT}}}
    whole, choices = chat_logprobs(api, response_format=forced, temperature=0)
    assert CONSTANT in whole.message.content
    for choice in choices[1:]:
        assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == (
            choice.delta.content or ""
        )
    assert "bytes:\\xf0" in [entry.token for entry in whole.logprobs.content]
    assert {len(entry.top_logprobs) for entry in whole.logprobs.content} == {0}


@pytest.mark.parametrize("alternatives", [0, 2])
def test_completions_have_the_older_form(api, alone, alternatives):
    # The biases keep to tokens that are whole characters, of more than one length.
    allowed = [alone.tokenizer.encode(text)[0] for text in (" the", "x", "ing")]
    settings = {"seed": 1, "temperature": 5.0, "max_tokens": 8, "logit_bias": dict.fromkeys(allowed, 100)}
    body = {"model": CHAT, "prompt": ["Once é", "The sky"], "logprobs": alternatives, **settings}
    # Which rows share a step depends on timing, and changes how keys round. So the numbers come from a prompt alone.
    api.runner.catalog[CHAT].model._engine.scheduler.blocks.clear()
    answers = [api.http.post("completions", json=body | {"prompt": prompt}).json() for prompt in body["prompt"]]
    chunks = [event["choices"][0] for event in events(api.http.post("completions", json=body | {"stream": True}))]
    choices = strictly(Completion, api.http.post("completions", json=body).json()).choices
    for prompt, answer, choice in zip(body["prompt"], answers, choices, strict=True):
        reply, found = alone.generate(prompt, raw=True, **settings), strictly(Completion, answer).choices[0].logprobs
        assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (found.tokens, found.text_offset)
        rows = log_softmax_after(alone, alone.tokenizer.encode(prompt), reply)
        assert found.token_logprobs == pytest.approx(rows[range(8), reply.token_ids], abs=1e-3)
        assert "".join(found.tokens) == reply.text
        assert found.text_offset == [len(prompt + "".join(found.tokens[:index])) for index in range(8)]
        for top, token, text, row in zip(found.top_logprobs, reply.token_ids, found.tokens, rows, strict=True):
            expected = sorted(row[list({*np.argsort(-row)[:alternatives], token})])
            assert text in top and sorted(top.values()) == pytest.approx(expected, abs=1e-3)
        for name in "tokens", "text_offset":
            streamed = [each for chunk in chunks if chunk["index"] == choice.index for each in chunk["logprobs"][name]]
            assert streamed == getattr(found, name)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_an_echoed_prompt_has_transformers_logprobs(api, monkeypatch, max_tokens):
    """This is how lm-evaluation-harness scores a text."""
    monkeypatch.setattr("pyweb.server.openai.logprobs._LOGIT_ROWS", 7)
    ids, logits = transformers_logits("qwen3")
    size = api.runner.catalog[CHAT].model.tokenizer.size
    expected = (logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))[:, :size]
    body = {"model": CHAT, "prompt": ids, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    answer = api.http.post("completions", json=body).json()
    (choice,) = answer["choices"]
    own, top = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
    assert (own[0], top[0], len(own), choice["finish_reason"]) == (None, None, len(ids) + max_tokens, "length")
    np.testing.assert_allclose(own[1 : len(ids)], expected[range(len(ids) - 1), ids[1:]], atol=0.02)
    best = [max(each.values()) for each in top[1 : len(ids) + 1]]
    np.testing.assert_allclose(best, expected.max(axis=1)[: len(best)], atol=0.02)
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (len(ids), max_tokens)


def test_an_echoed_prompts_offsets_lead_to_its_tokens(api):
    body = {"model": CHAT, "prompt": "The sky<|im_end|> is", "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = api.http.post("completions", json=body).json()["choices"]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert choice["text"] == body["prompt"] and "<|im_end|>" in tokens
    assert [choice["text"][start:stop] for start, stop in zip(offsets, [*offsets[1:], None], strict=True)] == tokens
