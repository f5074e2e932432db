"""The values that the public API returns."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]

_STAGES = {
    "download": "Downloading",
    "convert": "Converting",
    "calibrate": "Calibrating",
    "fit": "Fitting routers",
    "measure": "Measuring",
    "generate": "Generating",
    "batch": "Answering",
    "embed": "Embedding",
    "rerank": "Reranking",
    "transcribe": "Transcribing",
    "weights": "Loading",
    "compile": "Compiling",
    "runtime": "Browser runtime",
    "precompile": "Precompiling",
    "wait": "Waiting",
    "copy": "Copying",
}


class Progress(Protocol):
    """A callback for each stage of loading, and for `generate_many` and `embed`.

    `done` and `total` count bytes, or programs, replies and texts in the stages `compile`, `generate` and `embed`.
    """

    def __call__(self, stage: str, done: int, total: int, /) -> object: ...


def no_progress(stage: str, done: int, total: int, /) -> None:
    """A `Progress` that does nothing."""


def stage_label(stage: str) -> str:
    """What a progress bar calls a stage."""
    return _STAGES.get(stage, stage.capitalize())


@dataclass(frozen=True)
class Usage:
    """The tokens and the time that a request took.

    prompt_tokens: the length of the prompt, with its chat template and tools.
    cached_tokens: how many of those were already in the prefix cache, and so cost nothing.
    completion_tokens: how many tokens the model generated, reasoning included.
    prefill_seconds: the time to the first token, without any wait behind other requests.
    decode_seconds: the time from the first token to the last.
    drafted_tokens: how many tokens speculative decoding guessed.
    accepted_tokens: how many of those guesses were right.
    """

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    prefill_seconds: float
    decode_seconds: float
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class TokenLogprob:
    """A token with the model's own log-probability for it, before any bias, penalty, mask, temperature or filter.

    token_id: the token.
    text: the token decoded alone, so a part of a character is U+FFFD.
    logprob: the natural logarithm of its probability.
    top: the likeliest tokens at this place, best first, whose own `top` is empty.
    """

    token_id: int
    text: str
    logprob: float
    top: "list[TokenLogprob]" = field(default_factory=list)


@dataclass(frozen=True)
class ToolCall:
    """A model's request that you run one of the `tools` that you gave it.

    id: give it as `tool_call_id` in the message that holds the result.
    name: the tool's name.
    arguments: the arguments by name, parsed into plain Python values.
    """

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    """A model's whole answer, from `Model.generate` or `Stream.reply`.

    text: the answer, without reasoning or tool calls.
    token_ids: the tokens that the model generated, without the end token.
    finish_reason: "stop", "tool_calls", "cancelled", or "length" if `max_tokens` or the context ran out, or a stop
        string cut a schema's answer short.
    usage: token counts and times, as a `Usage`.
    reasoning: what the model wrote between marks such as <think> and </think> before its answer.
    tool_calls: a `ToolCall` for each tool that the model asks you to run.
    parsed: the answer's JSON value, if there was a `schema` and the reply ended with "stop"; otherwise None.
    logprobs: a `TokenLogprob` for each of `token_ids`, if the request set `logprobs`; otherwise None.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    usage: Usage
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    parsed: Any = None
    logprobs: list[TokenLogprob] | None = None

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an OpenAI-style message, with any reasoning and tool calls, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message |= {"content": self.text or None, "tool_calls": [openai_call(call) for call in self.tool_calls]}
        return message

    def __repr__(self) -> str:
        """The whole answer and how it ended. The long lists and the reasoning would bury those."""
        parts = [f"text={self.text!r}"]
        if self.reasoning:
            parts.append(f"reasoning={abridged(self.reasoning)!r}")
        if self.tool_calls:
            parts.append(f"tool_calls={self.tool_calls!r}")
        tokens = f"{self.usage.prompt_tokens:,} + {self.usage.completion_tokens:,} tokens"
        return f"<Reply {', '.join(parts)}, finish_reason={self.finish_reason!r}, {tokens}>"


def abridged(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:40]}…{text[-19:]}"


def openai_call(call: ToolCall) -> dict[str, Any]:
    """A tool call as OpenAI writes it in a message or a streamed delta, with the arguments as JSON text."""
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


@dataclass(frozen=True)
class Event:
    """A piece of a streamed reply, from `Stream.events`.

    kind: "text", "reasoning" or "tool_call". Later releases may add other kinds.
    text: the next piece of the answer or of the reasoning; empty for a tool call.
    tool_call: the whole `ToolCall`, if the event is one; otherwise None.
    """

    kind: Literal["text", "reasoning", "tool_call"]
    text: str
    tool_call: ToolCall | None = None


@dataclass(frozen=True)
class Segment:
    """A stretch of speech, usually a sentence or a part of one.

    start: where it begins, in seconds from the start of the recording.
    end: where it ends.
    text: what was said.
    token_ids: the text's tokens.
    """

    start: float
    end: float
    text: str
    token_ids: list[int] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Transcript:
    """What a speech model heard, from `Model.transcribe`.

    text: all that was said, or its translation.
    language: the code of the spoken language, such as "en". It is None if none was given and nothing was said.
    segments: a `Segment` for each stretch of speech, in order.
    duration: the recording's length in seconds.
    """

    text: str
    language: str | None
    segments: list[Segment]
    duration: float

    def __repr__(self) -> str:
        counts = f"{len(self.segments):,} segment(s) in {self.duration:,.1f} s"
        return f"<Transcript text={self.text!r}, language={self.language!r}, {counts}>"


@dataclass(frozen=True)
class Info:
    """A description of a loaded model, from `Model.info`.

    name: the Hub id, or the name of the folder or file that was converted.
    family: the architecture, such as "llama" or "qwen3".
    parameters: the number of weights.
    quantization: "q4tp", "q8", "f16", or a GGUF file's own label, such as "q4_k_m".
    context: the most tokens in a prompt and its answer, or in a text to embed.
    device: "gpu" or "cpu".
    adapter: the name of the hardware that runs the model.
    gpu_bytes: the GPU memory that weights, cache and scratch buffers take now; 0 on the CPU.
    """

    name: str
    family: str
    parameters: int
    quantization: str
    context: int
    device: str
    adapter: str
    gpu_bytes: int

    def __repr__(self) -> str:
        return f"<Info {describe(self)}>"


def describe(info: Info) -> str:
    """A model in one line."""
    memory = f", {_rounded(info.gpu_bytes, ' kB', ' MB', ' GB')}" if info.gpu_bytes else ""
    return (
        f"{info.name!r}: {info.family}, {_rounded(info.parameters, 'K', 'M', 'B')} parameters, {info.quantization}, "
        f"context {info.context:,}, on {info.device} ({info.adapter}{memory})"
    )


def _rounded(count: int, thousands: str, millions: str, billions: str) -> str:
    """A count to three digits, in the largest unit that it fills."""
    rounded = float(f"{count:.3g}")
    size, unit = (1e9, billions) if rounded >= 1e9 else (1e6, millions) if rounded >= 1e6 else (1e3, thousands)
    return f"{rounded / size:g}{unit}"
