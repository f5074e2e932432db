"""Whisper's special tokens: the prompt that sets its language and task, and the timestamps around its segments."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pyweb.errors import BadArgument, LoadError, Unsupported, about
from pyweb.text.tokenizer import Tokenizer
from pyweb.weights.pack import Pack

_MULTILINGUAL_VOCABULARY = 51_865
_MAX_PROMPT_CHARACTERS = 100_000


class Span(NamedTuple):
    """A segment of one window. Its times count timestamps, and its end is None if the model gave none."""

    start: int
    end: int | None
    tokens: list[int]


class SpeechTokens:
    def __init__(self, pack: Pack, tokenizer: Tokenizer, vocabulary: int) -> None:
        def special(name: str) -> int:
            token = tokenizer.token_id(f"<|{name}|>")
            if token is None or token >= vocabulary - 1:
                raise LoadError(
                    f"{pack.name} has no token <|{name}|>; use the tokenizer that Whisper was published with"
                )
            return token

        self._name, self._tokenizer, settings = pack.name, tokenizer, pack.config | pack.generation_config
        self.start, self.end, untimed = map(special, ("startoftranscript", "endoftext", "notimestamps"))
        self._previous, self.no_speech, self.first_time = special("startofprev"), untimed - 1, untimed + 1
        self._tasks = {False: special("transcribe"), True: special("translate")}
        self.languages: dict[str, int] = {}
        """The token of each language's code. A model for English alone has none."""
        if settings.get("is_multilingual", vocabulary >= _MULTILINGUAL_VOCABULARY):
            tokens = range(self.start + 1, min(self._tasks.values()))
            self.languages = {tokenizer.decode([token]).strip("<|>"): token for token in tokens}
        suppressed = settings.get("suppress_tokens") or []
        if not (isinstance(suppressed, list) and all(type(token) is int for token in suppressed)):
            raise LoadError(f"the suppress_tokens of {pack.name} are not a list of token ids; correct them")
        self.suppressed = [untimed, *(token for token in suppressed if 0 <= token < vocabulary)]

    def checked_language(self, language: object, translate: object) -> str | None:
        """The code of a language such as "de" or "pt-BR", or None if it is to be detected."""
        if not isinstance(translate, bool):
            raise BadArgument(f"translate must be True or False, not {translate!r:.60}")
        if translate and not self.languages:
            with about("model"):
                raise Unsupported(f"{self._name} knows only English, so it cannot translate; use a multilingual model")
        if language is None:
            return None if self.languages else "en"
        code, known = str(language).lower().replace("_", "-").partition("-")[0], self.languages or ["en"]
        if code not in known:
            with about("language"):
                raise BadArgument(
                    f"{self._name} has no language {language!r:.60}; use one of {', '.join(sorted(known))}"
                )
        return code

    def previous_text(self, prompt: object, most: int) -> list[int]:
        """A caller's prompt as the text that came before a window. Whisper reads only its end, in `most` tokens."""
        if prompt is None:
            return []
        if not isinstance(prompt, str) or len(prompt) > _MAX_PROMPT_CHARACTERS:
            raise BadArgument(
                f"prompt must be text of at most {_MAX_PROMPT_CHARACTERS:,} characters, not {prompt!r:.60}"
            )
        # Cutting every "<|" in two keeps the name of a special token as text.
        pieces = re.split(r"(?<=<)(?=\|)", f" {prompt.strip()}")
        tokens = [token for piece in pieces for token in self._tokenizer.encode(piece, add_special_tokens=False)]
        return [self._previous, *tokens[1 - most :]] if prompt.strip() else []

    def prompt(self, language: str, translate: bool) -> list[int]:
        return [self.start, self.languages[language], self._tasks[translate]] if self.languages else [self.start]

    def spans(self, tokens: Sequence[int]) -> tuple[list[Span], int | None]:
        """A window's segments, and the time to go on from if decoding broke off. An unfinished segment is left out."""
        spans: list[Span] = []
        for token in tokens:
            if token < self.end:
                spans[-1].tokens.append(token)
            elif token >= self.first_time and spans and spans[-1].end is None:
                spans[-1] = spans[-1]._replace(end=token - self.first_time)
            elif token >= self.first_time:
                spans.append(Span(token - self.first_time, None, []))
        if len(spans) > 1 and spans[-1].end is None:
            return spans[:-1], spans[-2].end
        return spans, None if tokens[-1] == self.end else spans[-1].end
