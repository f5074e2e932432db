"""One benchmark, as `pyweb bench` and the page's Benchmark tab both run it."""

from dataclasses import dataclass
from typing import Any

import pyweb
from pyweb.benchmark import measure, profile


@dataclass(frozen=True)
class Trial:
    prompt_tokens: int
    tokens: int
    depth: int
    runs: int
    by_kernel: bool

    @property
    def context(self) -> int:
        """The least that it fits in."""
        return self.depth + max(self.prompt_tokens + 1, self.tokens + 2)

    async def run(self, model: pyweb.Model) -> dict[str, Any]:
        if self.context > model.info.context:
            raise pyweb.ContextOverflow(
                f"this benchmark needs {self.context} tokens and the context holds {model.info.context}; "
                "prefill or decode fewer, or begin with fewer in the cache"
            )
        kernels = {"profile": await profile(model, self.depth + self.tokens // 2)} if self.by_kernel else {}
        return await measure(model, self.prompt_tokens, self.tokens, self.depth, self.runs) | kernels
