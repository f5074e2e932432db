"""Turns generated tokens into the events of a reply."""

from collections.abc import Iterable

from pyweb.results import Event, ToolCall
from pyweb.text.detokenizer import Detokenizer
from pyweb.text.reasoning import ReasoningParser
from pyweb.text.stops import StopStrings
from pyweb.text.tools.parser import ToolCallParser


class OutputParser:
    """Detokenizes, separates reasoning and tool calls from the text, and watches the text for stop strings."""

    def __init__(
        self, detokenizer: Detokenizer, reasoning: ReasoningParser, calls: ToolCallParser | None, stops: StopStrings
    ) -> None:
        self._detokenizer, self._reasoning, self._calls, self._stops = detokenizer, reasoning, calls, stops
        self.called = False

    @property
    def stopped(self) -> bool:
        return self._stops.matched

    def push(self, token: int) -> list[Event]:
        return self._events(*self._reasoning.push(self._detokenizer.push(token)))

    def flush(self, cut_off: bool) -> list[Event]:
        """Ends the reply and returns what was held back. If the reply was `cut_off`, an unfinished call is dropped."""
        events = self._events(*self._reasoning.push(self._detokenizer.flush())) + self._events(*self._reasoning.flush())
        if self._calls:
            events += self._answer_events(self._calls.flush(cut_off))
        return events + _text_event(self._stops.flush())

    def _events(self, reasoning: str, answer: str) -> list[Event]:
        events = [Event("reasoning", reasoning)] if reasoning else []
        if answer:
            events += self._answer_events(self._calls.push(answer) if self._calls else [answer])
        return events

    def _answer_events(self, parts: Iterable[str | ToolCall]) -> list[Event]:
        events = []
        for part in parts:
            if isinstance(part, str):
                events += _text_event(self._stops.push(part))
            elif not self.stopped:
                events += [*_text_event(self._stops.flush()), Event("tool_call", "", part)]
                self.called = True
        return events


def _text_event(text: str) -> list[Event]:
    return [Event("text", text)] if text else []
