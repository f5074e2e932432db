"""Schemas and tools, end to end. A tiny model writes noise, so whatever order a reply has is the grammar's."""

import asyncio
import json
import pickle
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

import pyweb
import pyweb.sync
from tests.support import TINY
from tests.text.tools.support import calling_model, tool

FIELDS = {
    "name": {"type": "string", "minLength": 2, "maxLength": 6},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "pets": {"type": "array", "items": {"enum": ["cat", "dog", None]}, "maxItems": 2},
}
TOOLS = [tool("enrol", ["name", "age"], **FIELDS), tool("ping")]
SCHEMA = TOOLS[0]["function"]["parameters"] | {"additionalProperties": False}
NOISY = {"temperature": 3, "top_p": 1, "max_tokens": 200}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    name: str | None = pydantic.Field(max_length=4)


class Owner(pydantic.BaseModel):
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)


@pytest.fixture(scope="module")
def model():
    with pyweb.sync.load(TINY / "llama", device="cpu") as model:
        yield model


def script(model, text):
    """Has the model write `text` and then end its turn, for as long as any grammar lets it."""

    async def generate(sequence):
        assert len(sequence.tokens) == sequence.prompt_length, "the grammar has forced a beginning"
        for token in [*model.tokenizer.encode(text, add_special_tokens=False), 2]:
            if sequence.matcher:
                sequence.matcher.push(token)
            yield token

    model._inner._engine.generate = generate


@pytest.mark.parametrize("raw", [False, True])
def test_every_reply_that_stops_is_valid(model, raw):
    replies = [model.generate("Who?", schema=SCHEMA, seed=seed, raw=raw, **NOISY) for seed in range(3)]
    for reply in replies:
        assert (reply.finish_reason, reply.parsed) == ("stop", json.loads(reply.text))
        jsonschema.validate(reply.parsed, SCHEMA)
    assert len({reply.text for reply in replies}) == 3


def test_a_pydantic_model_and_a_bare_number(model):
    assert Owner.model_validate(model.generate("Whose?", schema=Owner, seed=1, **NOISY).parsed).pets
    assert model.generate("How old?", schema=FIELDS["age"], seed=1, **NOISY).parsed in range(121)


@pytest.mark.parametrize(("regex", "raw"), [(r"\s*[A-Z]{2}-\d{1,3}(é|好)?", False), (" (yes|no)", True)])
def test_a_regex_matches_the_whole_reply(model, regex, raw):
    for seed in range(3):
        reply = model.generate("Which?", regex=regex, seed=seed, raw=raw, **NOISY)
        assert re.fullmatch(regex, reply.text) and (reply.finish_reason, reply.parsed) == ("stop", None)


def test_a_reply_is_parsed_only_if_it_is_whole(model):
    settings = NOISY | {"schema": SCHEMA, "seed": 1}
    whole = model.generate("Who?", **settings)
    fitting, cut = (model.generate("Who?", **settings | {"max_tokens": len(whole.token_ids) - n}) for n in (0, 1))
    assert (fitting.finish_reason, fitting.parsed) == ("stop", whole.parsed)
    assert (cut.finish_reason, cut.parsed, cut.token_ids) == ("length", None, whole.token_ids[:-1])
    assert model.generate("Who?", max_tokens=2).parsed is None


@pytest.mark.parametrize(("family", "device"), [("qwen3_5", "cpu"), ("llama", "gpu")])
def test_parked_and_cancelled_streams(family, device, monkeypatch):
    settings = NOISY | {"schema": SCHEMA, "seed": 2}

    async def requests():
        async with await pyweb.load(TINY / family, quant="f16", device=device) as model:
            expected = await model.generate("Who?", **settings)
            jsonschema.validate(expected.parsed, SCHEMA)

            async with model.stream("Who?", **settings) as cancelled:
                await anext(cancelled)
            assert (cancelled.reply.finish_reason, cancelled.reply.parsed) == ("cancelled", None)

            monkeypatch.setattr("pyweb.stream._PATIENCE", -1)  # it parks after every piece
            parked = model.stream("Who?", **settings)
            for _ in range(3):
                await anext(parked)
                await model.generate("Something else.", max_tokens=1)
            monkeypatch.undo()
            async for _ in parked:
                pass
            assert (parked.reply.token_ids, parked.reply.parsed) == (expected.token_ids, expected.parsed)

    asyncio.run(requests())


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"schema": {"type": "string", "pattern": "(?<=a)"}}, pyweb.Unsupported, "pattern"),
        ({"schema": "object"}, pyweb.BadArgument, "schema must be"),
        ({"schema": True, "enforce": "some"}, pyweb.BadArgument, "enforce must be"),
        ({"schema": {"pattern": r"\p{Greek}"}, "enforce": "supported"}, pyweb.Unsupported, "Python cannot read"),
        ({"regex": re.compile("a")}, pyweb.BadArgument, "as a string"),
        ({"regex": "(a"}, pyweb.BadArgument, "never closed"),
        ({"regex": " a"}, pyweb.BadArgument, "white space"),
        ({"regex": "a", "schema": True}, pyweb.BadArgument, "whole answer"),
        ({"regex": "a", "tools": TOOLS}, pyweb.BadArgument, "whole answer"),
        ({"tools": TOOLS, "raw": True}, pyweb.BadArgument, "need the chat template"),
        ({"tool_choice": "required"}, pyweb.BadArgument, "no tools"),
    ],
)
def test_mistakes_are_refused_before_the_stream_is_read(model, settings, error, cause):
    with pytest.raises(error, match=cause):
        model.stream("Who?", **settings)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("qwen3", "qwen"),
        ("qwen3_5", "qwen3_5"),
        ("llama3", "llama3"),
        ("mistral", "mistral"),
        ("gemma4", "gemma4"),
        ("lfm2", "lfm"),
        ("qwen3", "granite3"),
        ("mistral", "mistral7b"),
        ("phi3", "phi4_mini"),
        ("phi3", "unknown"),
    ],
)
def test_a_required_call_fits_its_schema_and_goes_back_into_the_conversation(tmp_path, family, format):
    with pyweb.sync.load(calling_model(family, format, tmp_path / "model"), device="cpu") as model:
        settings = NOISY | {"tools": TOOLS, "seed": 1}
        stream = model.stream("Who?", tool_choice={"type": "function", "function": {"name": "enrol"}}, **settings)
        (event,) = stream.events()
        call, reply = event.tool_call, stream.reply
        assert (event.kind, reply.text, reply.parsed, reply.finish_reason) == ("tool_call", "", None, "tool_calls")
        assert (reply.tool_calls, call.name) == ([call], "enrol")
        jsonschema.validate(call.arguments, SCHEMA)
        assert reply.usage.prompt_tokens == model.count_tokens("Who?", tools=TOOLS) > model.count_tokens("Who?")

        cut = model.generate("Who?", tool_choice="enrol", **settings | {"max_tokens": len(reply.token_ids) - 1})
        assert (cut.text, cut.tool_calls, cut.finish_reason) == ("", [], "length")

        function = {"name": "enrol", "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        calls = [{"id": call.id, "type": "function", "function": function}]
        assert reply.message == {"role": "assistant", "content": None, "tool_calls": calls}
        history = [{"role": "user", "content": "Who?"}, reply.message, {"role": "tool", "content": "Done."}]
        (again,) = model.generate(history, tools=TOOLS[1:], tool_choice="required").tool_calls
        assert (again.name, again.arguments) == ("ping", {}) and again.id != call.id


PING = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    opening = "{% if enable_thinking %}<think>\n{% endif %}"
    with pyweb.sync.load(
        calling_model("qwen3", "qwen", tmp_path_factory.mktemp("m") / "m", opening), device="cpu"
    ) as m:
        yield m


@pytest.mark.parametrize(
    ("written", "settings", "text", "calls", "ending"),
    [
        (f"Sure.\n{PING}\n{PING}", {"stop": "ping"}, "Sure.", 2, "tool_calls"),
        (f"Sure.\n{PING}", {"stop": ".!"}, "Sure.", 1, "tool_calls"),
        (f"Sure.\n{PING}", {"stop": "."}, "Sure", 0, "stop"),
        (f"<think>{PING}</think>No.", {}, "No.", 0, "stop"),
        (PING, {"tool_choice": "none"}, PING, 0, "stop"),
        (f"<think>Hm.</think>\n\n{PING} and more", {"tool_choice": "required"}, "", 1, "tool_calls"),
        (f"{PING}\n{PING}", {"schema": {"type": "integer"}}, "", 2, "tool_calls"),
        ("12", {"schema": {"type": "integer"}}, "12", 0, "stop"),
        ("[1]", {"schema": {"type": "array"}, "stop": "Observation:"}, "[1]", 0, "stop"),
        ("[1]", {"schema": {"type": "array"}, "stop": "]"}, "[1", 0, "length"),
    ],
)
def test_text_calls_and_stops(scripted, written, settings, text, calls, ending):
    script(scripted, written)
    stream = scripted.stream("Who?", tools=TOOLS, **settings)
    assert "".join(stream) == stream.reply.text == text
    assert ([call.name for call in stream.reply.tool_calls], stream.reply.finish_reason) == (["ping"] * calls, ending)


@pytest.mark.parametrize(("written", "ending"), [("Sure.", "stop"), (f"Sure.\n{PING}\n{PING}", "tool_calls")])
def test_a_strict_tool_leaves_the_text_free(scripted, written, ending):
    script(scripted, written)
    reply = scripted.generate("Who?", tools=[{"type": "function", "function": {"name": "ping", "strict": True}}])
    assert (reply.text, reply.parsed, reply.finish_reason) == ("Sure.", None, ending)
    assert len(reply.tool_calls) == written.count(PING)


@pytest.mark.parametrize(("thinking", "opening"), [(True, ""), (False, "<think>")])
def test_a_schema_starts_after_the_reasoning_whoever_opens_it(scripted, thinking, opening):
    script(scripted, f"{opening}Not [JSON.\n</think>\n\n[1] and more")
    reply = scripted.generate("Who?", schema={"type": "array"}, thinking=thinking)
    assert (reply.reasoning, reply.text, reply.parsed) == ("Not [JSON.", "[1]", [1])


def test_a_regex_starts_after_the_reasoning(scripted):
    script(scripted, "<think>Hm.</think>\n\n42")
    reply = scripted.generate("Who?", regex=r"\d+", thinking=False)
    assert (reply.reasoning, reply.text) == ("Hm.", "42")


DISTINCT = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}


def test_what_is_not_enforced_is_validated_afterwards(scripted):
    settings = {"schema": DISTINCT, "enforce": "supported", "thinking": False}
    script(scripted, "[1, 2]")
    assert scripted.generate("Who?", **settings).parsed == [1, 2]
    script(scripted, '[1, "a"]')
    with pytest.raises(pyweb.BadArgument, match="may not come next"):
        scripted.generate("Who?", **settings)

    script(scripted, "[1, 1]")
    assert scripted.generate("Who?", max_tokens=2, **settings).finish_reason == "length"
    stream, pieces = scripted.stream("Who?", **settings), []
    with pytest.raises(pyweb.InvalidReply, match="'uniqueItems' at '#'") as caught:
        pieces.extend(stream)
    reply = pickle.loads(pickle.dumps(caught.value)).reply
    assert ("".join(pieces), reply.text, reply.parsed, reply) == ("[1, 1]", "[1, 1]", None, stream.reply)
    with pytest.raises(pyweb.InvalidReply, match="prompt 0"):
        scripted.generate_many(["Who?"], **settings)


def test_a_call_is_validated_afterwards_too(scripted):
    script(scripted, PING.replace("{}", '{"ids": [1, 1]}'))
    settings = {"tools": [tool("ping", ids=DISTINCT)], "tool_choice": "required", "thinking": False}
    with pytest.raises(pyweb.InvalidReply, match=r"call to ping .* '/ids'"):
        scripted.generate("Who?", enforce="supported", **settings)


def test_a_class_validates_the_reply(scripted):
    script(scripted, '["2001-01-01"]')
    assert scripted.generate("When?", schema=list[pydantic.PastDate], thinking=False).parsed == ["2001-01-01"]
    with pytest.raises(pyweb.InvalidReply, match=r"in the future.* at '/0'"):
        scripted.generate("When?", schema=list[pydantic.FutureDate], thinking=False)


def test_nothing_is_silently_left_out(scripted, model):
    assert scripted.count_tokens("Who?", tools=TOOLS, tool_choice="none") == scripted.count_tokens("Who?", tools=[])
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "ping", "arguments": {}}}]}
    assert PING in model._inner._requests.encode([{"role": "user", "content": "Who?"}, called], {}).text


def test_without_a_place_for_tools_text_is_free_and_a_call_is_held_to_its_schema():
    with pyweb.sync.load(TINY / "llama", device="cpu") as model:
        script(model, f"Sure.\n{PING}")
        reply = model.generate("Who?", tools=TOOLS)
        assert (reply.text, [call.name for call in reply.tool_calls]) == ("Sure.", ["ping"])
        script(model, PING.replace("ping", "enrol"))
        with pytest.raises(pyweb.BadArgument, match="may not come next"):
            model.generate("Who?", tools=TOOLS)
