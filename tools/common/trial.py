"""Checks and times a model. This file's source is also sent to Pyodide, so it imports nothing from tools."""

import statistics
from typing import Any

import numpy as np

import pyweb
from pyweb import host
from pyweb.benchmark import measure, profile
from pyweb.loader import load_pack, open_pack

_PROMPT = [(token * 7919) % 1000 for token in range(300)]
_DECODED = 3
_TOLERANCE = 5e-3


async def sample_logits(model: pyweb.Model) -> list[list[float]]:
    """Every 16th logit of a prefill and a few decode steps, in a short context and one that splits attention."""
    ends = [end + step for end in (40, len(_PROMPT) - _DECODED) for step in range(_DECODED + 1)]
    return np.concatenate([await model.logits(_PROMPT[:end], last=1) for end in ends])[:, ::16].tolist()


def check_logits(name: str, found: list[list[float]], expected: list[list[float]]) -> float:
    """Returns the error relative to the `cpu` device. A large one ends the run: a wrong answer's speed is useless."""
    error = float(np.abs(np.subtract(found, expected)).max() / np.abs(expected).max())
    if not error <= _TOLERANCE:
        raise SystemExit(f"{name}: the logits differ from the cpu device's by {error:.1e}")
    return error


def summarize(samples: dict[str, list[float]]) -> dict[str, Any]:
    """Gives each list's median under its name, and its range under NAME_range, as `measure` does."""
    medians = {name: statistics.median(values) for name, values in samples.items()}
    return medians | {f"{name}_range": [min(values), max(values)] for name, values in samples.items()}


async def trial(source: str, sizes: dict[str, int], features: bool = True, sampled: bool = False) -> dict[str, Any]:
    """`sizes` are arguments of `measure`. Without `features`, the device keeps to WebGPU's default limits."""
    device = await host.open_device("gpu", features=features)
    async with await load_pack(await open_pack(source), device, context=sizes["depth"] + 2048) as model:
        sampling: Any = {"temperature": 0.7, "top_k": 40, "top_p": 0.9} if sampled else None
        result = await measure(model, **sizes, sampling=sampling)
        result["logits"] = await sample_logits(model)
        if device.capabilities.timestamps:
            result["decode_profile"] = await profile(model, sizes["depth"] + sizes["tokens"] // 2)
            result["prefill_profile"] = await profile(model, sizes["depth"], sizes["prompt_tokens"])
        return result
