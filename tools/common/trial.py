"""Checks and times a model. The same file runs natively and in the browser."""

from typing import Any

import numpy as np

import pyweb
from pyweb import host
from pyweb.benchmark import measure, profile
from pyweb.loader import load_pack, open_pack

_PROMPT = [(token * 7919) % 1000 for token in range(300)]
_DECODED = 3
_TOLERANCE = 5e-3


async def some_logits(model: pyweb.Model) -> list[list[float]]:
    """Every 16th logit after a prefill and after each of a few decoded tokens, in a short context and a split one."""
    ends = [end + step for end in (40, len(_PROMPT) - _DECODED) for step in range(_DECODED + 1)]
    return np.concatenate([await model.logits(_PROMPT[:end], last=1) for end in ends])[:, ::16].tolist()


def check_logits(name: str, found: list[list[float]], on_the_cpu: np.ndarray) -> float:
    """Their relative error. A large one ends the run, since a wrong answer's speed means nothing."""
    error = float(np.abs(found - on_the_cpu).max() / np.abs(on_the_cpu).max())
    if not error <= _TOLERANCE:
        raise SystemExit(f"{name}: the logits differ from the cpu device's by {error:.1e}")
    return error


async def trial(source: str, sizes: dict[str, int], features: bool = True, sampled: bool = False) -> dict[str, Any]:
    """`sizes` are `measure`'s. Without `features`, the device keeps to WebGPU's default limits."""
    device = await host.open_device("gpu", features=features)
    async with await load_pack(await open_pack(source), device, context=sizes["depth"] + 2048) as model:
        sampling: Any = {"temperature": 0.7, "top_k": 40, "top_p": 0.9} if sampled else None
        result = await measure(model, **sizes, sampling=sampling)
        result["logits"] = await some_logits(model)
        if device.capabilities.timestamps:
            result["decode_profile"] = await profile(model, sizes["depth"] + sizes["tokens"] // 2)
            result["prefill_profile"] = await profile(model, sizes["depth"], sizes["prompt_tokens"])
        return result
