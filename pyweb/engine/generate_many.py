"""Runs the prompts of `Model.generate_many`, a bounded number at a time."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from copy import copy

from pyweb.engine.request import Prompt
from pyweb.engine.settings import Settings
from pyweb.errors import BadArgument, ContextOverflow, Error, InvalidReply, Unsupported
from pyweb.nn.step import MAX_SEQUENCES
from pyweb.results import Progress, Reply

MAX_ALIVE = 2 * MAX_SEQUENCES
"""The most requests alive at once. That is more than a step holds, so that one is ready whenever another ends."""

Answer = Callable[[], Awaitable[Reply]]
"""Runs a request that has already been checked."""


def count_prompts(prompts: object) -> int:
    """The number of prompts, or 0 if that is not known before they are read."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise BadArgument(f"prompts must be a list of prompts, not {type(prompts).__name__}; use generate for one")
    return len(prompts) if isinstance(prompts, Sized) else 0


async def answer_all(
    start: Callable[[Prompt], Answer], prompts: AsyncIterator[Prompt], total: int, progress: Progress
) -> list[Reply]:
    replies: dict[int, Reply] = {}
    alive: set[asyncio.Task[None]] = set()
    done = 0

    async def answer(index: int, run: Answer) -> None:
        with _naming(index):
            replies[index] = await run()

    async def collect(limit: int) -> None:
        """Counts the requests that have ended. If `limit` of them are alive, it first waits for one to end."""
        nonlocal done
        await (asyncio.wait(alive, return_when=asyncio.FIRST_COMPLETED) if len(alive) >= limit else asyncio.sleep(0))
        for task in [each for each in alive if each.done()]:
            alive.remove(task)
            task.result()
            done += 1
            progress("generate", done, total)

    progress("generate", done, total)
    try:
        async for prompt in prompts:
            with _naming(index := done + len(alive)):
                run = start(prompt)  # At once, since a generator may change this prompt to make its next one.
            alive.add(asyncio.ensure_future(answer(index, run)))
            await collect(MAX_ALIVE)
        while alive:
            await collect(1)
    except Error as error:
        if not replies:
            raise
        own = copy(error)  # A failed device gives the same error to every caller.
        own.replies = dict(sorted(replies.items()))
        own.add_note(f"The error's `replies` holds the {len(replies):,} that were finished.")
        raise own.with_traceback(error.__traceback__) from error.__cause__
    finally:
        for task in alive:
            task.cancel()
        await asyncio.gather(*alive, return_exceptions=True)
    return [replies[index] for index in range(done)]


@contextmanager
def _naming(index: int) -> Iterator[None]:
    """Adds the prompt's index to an error, unless a setting is at fault, which all the prompts share."""
    try:
        yield
    except (BadArgument, ContextOverflow, InvalidReply, Unsupported) as error:
        if error._subject not in Settings.__optional_keys__:
            error.args = (f"prompt {index}: {error}",)
        raise
