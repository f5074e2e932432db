"""Clients for a real server on loopback, and a way to script what its chat model says."""

import asyncio
import http.client
import json
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import openai

from pyweb.server.openai import protocol
from pyweb.server.openai.responses_protocol import ResponseRequest

CHAT, EMBEDDER, RERANKER = "owner/chat", "bert", "bert_reranker"
END = 2
PATIENCE = 120
"""Only a hung test waits this long."""


def asking(text="Why?", **settings):
    return {"model": CHAT, "messages": [{"role": "user", "content": text}], **settings}


def call_to(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


CHATS = "chat/completions"
BODIES = {
    CHATS: asking(max_tokens=3, seed=1),
    "responses": {"model": CHAT, "input": "Why?", "max_output_tokens": 3, "seed": 1},
    "completions": {"model": CHAT, "prompt": "Once", "max_tokens": 3, "seed": 1},
    "embeddings": {"model": EMBEDDER, "input": "Once"},
    "rerank": {"model": RERANKER, "query": "Why?", "documents": ["Once"]},
}


def table_of(model):
    """A request model's parameters by class. `refused` also has the one value that each accepts."""
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    required = [name for name, field in fields.items() if field.is_required()]
    harmless = [name for name, field in fields.items() if "ignored" in field.metadata]
    refused = {name: field.default for name, field in fields.items() if "refused" in field.metadata}
    supported = sorted(fields.keys() - {*required, *harmless, *refused})
    return SimpleNamespace(required=required, supported=supported, harmless=harmless, refused=refused)


TABLES = {
    CHATS: table_of(protocol.ChatCompletionRequest),
    "responses": table_of(ResponseRequest),
    "completions": table_of(protocol.CompletionRequest),
    "embeddings": table_of(protocol.EmbeddingRequest),
    "rerank": table_of(protocol.RerankRequest),
}


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def strictly(kind, data):
    """Validates `data` as one of OpenAI's types, which its client never does. Only `reasoning_content` may be extra."""

    def extras(value):
        if isinstance(value, openai.BaseModel):
            return {*value.model_extra}.union(*(extras(field) for _, field in value))
        return set().union(*map(extras, value)) if isinstance(value, list) else set()

    parsed = kind.model_validate(data, strict=True)
    assert extras(parsed) <= {"reasoning_content"}
    return parsed


def refusal(response, status=400):
    assert (response.status_code, response.headers["Content-Type"]) == (status, "application/json"), response.text
    error = strictly(openai.types.ErrorObject, response.json()["error"])
    assert error.message and "\n" not in error.message
    return error


def events(response):
    """The parsed events of a stream, which must have ended with [DONE]."""
    assert response.headers["Content-Type"].startswith("text/event-stream"), response.text
    *lines, done, nothing = response.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "") and all(line.startswith("data: ") for line in lines)
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def typed_events(response):
    """The parsed events of a Responses stream, each of which must be named for its type."""
    assert response.headers["Content-Type"].startswith("text/event-stream"), response.text
    *frames, nothing = (frame.partition("\ndata: ") for frame in response.text.split("\n\n"))
    parsed = [json.loads(data) for _, _, data in frames]
    assert [name for name, _, _ in frames] == [f"event: {event['type']}" for event in parsed] and not any(nothing)
    assert [event["sequence_number"] for event in parsed] == list(range(len(parsed)))
    return parsed


class Api:
    def __init__(self, url, runner=None, key="unused"):
        self.url, self.runner = url, runner
        self.client = openai.OpenAI(base_url=url + "v1", api_key=key, max_retries=0, timeout=PATIENCE)
        self.http = httpx.Client(
            base_url=url + "v1", timeout=PATIENCE, limits=httpx.Limits(max_keepalive_connections=0)
        )

    def chat(self, text="Why?", **settings):
        return self.http.post("chat/completions", json=asking(text, **settings))

    def connection(self):
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=PATIENCE)

    def send(self, body):
        """Sends a chat request, and returns the connection with its response unread."""
        connection = self.connection()
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        return connection

    def enqueue(self, body):
        before = set(self.runner.jobs)
        connection = self.send(body)
        until(lambda: set(self.runner.jobs) - before)
        return connection


class Script:
    """A tiny model cannot be made to think, wait or fail, so this stands in for its engine's tokens."""

    def __init__(self, model, steps):
        self.prompts, self.sequences, self.finished = [], [], 0
        self._tokenizer, self._steps = model.tokenizer, steps

    async def generate(self, sequence):
        self.prompts.append(prompt := self._tokenizer.decode(sequence.tokens))
        self.sequences.append(sequence)
        room = sequence.max_length - len(sequence.tokens)
        try:
            for step in (step(prompt) if callable(step) else step for step in self._steps):
                if isinstance(step, Exception):
                    raise step
                while isinstance(step, threading.Event) and not step.is_set():
                    await asyncio.sleep(0.005)
                for token in self._tokenizer.encode(step, add_special_tokens=False) if isinstance(step, str) else ():
                    await asyncio.sleep(0)
                    yield token
                    if not (room := room - 1):
                        return
            yield END
        finally:
            self.finished += 1


@contextmanager
def scripted(api, *steps):
    """A step is a text to say, an event to wait for, an error to raise, or a function that makes one of a prompt."""
    model = api.runner.catalog[CHAT].model
    script = Script(model, steps)
    model._engine.generate = script.generate
    try:
        yield script
    finally:
        for gate in steps:
            if isinstance(gate, threading.Event):
                gate.set()
        until(lambda: not api.runner.jobs)
        del model._engine.generate
