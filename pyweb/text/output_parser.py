"""Turns generated tokens into the events of a reply."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Literal

from pyweb.results import Event, ToolCall
from pyweb.text.detokenizer import Detokenizer
from pyweb.text.reasoning import ReasoningParser
from pyweb.text.stops import StopStrings
from pyweb.text.tools.parser import ToolCallParser


class OutputParser:
    """Detokenizes, separates reasoning and tool calls from the text, and watches the text for stop strings.

    `stop_tokens` are the special tokens that occur in stop strings, by id, which the detokenizer must show. One that is
    a whole stop string ends the reply as an end token does. The others are text only for matching the stop strings.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        reasoning: ReasoningParser,
        calls: ToolCallParser | None,
        stops: StopStrings,
        stop_tokens: Mapping[int, str],
    ) -> None:
        self._detokenizer, self._reasoning, self._calls, self._stops = detokenizer, reasoning, calls, stops
        self._stop_tokens = stop_tokens
        self._early_calls = calls.for_reasoning() if calls else None
        self._to_hide: deque[str] = deque()
        self._at_stop_token = self.called = False

    @property
    def stopped(self) -> bool:
        return self._stops.matched or self._at_stop_token

    def push(self, token: int) -> list[Event]:
        if (special := self._stop_tokens.get(token)) is not None:
            if special in self._stops:
                self._at_stop_token = True
                return []
            self._to_hide.append(special)
        return self._events(*self._reasoning.push(self._detokenizer.push(token)))

    def flush(self, cut_off: bool) -> list[Event]:
        """Ends the reply and returns what was held back. If the reply was `cut_off`, an unfinished call is dropped."""
        events = self._events(*self._reasoning.push(self._detokenizer.flush())) + self._events(*self._reasoning.flush())
        cut_off = cut_off and not self._at_stop_token
        events += self._end_reasoning(unanswered=not cut_off)
        if self._calls:
            events += self._answer_events(self._calls.flush(cut_off))
        return events + self._event("text", self._stops.flush())

    def _events(self, reasoning: str, answer: str) -> list[Event]:
        events = self._reasoning_events(self._early_calls.push(reasoning) if self._early_calls else [reasoning])
        if answer:
            events += self._end_reasoning(unanswered=False)
            events += self._answer_events(self._calls.push(answer) if self._calls else [answer])
        return events

    def _end_reasoning(self, unanswered: bool) -> list[Event]:
        parser, self._early_calls = self._early_calls, None
        return self._reasoning_events(parser.end(unanswered)) if parser else []

    def _reasoning_events(self, parts: Iterable[str | ToolCall]) -> list[Event]:
        events = []
        for part in parts:
            events += self._event("reasoning", part) if isinstance(part, str) else self._answer_events([part])
        return events

    def _answer_events(self, parts: Iterable[str | ToolCall]) -> list[Event]:
        events = []
        for part in parts:
            if isinstance(part, str):
                events += self._event("text", self._stops.push(part))
            elif not self._stops.matched:
                events += [*self._event("text", self._stops.flush()), Event("tool_call", "", part)]
                self.called = True
        return events

    def _event(self, kind: Literal["text", "reasoning"], text: str) -> list[Event]:
        while self._to_hide and self._to_hide[0] in text:
            text = text.replace(self._to_hide.popleft(), "", 1)
        return [Event(kind, text)] if text else []
