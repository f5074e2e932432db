"""Validates messages in OpenAI's format, and rearranges them for chat templates that are strict about roles."""

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from pyweb.errors import BadArgument, Unsupported
from pyweb.text.limits import MAX_MESSAGES, check_count, check_nested_size

Message = Mapping[str, Any]

REASONING_KEYS = "reasoning_content", "thinking", "reasoning"
"""The names under which clients send an assistant's reasoning back."""
IMAGE_MARK = f"\ufffc{secrets.token_hex(16)}\ufffc"
"""Holds an image's place in a message's content until the chat template. No text can hold it by chance or design."""
# Templates silently leave out a role that they do not know, and few know "developer", OpenAI's new name for "system".
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_PARTS = "text", "input_text", "output_text"  # The last two are the Responses API's.


def as_messages(prompt: str | Sequence[Message]) -> list[dict[str, Any]]:
    """A validated copy of the messages, with each content a string and each tool call's arguments a dict.

    A plain string becomes one message from the user.
    """
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
        raise BadArgument(f"a prompt is a string or a list of messages, not {type(prompt).__name__}")
    if not prompt:
        raise BadArgument("the list of messages is empty; give at least one")
    check_count(len(prompt), MAX_MESSAGES, "messages")
    check_nested_size(list(prompt), "messages")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(prompt)]


def arrangements(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """The messages as they are, and then in forms that stricter and stricter templates accept. None loses text.

    Neighbours of one role are joined; then all system messages, at the start; then those and the first user's message.
    """
    yield messages
    *earlier, last = messages
    spoken = [*(each for each in earlier if each["role"] == "tool" or each["content"] or "tool_calls" in each), last]
    yield join_neighbours(spoken)
    system_first = sorted(spoken, key=lambda each: each["role"] != "system")
    yield join_neighbours(system_first)
    yield join_neighbours([{**each, "role": "user"} if each["role"] == "system" else each for each in system_first])


def join_neighbours(messages: Sequence[Message]) -> list[Message]:
    joined: list[Message] = []
    for role, run in groupby(messages, key=lambda each: each["role"]):
        neighbours = list(run)
        joined += neighbours if role == "tool" else [_joined(neighbours)]
    return joined


def _joined(run: Sequence[Message]) -> Message:
    message = {key: value for each in run for key, value in each.items()}
    for key in "content", *REASONING_KEYS:
        if texts := [each[key] for each in run if each.get(key) and isinstance(each[key], str)]:
            message[key] = "\n\n".join(texts)
    if "tool_calls" in message:
        message["tool_calls"] = [call for each in run for call in each.get("tool_calls", ())]
    return message


def _message(message: object, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise BadArgument(f"{where} must be a dict with a role and content, not {type(message).__name__}")
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls")
    if not isinstance(role, str) or role not in _ROLES:
        raise BadArgument(f"{where} has the role {role!r:.40}; use one of {', '.join(_ROLES)}")
    if calls is not None and not isinstance(calls, list | tuple):
        raise BadArgument(f"{where}.tool_calls must be a list, not {type(calls).__name__}")
    if calls and role != "assistant":
        raise BadArgument(f"{where} has tool calls, so its role must be assistant, not {role}")

    # Templates treat even an empty `tool_calls` as a call, so the key is kept only if there are some.
    checked = {key: value for key, value in message.items() if key != "tool_calls"}
    checked["role"] = _ROLES[role]
    # A model may say nothing and a tool may return nothing. Any other message without content has a misspelt key.
    if "content" not in message and role not in ("assistant", "tool"):
        raise BadArgument(f"{where} has no content; give it as a string or a list of text parts")
    checked["content"] = _text(content, f"{where}.content") or _text(message.get("refusal"), f"{where}.refusal")
    if isinstance(content, list | tuple) and (thoughts := [*filter(None, map(_thought, content))]):
        checked["reasoning_content"] = "".join(thoughts)
    if calls:
        checked["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return checked


def _text(content: object, where: str) -> str:
    if isinstance(content, str | None):
        return content or ""
    if not isinstance(content, list | tuple):
        raise BadArgument(f"{where} must be a string or a list of text parts, not {type(content).__name__}")
    return "".join(_part_text(part, f"{where}[{index}]") for index, part in enumerate(content))


def _part_text(part: object, where: str) -> str:
    match part:
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": kind, "text": str() | None as text} if kind in _TEXT_PARTS:
            return text or ""
        case _ if _thought(part) is not None:
            return ""
        case {"type": str(kind)} if kind not in _TEXT_PARTS:
            raise Unsupported(
                f"{where} has the type {kind!r:.40}, but a prompt holds only text and images; leave it out"
            )
    raise BadArgument(f'{where} must look like {{"type": "text", "text": "..."}}')


def _thought(part: object) -> str | None:
    """The text of a part that holds reasoning, which templates want beside the content."""
    match part:
        case {"type": "thinking", "thinking": str(text)}:
            return text
    return None


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str()} as function}:
            arguments = _arguments(function.get("arguments"), where)
            return {**call, "type": "function", "function": {**function, "arguments": arguments}}
    raise BadArgument(f'{where} must look like {{"function": {{"name": "...", "arguments": {{...}}}}}}')


def _arguments(arguments: object, where: str) -> dict[str, Any]:
    """Parses the JSON text that OpenAI's clients send, which a template would otherwise quote a second time."""
    problem = f"the arguments of {where} must be a dict, or a JSON object in a string"
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise BadArgument(f"{problem} ({error})") from None
    if not isinstance(arguments, Mapping | None):
        raise BadArgument(f"{problem}, not {type(arguments).__name__}")
    return dict(arguments or {})
