"""What is done with each model. The same file runs natively and in the browser."""

from typing import Any

import numpy as np

import pyweb
from pyweb.benchmark import measure

_PROMPT = [(token * 7919) % 1000 for token in range(300)]
_DECODED = 3


async def some_logits(model: pyweb.Model) -> list[list[float]]:
    """Every 16th logit after a prefill and after each of a few decoded tokens, in a short context and a split one."""
    ends = [end + step for end in (40, len(_PROMPT) - _DECODED) for step in range(_DECODED + 1)]
    return np.concatenate([await model.logits(_PROMPT[:end], last=1) for end in ends])[:, ::16].tolist()


async def trial(source: str, prompt_tokens: int, tokens: int, depth: int) -> dict[str, Any]:
    context = max(2048, depth + prompt_tokens + tokens + 2)
    async with await pyweb.load(source, device="gpu", context=context) as model:
        return await measure(model, prompt_tokens, tokens, depth) | {"logits": await some_logits(model)}
