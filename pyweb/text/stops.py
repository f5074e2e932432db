"""Where a reply ends: at one of the model's end tokens, or at one of the caller's stop strings."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from pyweb.errors import BadArgument, LoadError
from pyweb.text.limits import MAX_STOP_CHARACTERS, MAX_STOPS, check_count
from pyweb.text.tokenizer import Tokenizer, named_tokens


class StopStrings:
    """Passes streamed text on until a stop string is complete, even one that spans several pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        stops = [stops] if isinstance(stops, str) else stops
        if not isinstance(stops, Sequence) or not all(isinstance(stop, str) and stop for stop in stops):
            raise BadArgument("stop must be a string or a list of strings, none of them empty")
        check_count(len(stops), MAX_STOPS, "stop strings")
        check_count(max(map(len, stops), default=0), MAX_STOP_CHARACTERS, "characters in a stop string")
        self._stops = sorted(stops)
        self._held = ""
        self.matched = False

    def push(self, text: str) -> str:
        """The text that can no longer turn out to be part of a stop string."""
        if self.matched:
            return ""
        if not self._stops:
            return text
        text = self._held + text
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.matched, self._held = True, ""
            _, start = min(matches)
            return text[:start]
        safe = next((start for start in range(len(text)) if self._could_become_a_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Ends the text, and returns the start of a stop string that was never completed."""
        held, self._held = self._held, ""
        return held

    def tokens_within(self, tokens: Mapping[int, str]) -> dict[int, str]:
        """Those of the tokens, by id, whose text is a stop string or is within one."""
        joined = "\0".join(self._stops)
        return {token_id: text for token_id, text in tokens.items() if text in joined}

    def __contains__(self, text: str) -> bool:
        return text in self._stops

    def _could_become_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)  # the stops that begin with `text` sort right after it
        return index < len(self._stops) and self._stops[index].startswith(text)


def end_token_ids(
    config: Mapping[str, Any],
    generation_config: Mapping[str, Any],
    tokenizer_config: Mapping[str, Any],
    tokenizer: Tokenizer,
) -> frozenset[int]:
    """The union of the EOS and end-of-turn tokens in a model's files, which often disagree."""
    ids: list[int | None] = [
        *_listed_ids(config, "config.json"),
        *_listed_ids(config.get("text_config") or {}, "config.json"),
        *_listed_ids(generation_config, "generation_config.json"),
    ]
    named = named_tokens(tokenizer_config)
    ids += [tokenizer.token_id(named[name]) for name in ("eos_token", "eot_token") if name in named]
    # A token that the tokenizer lacks is never generated.
    return frozenset(token_id for token_id in ids if token_id is not None and 0 <= token_id < tokenizer.size)


def message_ends(tokens: Sequence[int], end_tokens: frozenset[int], tokenizer: Tokenizer) -> list[int]:
    """The index in a prompt just past each end-of-turn token, and past the line break that may follow it."""
    ends = [i + 1 for i, token in enumerate(tokens) if token in end_tokens]
    return [end + tokenizer.decode(tokens[end : end + 1]).isspace() for end in ends]


def _listed_ids(config: Mapping[str, Any], file: str) -> list[int]:
    value = config.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token_id) is int for token_id in ids):
        raise LoadError(f"eos_token_id in {file} is {value!r:.80}; make it a token id or a list of them")
    return ids
