"""Tools, and the smallest chat templates that write each format."""

from pyweb.text.tools.definitions import as_tool_set
from pyweb.text.tools.parser import ToolCallParser
from tests.support import altered

_CALLS = {
    "qwen": '<tool_call>\n{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}\n</tool_call>',
    "qwen3_5": "<tool_call>\n<function={{ call.name }}>\n{% for key, value in call.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>",
    "llama3": '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}',
    "mistral": "[TOOL_CALLS]{{ call.name }}[ARGS]{{ call.arguments | tojson }}",
    "gemma4": "<|tool_call>call:{{ call.name }}{ {{- '' }}{% for key, value in call.arguments.items() %}"
    '{{ key }}:<|"|>{{ value }}<|"|>{% endfor %}}<tool_call|>',
    "lfm": "<|tool_call_start|>[{{ call.name }}({% for key, value in call.arguments.items() %}"
    "{{ key }}='{{ value }}'{% endfor %})]<|tool_call_end|>",
    "unknown": "CALL {{ call.name }}",
}
_NAMES = "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
# These have the habits of the published ones: which roles and fields they leave out, and which ids they refuse.
ARRAY_TEMPLATES = {
    "granite3": _NAMES + "Use <|tool_call|>.{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}",
    "granite3_0": _NAMES + "{% for m in messages if m.role in ['user', 'assistant', 'tool_response', 'calls'] %}"
    "<{{ m.role }}>{{ '<|tool_call|>' if m.role == 'calls' }}{{ m.content }}{% endfor %}",
    "mistral7b": _NAMES + "{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'tool' %}<tool {{ m.tool_call_id }}>"
    "{{ raise_exception('Bad id.') if m.tool_call_id | length != 9 }}{% else %}<{{ m.role }}>{% endif %}"
    "{{ m.content }}{% if m.tool_calls %}[TOOL_CALLS] [{% for call in m.tool_calls %}"
    '{{ (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}{{ "]" if loop.last else ", " }}'
    "{% endfor %}{% endif %}{% endfor %}",
    "phi4_mini": "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{{ '<|tool|>' + m.tools if m.tools }}{% endfor %}",
}


def calling_model(family, format, folder, opening=""):
    """A tiny checkpoint whose template has that format, and ends a prompt with `opening`."""
    template = ARRAY_TEMPLATES.get(format) or (
        _NAMES + "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
        f"{{% for call in message.tool_calls | map(attribute='function') %}}{_CALLS[format]}{{% endfor %}}"
        "<|im_end|>\n{% endfor %}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    )
    (altered(family, folder) / "chat_template.jinja").write_text(template)
    return folder


def tool(name, required=(), /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def split(format, tools, pieces, constrained=False, cut_off=False, among_text=False):
    """The text, and each call's name and arguments."""
    parser = ToolCallParser(format, as_tool_set(tools, None), constrained, among_text or not constrained)
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.flush(cut_off)
    calls = [(part.name, part.arguments) for part in parts if not isinstance(part, str)]
    return "".join(part for part in parts if isinstance(part, str)), calls
