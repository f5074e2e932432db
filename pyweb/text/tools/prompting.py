"""Finds out what a chat template can do with tools, and writes the rest into the messages."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

from pyweb.errors import BadArgument
from pyweb.text import reasoning
from pyweb.text.chat import ChatTemplate
from pyweb.text.grammar.json_rules import to_json
from pyweb.text.messages import Message, join_neighbours
from pyweb.text.tools.definitions import ToolSet
from pyweb.text.tools.formats.arrays import Granite3, Mistral7B, Phi4Mini
from pyweb.text.tools.formats.base import Call, CallFormat, without_space
from pyweb.text.tools.formats.dialects import Gemma4, Lfm
from pyweb.text.tools.formats.objects import Llama3, Mistral, Qwen
from pyweb.text.tools.formats.xml import Qwen35

_INSTRUCTIONS = """\
You can call these tools:
{tools}

To call a tool, write its name and arguments as JSON between these tags, and nothing else:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Once you have its result, or if no tool helps, answer in plain words."""
_AFTER_RESULTS = "Use this result to answer me in plain words."  # Without this, SmolLM2 repeats its call for ever.
_WITH_TOOLS = "You are a helpful assistant with some tools."  # the system message in Phi-4-mini's model card

# The sample conversation that `detect_calling` renders.
_PROBE_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "Probes.", "parameters": _PROBE_SCHEMA}}
_CALL = {"id": "abcdef123", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
_SYSTEM = {"role": "system", "content": "Hush!"}
_QUESTION = {"role": "user", "content": "Why?"}
_ANSWER = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: Message = {"role": "tool", "tool_call_id": _CALL["id"], "content": "Found!"}
_LFMS_LIST = re.compile(r"Listoftools:(<\|tool_list_start\|>)?\[")
_NO_THOUGHT = "".join(reasoning.CHANNEL)  # how Gemma 4 ends a prompt when reasoning is off
_OPTIONAL_MARKS = re.compile("|".join(map(re.escape, (*reasoning.THINK, *Llama3.tags, _NO_THOUGHT))))


@dataclass(frozen=True)
class Calling:
    """How a model is shown tools, calls and results. What its template does not write, `prepare` does."""

    format: CallFormat
    write: Callable[[list[Call]], str] | None = None
    """If the template leaves out an earlier message's calls, this writes them as text, to go in its content."""
    described_in: str | None = None
    """If the template ignores tools, the role of the message in which they are described."""
    in_system_field: bool = False
    """Whether the template reads the tools from the system message's `tools`, as JSON text."""
    adapt: Callable[[Sequence[Message]], list[Message]] = list
    """Rewrites a conversation that the template would refuse, or leave a part of out."""

    def prepare(self, messages: Sequence[Message], tools: ToolSet | None) -> tuple[list[Message], list[Any] | None]:
        """The messages and the definitions to give to the template."""
        definitions = [tool.definition for tool in tools.tools.values()] if tools else None
        messages = [_with_calls_as_text(message, self.write) if self.write else message for message in messages]
        messages = self.adapt(messages)
        if self.in_system_field and definitions:
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": _WITH_TOOLS})
            messages[0] = {**messages[0], "tools": to_json([each["function"] for each in definitions])}
            return messages, None
        if self.described_in is None:
            return messages, definitions
        messages = _with_results_as_text(messages)
        if not definitions:
            return messages, None
        instructions = _INSTRUCTIONS.format(tools="\n".join(to_json(each["function"]) for each in definitions))
        at = int(self.described_in == "user" and messages[0]["role"] == "system")
        if at == len(messages) or messages[at]["role"] != self.described_in:
            messages.insert(at, {"role": self.described_in, "content": ""})
        own = messages[at]["content"]
        parts = (own, instructions) if self.described_in == "system" else (instructions, own)
        messages[at] = {**messages[at], "content": "\n\n".join(filter(None, parts))}
        return messages, None


def detect_calling(template: ChatTemplate) -> Calling:
    """Finds a model's format by having its chat template render a sample conversation."""

    def render(*messages: Message, tools: list[Any] | None, **variables: Any) -> str:
        try:
            return _OPTIONAL_MARKS.sub("", without_space(template.render(messages, tools=tools, **variables)))
        except BadArgument:  # the template refuses these tools or messages
            return ""

    if "probe" in (prompt := render(_QUESTION, tools=[_TOOL])):
        _, _, generation_prompt = prompt.rpartition(_QUESTION["content"])
        conversation = render(_QUESTION, _ANSWER, tools=[_TOOL], add_generation_prompt=False)
        for format in Qwen(), Qwen35(), Llama3(), Mistral(), Gemma4(), Lfm():
            if generation_prompt + format.example in conversation:
                return Calling(format)
        if generation_prompt + Mistral7B.example in conversation:
            keeps_system = _SYSTEM["content"] in render(_SYSTEM, _QUESTION, _ANSWER, _RESULT, tools=[_TOOL])
            return Calling(Mistral7B(), adapt=partial(_for_mistral, keeps_system=keeps_system))
        # Some templates show the tools and their results but not the calls, so only their wording tells the format.
        if _RESULT["content"] in render(_QUESTION, _ANSWER, _RESULT, tools=[_TOOL]):
            if Qwen.example.partition('"probe"')[0] in prompt:  # SmolLM3's
                return Calling(Qwen(), Qwen.written)
            if _LFMS_LIST.search(prompt):
                return Calling(Lfm(), Lfm.written)
            if Granite3.tags[0] in prompt:
                return Calling(Granite3(), Granite3.written)
        elif template.mentions(Granite3.tags[0]) and template.mentions("tool_response"):  # Granite 3.0's
            return Calling(Granite3(), Granite3.written, adapt=_with_tool_response_role)
    elif "<|tool|>probe" in render({**_SYSTEM, "tools": "probe"}, _QUESTION, tools=None):
        return Calling(Phi4Mini(), Phi4Mini.written, in_system_field=True)
    takes_system = _SYSTEM["content"] in render(_SYSTEM, _QUESTION, tools=None)
    return Calling(Qwen(), Qwen.written, described_in="system" if takes_system else "user")


def _with_calls_as_text(message: Message, write: Callable[[list[Call]], str]) -> Message:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    if not (calls := [(function["name"], function["arguments"]) for function in functions]):
        return message
    try:
        written = write(calls)
    except (TypeError, ValueError) as error:
        raise BadArgument(f"a call's arguments may hold only what JSON can ({error}); convert them first") from None
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [message["content"], written]))}


def _with_tool_response_role(messages: Sequence[Message]) -> list[Message]:
    return [{**each, "role": "tool_response"} if each["role"] == "tool" else each for each in messages]


def _for_mistral(messages: Sequence[Message], keeps_system: bool) -> list[Message]:
    """Mistral's templates want an answer between a result and the next question, so an empty one is put there.

    Most write the system message into the last question, but only if nothing follows it. Here it always goes there.
    """
    last = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=None)
    if not keeps_system and last is not None:
        texts = [each["content"] for each in messages if each["role"] == "system"]
        question = {**messages[last], "content": "\n\n".join([*texts, messages[last]["content"]])}
        messages = [each for each in (*messages[:last], question, *messages[last + 1 :]) if each["role"] != "system"]
    adapted: list[Message] = []
    for message in _with_short_ids(join_neighbours(messages)):
        if message["role"] == "user" and adapted and adapted[-1]["role"] == "tool":
            adapted.append({"role": "assistant", "content": ""})
        adapted.append(message)
    return adapted


def _with_short_ids(messages: Sequence[Message]) -> Iterator[Message]:
    """Gives calls and results ids of nine letters and digits. A result with no id answers the first call still open."""

    def short(given: object) -> str:
        if isinstance(given, str) and re.fullmatch("[a-zA-Z0-9]{9}", given):
            return given
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    unanswered: dict[str, None] = {}
    for at, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            calls = [{**call, "id": short(call.get("id") or (at, index))} for index, call in enumerate(calls)]
            unanswered = dict.fromkeys(call["id"] for call in calls)
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            answered = short(message.get("tool_call_id") or next(iter(unanswered), at))
            unanswered.pop(answered, None)
            message = {**message, "tool_call_id": answered}
        yield message


def _with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Results become the user's words. Many templates want roles to alternate, so they join the user's next message."""
    rewritten: list[Message] = []
    after_result = False
    for message, following in zip_longest(messages, (each["role"] for each in messages[1:])):
        if is_result := message["role"] == "tool":
            ending = "" if following in ("tool", "user") else f"\n{_AFTER_RESULTS}"
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>{ending}"}
        if after_result and message["role"] == "user":
            message = {**message, "content": f"{rewritten.pop()['content']}\n{message['content']}"}
        rewritten.append(message)
        after_result = is_result
    return rewritten
