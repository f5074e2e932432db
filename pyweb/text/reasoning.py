"""Separates a model's reasoning, which it writes between marks such as `<think>` and `</think>`, from its answer."""

from typing import Literal, NamedTuple

from pyweb.text.chat import ChatTemplate
from pyweb.text.tokenizer import Tokenizer

ANSWER_OPEN, ANSWER_CLOSE = "<answer>", "</answer>"

Part = Literal["undecided", "reasoning", "answer"]


class Marks(NamedTuple):
    """What a model writes around its reasoning."""

    open: str
    close: str

    @property
    def tags(self) -> tuple[str, str]:
        """The parts that a vocabulary may have as special tokens."""
        return self.open[: self.open.index(">") + 1], self.close


THINK = Marks("<think>", "</think>")
CHANNEL = Marks("<|channel>thought", "<channel|>")
"""Gemma 4's."""


def marks_of(template: ChatTemplate, tokenizer: Tokenizer) -> Marks | None:
    """None for a model that cannot reason."""
    for marks in CHANNEL, THINK:
        if any(template.mentions(tag) or tokenizer.token_id(tag) is not None for tag in marks.tags):
            return marks
    return None


def tags_answers(template: ChatTemplate) -> bool:
    """Whether the model wraps its answers in `<answer>` tags that are no part of them, as HunYuan does.

    Such a template quotes the tag, to strip it from earlier answers. A prompt that merely asks for it does not.
    """
    return template.mentions(f"'{ANSWER_OPEN}'")


class ReasoningParser:
    """Splits streamed text into reasoning and answer, and drops the white space around the tags.

    Reasoning can only come first: in an answer the tags are plain text. The chat template may already have ended
    `prompt_text` with either tag. With no `marks`, all of the text is answer. `continued` is the start of the
    reply, where the caller wrote one: the rest goes on in the same part, and keeps its leading space.
    """

    def __init__(self, prompt_text: str, marks: Marks | None, continued: str = "") -> None:
        self.marks = marks or THINK
        self.part: Part = "undecided" if marks else "answer"
        self._after_tag = marks is not None and prompt_text.rstrip().endswith(marks)
        if marks and continued.strip():
            is_open = continued.lstrip().startswith(self.marks.open) and self.marks.close not in continued
            self.part, self._after_tag = "reasoning" if is_open else "answer", False
        elif self._after_tag:
            self.part = "reasoning" if prompt_text.rstrip().endswith(self.marks.open) else "answer"
        self._held = ""

    def push(self, text: str) -> tuple[str, str]:
        """The reasoning and the answer that no later text can change; either may be empty."""
        if self.part == "answer" and not self._after_tag:
            return "", text
        self._held += text
        if self.part == "undecided":
            self._decide()
        reasoning = self._take_reasoning() if self.part == "reasoning" else ""
        if self.part != "answer":
            return reasoning, ""
        self._drop_space_after_tag()
        answer, self._held = self._held, ""
        return reasoning, answer

    def flush(self) -> tuple[str, str]:
        """Ends the reply and returns what was held back. A reply that was cut off while reasoning has no answer."""
        held, self._held = self._held, ""
        if self.part == "reasoning":
            return held, ""
        self.part = "answer"
        return "", held

    def _decide(self) -> None:
        start = self._held.lstrip()
        if start.startswith(self.marks.open):
            self.part, self._held, self._after_tag = "reasoning", start.removeprefix(self.marks.open), True
        elif not self.marks.open.startswith(start):
            self.part = "answer"

    def _take_reasoning(self) -> str:
        self._drop_space_after_tag()
        reasoning, closed, rest = self._held.partition(self.marks.close)
        if closed:
            self.part, self._held, self._after_tag = "answer", rest, True
            return reasoning.rstrip()
        before, bracket, after = reasoning.rpartition("<")
        safe = (before if bracket and self.marks.close.startswith(bracket + after) else reasoning).rstrip()
        self._held = reasoning[len(safe) :]
        return safe

    def _drop_space_after_tag(self) -> None:
        if self._after_tag:
            self._held = self._held.lstrip()
            self._after_tag = not self._held


class TaggedAnswerParser(ReasoningParser):
    """Also drops the `<answer>` and `</answer>` around HunYuan's answers. Inside an answer they are plain text."""

    def __init__(self, prompt_text: str, marks: Marks | None, continued: str = "") -> None:
        super().__init__(prompt_text, marks, continued)
        self._begun = self.part == "answer" and bool(continued.rpartition(self.marks.close)[2].strip())
        self._untagged = False
        self._answer = ""

    def push(self, text: str) -> tuple[str, str]:
        reasoning, answer = super().push(text)
        self._answer += answer
        if not self._begun:
            start = self._answer.lstrip()
            if ANSWER_OPEN.startswith(start.rstrip()):
                return reasoning, ""
            self._begun, self._untagged = True, not start.startswith(ANSWER_OPEN)
            if not self._untagged:
                self._answer = start.removeprefix(ANSWER_OPEN).lstrip()
        if self._untagged:
            answer, self._answer = self._answer, ""
            return reasoning, answer
        before, bracket, after = self._answer.rpartition("<")
        safe = (before if bracket and ANSWER_CLOSE.startswith(bracket + after.rstrip()) else self._answer).rstrip()
        self._answer = self._answer[len(safe) :]
        return reasoning, safe

    def flush(self) -> tuple[str, str]:
        reasoning, answer = super().flush()
        held, self._answer = self._answer + answer, ""
        return reasoning, "" if held.strip() in (ANSWER_OPEN, ANSWER_CLOSE) else held
