"""Embeds texts, packing as many into each step as fit."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from pyweb.engine.engine import Engine
from pyweb.errors import BadArgument, ContextOverflow, DeviceError, Error, TextFault
from pyweb.nn.step import MAX_ROWS, causal_rows, step_bytes
from pyweb.text.tokenizer import Tokenizer
from pyweb.weights.formats import Floats
from pyweb.weights.pack import Pack
from pyweb.weights.pooling import Pooling

_STEPS_IN_FLIGHT = 3


class Text(NamedTuple):
    tokens: NDArray[np.uint32]
    pooled: range
    """The positions whose states are averaged."""


class _Share(NamedTuple):
    """The positions of one text that a step runs."""

    text: int
    positions: range


def longest_text(pack: Pack, engine: Engine) -> int:
    """The most tokens that a text may have. With bidirectional attention it must fit in one step."""
    assert pack.pooling is not None
    stated = pack.pooling.max_seq_length or pack.tokenizer_config.get("model_max_length")
    longest = stated if type(stated) is int and stated > 2 else 1 << 30
    return longest if engine.programs.causal else min(longest, MAX_ROWS)


def prepare_texts(
    texts: Iterable[str],
    pooling: Pooling,
    tokenizer: Tokenizer,
    most: int,
    kind: str,
    prefix: str | None,
    truncate: bool,
) -> list[Text]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise BadArgument(f"texts must be a list of strings, not {type(texts).__name__}; put a single text in a list")
    if kind not in ("query", "document"):
        raise BadArgument(f"kind must be query or document, not {kind!r:.60}")
    if not isinstance(prefix, str | None):
        raise BadArgument(f"prefix must be a string, not {type(prefix).__name__}")
    prompt = pooling.prompts[kind] if prefix is None else prefix
    wrapped, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    opening = wrapped.index(bare[0])  # special tokens before a text
    closing = len(wrapped) - opening - len(bare)  # and after it
    skipped = len(tokenizer.encode(prompt)) - closing if prompt and not pooling.includes_prompt else 0

    def prepare(index: int, text: object) -> Text:
        if not isinstance(text, str):
            _refuse(BadArgument, index, f"is {type(text).__name__}, not a string")
        tokens = tokenizer.encode((prompt + text).lower() if pooling.lowercase else prompt + text)
        if len(tokens) > most and not truncate:
            problem = f"has {len(tokens)} tokens and the model takes {most}; split it, or ask to truncate"
            _refuse(ContextOverflow, index, problem)
        cut = opening if pooling.truncates_left else most - closing
        del tokens[cut : cut + max(len(tokens) - most, 0)]
        if not (own := range(skipped, len(tokens))):
            _refuse(BadArgument, index, "has no tokens to pool; leave empty texts out")
        return Text(np.array(tokens, np.uint32), {"mean": own, "cls": own[:1], "lasttoken": own[-1:]}[pooling.mode])

    return [prepare(index, text) for index, text in enumerate(texts)]


def _refuse(kind: type[Error], index: int, problem: str) -> NoReturn:
    raise kind(f"text {index} {problem}") from TextFault(index, problem)


async def embed(engine: Engine, texts: Sequence[Text], pooling: Pooling) -> Floats:
    width = engine.programs.sums.shape[1]
    vectors = np.zeros((len(texts), width), np.float32)
    in_flight: deque[tuple[list[int], asyncio.Future[bytes]]] = deque()

    async def receive() -> None:
        indices, sums = in_flight[0]
        vectors[indices] += np.frombuffer(await asyncio.shield(sums), np.float32).reshape(-1, width)
        in_flight.popleft()

    try:
        for shares in _steps(texts, engine):
            engine.lock.check_open()
            in_flight.append(([share.text for share in shares], await _send(engine, texts, shares)))
            if len(in_flight) == _STEPS_IN_FLIGHT:
                await receive()
        while in_flight:
            await receive()
    finally:
        await asyncio.gather(*(sums for _, sums in in_flight), return_exceptions=True)

    if not np.isfinite(vectors).all():
        raise DeviceError("the model's vectors are not finite numbers; its weights may be damaged, so convert it again")
    counts = np.array([len(text.pooled) for text in texts], np.float32)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1) if pooling.normalize else counts, 1e-12)[:, None]
    return np.ascontiguousarray(vectors[:, : pooling.width])  # cut after normalizing, as sentence-transformers does


def _steps(texts: Sequence[Text], engine: Engine) -> Iterator[list[_Share]]:
    """Packs texts into steps. A long text goes alone, in chunks, and a recurrent model takes one text per step."""
    chunk, shares, rows = engine.programs.chunk_rows, list[_Share](), 0
    for index, text in enumerate(texts):
        positions = range(len(text.tokens))
        if shares and (rows + len(positions) > chunk or engine.prefix.recurrent):
            yield shares
            shares, rows = [], 0
        if len(positions) > chunk and engine.programs.causal:
            yield from ([_Share(index, positions[first : first + chunk])] for first in positions[::chunk])
        else:
            shares.append(_Share(index, positions))
            rows += len(positions)
    if shares:
        yield shares


async def _send(engine: Engine, texts: Sequence[Text], shares: Sequence[_Share]) -> "asyncio.Future[bytes]":
    """Submits one step and its pooling. Each text is a sequence of its own, in the slots after the previous text."""
    programs, device = engine.programs, engine.workspace.device
    pieces, spans, count = [], np.zeros((MAX_ROWS, 2), np.uint32), 0
    for i, (index, positions) in enumerate(shares):
        tokens, pooled = texts[index]
        pieces.append(causal_rows(tokens[positions.start : positions.stop], positions.start, start=count))
        if not programs.causal:
            pieces[-1]["visible"] = len(tokens)
        spans[i] = [count + min(max(end - positions.start, 0), len(positions)) for end in (pooled.start, pooled.stop)]
        count += len(positions)
    prefill, pool = await programs.prefill(count, shares[0].positions.start + count), await programs.pool(count)
    device.write(programs.step.buffer, 0, step_bytes(np.concatenate(pieces)))
    device.write(programs.spans.buffer, 0, spans.tobytes())
    for piece in prefill.pieces[:-1]:
        device.submit([piece])
    size = len(shares) * programs.sums.shape[1] * 4
    return asyncio.ensure_future(device.read(programs.sums.buffer, size, [prefill.pieces[-1], pool.program]))
