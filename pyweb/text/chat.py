"""Renders messages with the model's chat template as Transformers does."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from pyweb.errors import BadArgument, Error, Unsupported
from pyweb.text.messages import IMAGE_MARK, REASONING_KEYS, Message, arrangements
from pyweb.text.sandbox import Sandbox, bounded_join
from pyweb.text.tokenizer import named_tokens

RAW_ADVICE = "format the prompt yourself and pass raw=True"
# The time limit of a render. Most take a millisecond, but some templates rescan the conversation for each message.
RENDER_SECONDS = 1.0
_SECONDS_PER_MESSAGE = 0.02
_MAX_INDENT = 64
_END_OF_CONTENT = "PYWEB_END_OF_CONTENT \t"  # its white space shows whether the template trims a message
THINKING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's name, which most have taken up, and DeepSeek's


class ChatTemplate:
    """A model's chat template: `source` is `chat_template.jinja`, or None to use the one in `tokenizer_config`.

    Nothing is compiled until it is rendered, so a model whose template is missing or broken still takes raw prompts.
    `wants_parts` says that it reads a message's content only as a list of parts, and would drop a string.
    """

    def __init__(self, source: str | None, tokenizer_config: Mapping[str, Any], wants_parts: bool = False) -> None:
        self._wants_parts = wants_parts
        self._sources = _by_name(tokenizer_config.get("chat_template") if source is None else source)
        self._compiled: dict[str, Template] = {}
        self._defaults = dict(named_tokens(tokenizer_config), tools=None, documents=None, add_generation_prompt=True)
        self._sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self._sandbox.filters["tojson"] = _tojson
        self._sandbox.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self._sources.values())

    def render(self, messages: Sequence[Message], /, *, thinking: bool | None = None, **variables: Any) -> str:
        """The prompt for the assistant's next turn. It has its special tokens already: encode it without adding any.

        `thinking` turns reasoning on or off where the template has such a switch; None leaves its default.
        """
        if thinking is not None:
            if not isinstance(thinking, bool):
                raise BadArgument(f"thinking must be True, False or None, not {thinking!r:.60}")
            variables |= dict.fromkeys(THINKING_SWITCHES, thinking)
        name = "tool_use" if variables.get("tools") is not None and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise Unsupported(f"this model has no chat template; {RAW_ADVICE}, or use an instruction-tuned model")
        try:
            shown = [_with_parts(_template_message(message), self._wants_parts) for message in messages]
            variables = _json_copy({**variables, "messages": shown})
        except RecursionError:
            raise BadArgument(
                "the messages or tools are nested too deeply, or contain themselves; flatten them"
            ) from None

        try:
            if name not in self._compiled:
                self._compiled[name] = self._sandbox.load(self._sources[name])
            seconds = RENDER_SECONDS + _SECONDS_PER_MESSAGE * len(messages)
            return self._sandbox.run(self._compiled[name], self._defaults | variables, seconds=seconds)
        except Error:
            raise
        except SecurityError as error:
            raise Unsupported(f"the model's chat template was stopped ({_quoted(error)}); {RAW_ADVICE}") from error
        except Exception as error:  # a template is a program, and can fail in any of Python's ways
            cause = f"{type(error).__name__}: {_quoted(error)}"
            raise Unsupported(f"the model's chat template failed ({cause}); {RAW_ADVICE}") from error

    def render_fitted(self, messages: Sequence[Message], /, **variables: Any) -> str:
        """Like `render`, but joins messages where the template would refuse their roles, or drop a system message."""
        for arranged in arrangements(messages):
            try:
                text = self.render(arranged, **variables)
            except BadArgument as error:
                refusal = error
                continue
            if all(each["content"].strip() in text for each in arranged[1:] if each["role"] == "system"):
                return text
        raise refusal

    def render_unfinished(self, messages: Sequence[Message], /, **variables: Any) -> str:
        """The prompt up to the end of the last message's content, as with Transformers' `continue_final_message`."""
        *earlier, last = messages
        marked = {**last, "content": last["content"] + _END_OF_CONTENT}
        text = self.render_fitted([*earlier, marked], **variables | {"add_generation_prompt": False})
        before, found, after = text.rpartition(_END_OF_CONTENT.rstrip())
        if not found:
            raise Unsupported(
                f"the model's chat template drops the message that continue_message would go on from; {RAW_ADVICE}"
            )
        return before if (found + after).startswith(_END_OF_CONTENT) else before.rstrip()


def _by_name(template: object) -> dict[str, str]:
    """Template sources by name. A tokenizer's config holds one template, or a list of named ones."""
    sources = {}
    for entry in template if isinstance(template, list) else [{"name": "default", "template": template}]:
        match entry:
            case {"name": str(name), "template": str(source)} if source:
                sources[name] = source
    return sources


def _template_message(message: Message) -> dict[str, Any]:
    """The message without its None values, and with any reasoning under both keys that templates look for."""
    message = {key: value for key, value in message.items() if value is not None}
    if not (given := [message[key] for key in REASONING_KEYS if key in message]):
        return message
    reasoning = next(filter(None, given), given[0])
    return {**message, "thinking": message.get("thinking") or reasoning, "reasoning_content": reasoning}


def _with_parts(message: dict[str, Any], always: bool) -> dict[str, Any]:
    """If the content has images, it becomes a list of parts, as Transformers' processors give it to a template."""
    content = message.get("content")
    if not (isinstance(content, str) and (always or IMAGE_MARK in content)):
        return message
    parts: list[dict[str, str]] = []
    for index, text in enumerate(content.split(IMAGE_MARK)):
        parts += [{"type": "image"}] if index else []
        parts += [{"type": "text", "text": text}] if text or not content else []
    return message | {"content": parts}


def _json_copy(value: Any) -> Any:
    """A copy made of JSON's types alone, since a template may call the methods of whatever it is given."""
    match value:
        case None | bool():
            return value
        case str():
            return str.__str__(value)  # `str(value)` would give an enum member's name
        case int():
            return int(value)
        case float():
            return float(value)
        case Mapping():
            return {_json_copy(key): _json_copy(item) for key, item in value.items()}
        case list():
            return [_json_copy(item) for item in value]
        case tuple():
            return tuple(_json_copy(item) for item in value)
    raise BadArgument(f"messages and tools may hold only what JSON can, not {type(value).__name__}; convert it first")


def _quoted(message: object) -> str:
    """Text from a template, made safe for an error message: short, on one line and with no terminal escapes."""
    return repr(str(message)[:300])


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's declaration)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Replaces Jinja's `tojson`, which sorts keys and escapes for HTML, unlike the text that models were trained on."""
    if max(indent if isinstance(indent, int) else len(indent or ""), *map(len, separators or ()), 0) > _MAX_INDENT:
        raise SecurityError(f"it indents JSON by more than {_MAX_INDENT}")
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return bounded_join(encoder.iterencode(value))


def _raise_exception(message: object) -> NoReturn:
    raise BadArgument(f"the model's chat template refuses these messages ({_quoted(message)}); change them to suit it")


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
