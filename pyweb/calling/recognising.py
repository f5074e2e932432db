"""Finds a model's format by having its template write a call."""

import re
from collections.abc import Sequence
from typing import Any

from pyweb.calling.format import CallFormat, squeezed
from pyweb.calling.json_formats import PYTHON_TAG, Llama3, Qwen
from pyweb.calling.tagged_format import Qwen35
from pyweb.errors import BadArgument, Unsupported
from pyweb.text import reasoning
from pyweb.text.chat import ChatTemplate

FORMATS = (Qwen(), Qwen35(), Llama3())

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "Probes.", "parameters": _PARAMETERS}}
_CALL = {"id": "abcdef123", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
_QUESTION = {"role": "user", "content": "Why?"}
_ANSWER = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_OPTIONAL_MARKS = re.compile("|".join(map(re.escape, (*reasoning.TAGS, PYTHON_TAG))))
_WAY_OUT = "use a Qwen or Llama 3 model, or ask for JSON with schema="


def detect_format(template: ChatTemplate) -> CallFormat:
    def render(messages: Sequence[dict[str, Any]], **variables: Any) -> str:
        try:
            return _OPTIONAL_MARKS.sub("", squeezed(template.render(messages, tools=[_TOOL], **variables)))
        except BadArgument:  # it is the tool or the call that it refuses
            return ""

    prompt = render([_QUESTION])
    if "probe" not in prompt:
        raise Unsupported(f"this model's chat template has no place for tools; {_WAY_OUT}")
    _, _, opening_of_turn = prompt.rpartition(_QUESTION["content"])
    conversation = render([_QUESTION, _ANSWER], add_generation_prompt=False)
    for format in FORMATS:
        if opening_of_turn + format.example in conversation:
            return format
    raise Unsupported(f"this model's chat template writes tool calls in a format that pyweb cannot read; {_WAY_OUT}")
