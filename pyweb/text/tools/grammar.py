"""The grammar of a whole reply: any reasoning, and then an answer or calls."""

from collections.abc import Iterable

from pyweb.errors import BadArgument, Unsupported
from pyweb.text.grammar.derivatives import derivative, not_starting_with
from pyweb.text.grammar.rules import (
    EMPTY,
    SPACE,
    Rule,
    choice,
    literal,
    optional,
    repeat,
    sequence,
    text_until,
    text_without,
)
from pyweb.text.reasoning import ReasoningParser
from pyweb.text.structure import Structure
from pyweb.text.tools.definitions import Tool, ToolSet
from pyweb.text.tools.formats.base import CallFormat


def reply_rule(
    reasoning: ReasoningParser, structure: Structure | None, calling: tuple[CallFormat, ToolSet] | None
) -> Rule | None:
    """Combines the answer's structure, tool calls and reasoning. Returns None if nothing constrains the reply."""
    answer = structure.rule if structure else None
    if calling:
        format, tool_set = calling
        if tool_set.required:
            answer = _any_call(format, tool_set.required, several=False)
        elif answer is not None:
            call = _any_call(format, tool_set.tools.values(), several=True)
            more = repeat(sequence(literal(format.separator), call) if format.separator else call)
            answer = choice(answer, sequence(call, more) if format.parallel else call)
        elif tool_set.strict or any(tool.strict for tool in tool_set.tools.values()):
            answer = _text_and_calls(format, _any_call(format, tool_set.tools.values(), several=True))
    if answer is None:
        return None
    opening, closing = reasoning.marks
    if reasoning.part == "reasoning":
        return sequence(text_until(closing), SPACE, answer)
    # White space before an answer is dropped only after reasoning. It does no harm to JSON, but would to a regex.
    lead = SPACE if structure is None or structure.is_json else EMPTY
    if reasoning.part == "undecided":
        lead = choice(lead, sequence(SPACE, literal(opening), text_until(closing), SPACE))
    return sequence(lead, answer)


def _any_call(format: CallFormat, tools: Iterable[Tool], several: bool) -> Rule:
    rules = []
    for tool in tools:
        try:
            rules.append(format.entry(tool))
        except (BadArgument, Unsupported) as error:
            raise type(error)(f"in the tool {tool.name:.60}, {error}") from None
    return format.enclose(choice(*rules), several)


def _text_and_calls(format: CallFormat, call: Rule) -> Rule:
    """Free text in which a tag that opens a call must be followed by a valid one (xgrammar's structural tag)."""
    tags = format.opening_tags
    text_then_call = sequence(text_until(tags), derivative(call, tags[0].encode()))
    if format.parallel:
        return sequence(repeat(text_then_call), text_without(tags))
    # Text may not begin with white space either, which could hide an untagged call. `SPACE` has already allowed some.
    begins_freely = not_starting_with(choice(text_then_call, text_without(tags)), format.bare_start + b" \t\n\r")
    return optional(choice(call, begins_freely))
