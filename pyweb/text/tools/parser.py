"""Separates the tool calls in a streamed answer from its text."""

import secrets
from collections.abc import Iterator

from pyweb.results import ToolCall
from pyweb.text.grammar.derivatives import accepts
from pyweb.text.tools.definitions import ToolSet
from pyweb.text.tools.formats.base import Call, CallFormat, without_space


class ToolCallParser:
    """Gives the same text and calls however the answer is cut into pieces.

    Text that opens like a call is held back until it closes, and is then a call or, if malformed, text after all.
    White space before a call, and after the last, is dropped. `constrained` says that a grammar enforces the calls.
    Unless calls may come `among_text`, the answer is all calls or all text, and the text may quote a call.
    """

    def __init__(self, format: CallFormat, tool_set: ToolSet, constrained: bool, among_text: bool) -> None:
        self._among_text = among_text
        self._format, self._tool_set, self._constrained = format, tool_set, constrained
        self._openings = format.openings(tool_set.tools)
        self._held = ""
        self._after_text = self._after_call = self._in_call = False

    def push(self, text: str) -> list[str | ToolCall]:
        """The text and calls that nothing later can change."""
        self._held += text
        if self._in_call and self._format.last_character not in text:
            return []  # parsing now would reread a long call for each of its tokens
        return [part for part in self._take(ended=False) if part]

    def flush(self, cut_off: bool) -> list[str | ToolCall]:
        """Ends the answer. If it was `cut_off`, what may be the start of a call is dropped."""
        parts = list(self._take(ended=not cut_off))
        held, self._held = self._held, ""
        if not (cut_off if held.strip() else self._after_call):
            parts.append(held)
        return [part for part in parts if part]

    def for_reasoning(self) -> "ReasoningCallParser":
        return ReasoningCallParser(self._format, self._tool_set, self._constrained, among_text=True)

    def _take(self, ended: bool) -> Iterator[str | ToolCall]:
        while True:
            start, self._in_call = (0, True) if self._in_call else self._find_opening()
            yield self._take_text(len(self._held[:start].rstrip()))
            if not self._in_call:
                return
            rest = self._held.lstrip()
            length = self._format.length(rest, self._constrained)
            if length is None and not ended:
                return
            written, self._in_call = rest[:length], False
            end = len(self._held) - len(rest) + len(written)
            yield from self._take_calls(calls, end) if (calls := self._read(written)) else [self._take_text(end)]

    def _read(self, written: str) -> list[Call]:
        return self._format.read(written, self._tool_set.tools, self._constrained)

    def _take_calls(self, calls: list[Call], length: int) -> list[ToolCall]:
        self._held, self._after_call = self._held[length:], True
        return [ToolCall(f"call_{secrets.token_hex(12)}", *call) for call in calls]

    def _take_text(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        if text:
            self._after_text, self._after_call = True, False
        return text

    def _find_opening(self) -> tuple[int, bool]:
        """The index at which a call opens or may yet open, and whether its opening is complete."""
        tags = self._format.opening_tags
        first = len(self._held) - len(self._held.lstrip())
        for start in range(first, len(self._held)):
            leads = start == first and not self._after_text
            if not (leads or self._among_text):
                break
            # White space may come between the parts of an opening, but not inside its tag.
            begun = tuple(tag for tag in tags if tag.startswith(self._held[start : start + len(tag)]))
            openings = [each for each in self._openings if (each.startswith(begun) if each.startswith(tags) else leads)]
            if openings:
                written = without_space(self._held[start:])
                if written.startswith(tuple(openings)):
                    return start, True
                if any(opening.startswith(written) for opening in openings):
                    return start, False
        return len(self._held), False


class ReasoningCallParser(ToolCallParser):
    """Finds the calls that a model writes while it is still reasoning, as Qwen3.5 does.

    If an answer follows, they were drafts and are part of the reasoning. If none does, the last of them are the reply.
    So `push` gives only text, and holds back the text of the latest calls until more reasoning comes.
    """

    _calls: tuple[ToolCall, ...] = ()
    _written = ""

    def end(self, unanswered: bool) -> list[str | ToolCall]:
        """Ends the reasoning. `unanswered` says that the model has ended its turn with no answer."""
        parts = list(self._take(ended=True))
        if unanswered:
            parts += self._take_text(len(self._held.rstrip())), *self._calls
        else:
            parts += self._written, self._held
        return [part for part in parts if part]

    def _read(self, written: str) -> list[Call]:
        """No grammar holds in the reasoning, so where one was promised, a call must be checked against it here."""
        tools = self._tool_set.tools
        if self._constrained and not any(accepts(self._format.rule(tool), written) for tool in tools.values()):
            return []
        return super()._read(written)

    def _take_calls(self, calls: list[Call], length: int) -> list[ToolCall]:
        earlier = self._calls if self._written else ()
        self._written += self._held[:length]
        self._calls = (*earlier, *super()._take_calls(calls, length))
        return []

    def _take_text(self, length: int) -> str:
        if text := super()._take_text(length):
            text, self._written = self._written + text, ""
        return text
