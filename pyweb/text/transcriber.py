"""From generated tokens to the events of a reply."""

from collections.abc import Sequence

from pyweb.results import Event
from pyweb.text.detokenizer import Detokenizer
from pyweb.text.reasoning import TAGS, ReasoningSplitter
from pyweb.text.stops import StopStrings
from pyweb.text.tokenizer import Tokenizer


class Transcriber:
    """Detokenizes, parts the reasoning from the answer, and watches the answer for stop strings."""

    def __init__(self, tokenizer: Tokenizer, prompt: str, reasons: bool, stop: str | Sequence[str] | None) -> None:
        self._detokenizer = Detokenizer(tokenizer, shown=TAGS if reasons else ())
        self._reasoning = ReasoningSplitter(prompt, reasons)
        self._stops = StopStrings(() if stop is None else stop)

    @property
    def stopped(self) -> bool:
        return self._stops.matched

    def push(self, token: int) -> list[Event]:
        return self._events(*self._reasoning.push(self._detokenizer.push(token)))

    def flush(self) -> list[Event]:
        """Ends the reply, and returns all that was held back."""
        events = self._events(*self._reasoning.push(self._detokenizer.flush())) + self._events(*self._reasoning.flush())
        return events + ([Event("text", held)] if (held := self._stops.flush()) else [])

    def _events(self, reasoning: str, answer: str) -> list[Event]:
        return [
            event for event in (Event("reasoning", reasoning), Event("text", self._stops.push(answer))) if event.text
        ]
