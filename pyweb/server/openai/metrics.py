"""What /metrics reports, in Prometheus's text format."""

import time
from collections import deque
from collections.abc import Iterator, Mapping

from pyweb.model import Model

CONTENT_TYPE = "text/plain; version=0.0.4"
_WINDOW_SECONDS = 10
_HELP = {
    "queue_length": "API requests that are running or waiting.",
    "sequences_running": "Replies that share the model's steps.",
    "sequences_waiting": "Replies that wait for a place in them.",
    "prompt_tokens_total": "Tokens of prompts, and of texts to embed or rerank.",
    "cached_prompt_tokens_total": "Prompt tokens that were in the prefix cache.",
    "generation_tokens_total": "Tokens generated.",
    "generation_tokens_per_second": f"Tokens generated, as a mean over the last {_WINDOW_SECONDS} seconds.",
    "kv_cache_usage_ratio": "The share of the KV cache's fullest pool that running replies hold.",
    "preemptions_total": "Replies that gave up their pages, to be recomputed.",
}


class Meter:
    """Counts one model's tokens. The models' thread writes it, and the server's reads it."""

    def __init__(self, model: Model) -> None:
        self.watch(model)
        self.prompt_tokens = self.cached_tokens = self._generated = 0
        self._recent: deque[list[int]] = deque(maxlen=_WINDOW_SECONDS)
        """Pairs of a second on the clock and the tokens generated in it."""

    def watch(self, model: Model) -> None:
        """A model that was loaded again takes over the counts of the one before."""
        self._scheduler = model._engine.scheduler

    def add_generated(self, tokens: int) -> None:
        second = int(time.monotonic())
        if not self._recent or self._recent[-1][0] != second:
            self._recent.append([second, 0])
        self._recent[-1][1] += tokens
        self._generated += tokens

    def readings(self) -> dict[str, float]:
        scheduler, now = self._scheduler, time.monotonic()
        since = int(now) + 1 - _WINDOW_SECONDS
        recent = sum(tokens for second, tokens in self._recent.copy() if second >= since)
        return {
            "sequences_running": len(scheduler.running),
            "sequences_waiting": len(scheduler.waiting),
            "prompt_tokens_total": self.prompt_tokens,
            "cached_prompt_tokens_total": self.cached_tokens,
            "generation_tokens_total": self._generated,
            "generation_tokens_per_second": recent / (now - since),
            "kv_cache_usage_ratio": max(
                (pool.held / pool.limit for pool in scheduler.blocks.pools.values()), default=0
            ),
            "preemptions_total": scheduler.preemptions,
        }


def exposition(queue_length: int, meters: Mapping[str, Meter]) -> Iterator[str]:
    """The lines of the report, for models by name."""
    readings = {"": {"queue_length": float(queue_length)}}
    for model, meter in meters.items():
        escaped = model.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
        readings[f'{{model="{escaped}"}}'] = meter.readings()
    for name, text in _HELP.items():
        yield f"# HELP pyweb_{name} {text}\n"
        yield f"# TYPE pyweb_{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
        yield from (f"pyweb_{name}{labels} {values[name]}\n" for labels, values in readings.items() if name in values)
