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


def calling_model(family, format, folder, opening=""):
    """A tiny checkpoint whose template has that format, and ends a prompt with `opening`."""
    template = (
        "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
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
