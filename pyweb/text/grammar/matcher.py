"""Leads a reply through a rule, token by token."""

import codecs
from collections import deque
from collections.abc import Collection, Sequence
from functools import cached_property

from pyweb.errors import BadArgument
from pyweb.text.grammar.masks import Masks, Spellings
from pyweb.text.grammar.parser import after, forced_text, in_open_text
from pyweb.text.grammar.rules import EMPTY, NOTHING, Rule
from pyweb.text.tokenizer import Tokenizer, token_bytes

MOST_HELD_BYTES = 64 << 20
MOST_RULES = 64
"""Past either, all masks are forgotten. The second bounds the schemas that they keep alive."""

CONTEXT_TOKENS = 4
LONGEST_FORCED_BYTES = 512
"""A longer run is taken in pieces."""


class GrammarCompiler:
    """A model's vocabulary, and the masks worked out for it so far.

    The special tokens in `shown` count as their text. The others are never allowed, but for `end_tokens` at the end.
    """

    def __init__(
        self, tokenizer: Tokenizer, end_tokens: frozenset[int], vocabulary: int, shown: Collection[str]
    ) -> None:
        self.end_tokens = end_tokens
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._shown = shown
        self._rules: set[Rule] = set()

    def matcher(self, rule: Rule, prompt_tokens: Sequence[int]) -> "GrammarMatcher":
        if rule is NOTHING:
            raise BadArgument("no reply can meet these constraints; loosen them")
        if rule not in self._rules and len(self._rules) >= MOST_RULES:
            self._rules.clear()
            self.masks.forget()
        self._rules.add(rule)
        return GrammarMatcher(self, rule, prompt_tokens)

    @cached_property
    def spellings(self) -> Spellings:
        tokens = token_bytes(self._tokenizer, self._shown)[: self._vocabulary]
        return Spellings([b"" if token in self.end_tokens else text for token, text in enumerate(tokens)])

    @cached_property
    def masks(self) -> Masks:
        return Masks(self.spellings, self.end_tokens, self._vocabulary)

    def split(self, text: bytes, context: Sequence[int]) -> list[int]:
        """The tokens that the model is used to for `text` after `context`; none if it is not used to a cut there."""
        before = b""
        for token in context:
            before = before + self.spellings[token] if self.spellings[token] else b""
        # The context may begin inside a character, and the text may end inside one.
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        whole = decoder.decode(before + text)
        text = text[: max(len(text) - len(decoder.getstate()[0]), 0)]
        found: list[int] = []
        for token in reversed(self._tokenizer.encode(whole, add_special_tokens=False)):
            if not ((spelt := self.spellings[token]) and text.endswith(spelt)):
                break
            text = text.removesuffix(spelt)
            found.append(token)
        return [] if text else found[::-1]


class GrammarMatcher:
    """Where one reply stands in its rule."""

    def __init__(self, grammars: GrammarCompiler, rule: Rule, prompt_tokens: Sequence[int]) -> None:
        self._grammars = grammars
        self._spellings = grammars.spellings
        self._rest = rule
        self._context = deque(prompt_tokens[-CONTEXT_TOKENS:], CONTEXT_TOKENS)
        self._forced = self._find_forced()

    @property
    def complete(self) -> bool:
        """Whether the text may end here."""
        return self._rest.may_be_empty

    @property
    def finished(self) -> bool:
        """Whether it must."""
        return self.complete and not self._rest.first_bytes

    @property
    def unconstrained(self) -> bool:
        """Inside free text that has no upper bound, where the mask will likely stay as it is."""
        return in_open_text(self._rest)

    def mask(self) -> bytes:
        """Little-endian u32 words, in which bit t says that token t may come next. Equal masks are one object."""
        masks = self._grammars.masks
        if masks.held_bytes > MOST_HELD_BYTES:
            masks.forget()
        return masks.of(self._rest)

    def forced(self) -> int | None:
        """The next token, where the rule leaves no choice of text."""
        return self._forced[0] if self._forced else None

    def push(self, token: int) -> None:
        if text := self._spellings[token]:
            rest = after(self._rest, text)
        else:
            rest = EMPTY if self.complete and token in self._grammars.end_tokens else NOTHING
        if rest is NOTHING:
            raise BadArgument(f"token {token} may not come next; choose one that the mask allows")
        self._rest = rest
        self._context.append(token)
        if not (self._forced and self._forced.popleft() == token and self._forced):
            self._forced = self._find_forced()

    def _find_forced(self) -> deque[int]:
        text = forced_text(self._rest, LONGEST_FORCED_BYTES)
        # The last token is left to the model, since it may merge with what follows.
        return deque(self._grammars.split(text, self._context)[:-1] if len(text) > 1 else [])
