"""The values that the public API hands back."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

FinishReason = Literal["stop", "length", "cancelled"]


class Progress(Protocol):
    """Told how far a stage of loading has come. Stages count bytes, but for `compile`, which counts programs."""

    def __call__(self, stage: str, done: int, total: int, /) -> object: ...


def no_progress(stage: str, done: int, total: int, /) -> None:
    """The `Progress` of a caller who did not ask for any."""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens were still in the cache, and so cost nothing."""
    completion_tokens: int
    prefill_seconds: float
    """From the start of the request's turn to its first token."""
    decode_seconds: float


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]
    """What the model generated, without the token that ended its turn."""
    finish_reason: FinishReason
    usage: Usage
    reasoning: str = ""
    """What the model thought before it answered."""

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message to append to the conversation."""
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return {"role": "assistant", "content": self.text, **reasoning}


@dataclass(frozen=True)
class Event:
    """A piece of a streamed reply."""

    kind: Literal["text", "reasoning"]
    text: str


@dataclass(frozen=True)
class Info:
    name: str
    family: str
    parameters: int
    quantization: str
    context: int
    device: str
    """`gpu` or `cpu`."""
    adapter: str
    gpu_bytes: int
    """Weights, cache and scratch memory, as of now."""
