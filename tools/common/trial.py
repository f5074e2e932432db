"""Checks and times a model. This file's source is also sent to Pyodide, so it imports nothing from tools."""

import asyncio
import random
import re
import statistics
import time
from dataclasses import asdict, replace
from typing import Any

import numpy as np

import pyweb
from pyweb import host
from pyweb.benchmark import Timer, kv_cache_tokens, measure, profile
from pyweb.engine.engine import Engine
from pyweb.engine.settings import default_sampling
from pyweb.loader import load_pack, open_pack
from pyweb.nn.ops import Matrix
from pyweb.nn.tuning import Tuning
from pyweb.stream import read_to_end

_PROMPT = [(token * 7919) % 1000 for token in range(300)]
_DECODED = 3
_TOLERANCE = 5e-3
_ROUNDED_TOLERANCE = 0.3
"""Random weights spread the error of rounding more than trained ones do, and random routers most.
A wrong kernel's error is near 1."""
_STALL_PROMPTS = 12, 30, 100, 400, 1500


async def sample_logits(model: pyweb.Model) -> list[list[float]]:
    """Every 16th logit of a prefill and a few decode steps, in a short context and one that splits attention."""
    ends = [end + step for end in (40, len(_PROMPT) - _DECODED) for step in range(_DECODED + 1)]
    return np.concatenate([await model.logits(_PROMPT[:end], last=1) for end in ends])[:, ::16].tolist()


def _error(found: list[list[float]], expected: list[list[float]]) -> float:
    return float(np.abs(np.subtract(found, expected)).max() / np.abs(expected).max())


def check_logits(name: str, found: list[list[float]], expected: list[list[float]]) -> float:
    """Returns the error relative to the `cpu` device. A large one ends the run: a wrong answer's speed is useless."""
    if not (error := _error(found, expected)) <= _TOLERANCE:
        raise SystemExit(f"{name}: the logits differ from the cpu device's by {error:.1e}")
    return error


async def check_batch(model: pyweb.Model, streams: int) -> float:
    """Holds a batch's greedy tokens, and their log-probabilities, against the logits of each sequence alone."""

    async def reply(prompt: list[int], tokens: int) -> pyweb.Reply:
        settings: Any = {"temperature": 0, "speculate": False, "logprobs": 0, "max_tokens": tokens}
        stream = model._stream("", prompt, settings, frozenset())
        async for _ in stream:
            pass
        return stream.reply

    prompts = [_PROMPT[i : 50 + 3 * i] for i in range(streams)]
    for tokens in 1, 1 + _DECODED:  # The prompts are cached first, so that all the sequences decode together.
        replies = await asyncio.gather(*(reply(prompt, tokens) for prompt in prompts))
    model._engine.scheduler.blocks.clear()
    errors = []
    for prompt, batched in zip(prompts, replies, strict=True):
        logits = await model.logits(prompt + batched.token_ids[:-1], last=1 + _DECODED)
        for row, token in zip(logits, batched.logprobs, strict=True):
            gap = row[token.token_id] - row.max()
            logprob = gap - np.log(np.exp(row - row.max()).sum())
            errors.append(np.abs([gap, token.logprob - logprob]).max() / np.abs(row).max())
    if not (error := float(np.max(errors))) <= _TOLERANCE:
        raise RuntimeError(f"a batch of {streams} differs from its sequences alone by {error:.1e}")
    return error


def summarize(samples: dict[str, list[float]]) -> dict[str, Any]:
    """Gives each list's median under its name, and its range under NAME_range, as `measure` does."""
    medians = {name: statistics.median(values) for name, values in samples.items()}
    return medians | {f"{name}_range": [min(values), max(values)] for name, values in samples.items()}


def overhead_mb(engine: Engine) -> float:
    """The GPU memory beyond the weights and the caches."""
    blueprint = engine.programs._blueprint
    stored = {tensor for cache in blueprint.caches for tensor in cache.tensors}
    for handle in blueprint.stacks:
        stored.update([part.tensor for part in handle.parts] if isinstance(handle, Matrix) else [handle])
    return (engine.workspace.allocated_bytes - sum(tensor.nbytes for tensor in stored)) / 1e6


async def checked(model: pyweb.Model, condition: str = "") -> dict[str, Any]:
    """Times the GPU, and returns the exact kernels' logits and how far from them the faster kernels are.

    It leaves the model with the kernels that `condition` allows: only "matrix units" uses an experimental feature.
    """
    await (engine := model._engine).tune()
    tuning = engine.workspace.tuning
    if condition == "matrix units" and not tuning.uses_matrix_units:
        raise RuntimeError(f"this browser offers no matrix units that work: {tuning}")
    allowed = {"matrix units": tuning, "exact": tuning.exact()}.get(condition)
    allowed = allowed or replace(tuning, matrix_units_teraflops=0.0)
    exact, found = [await sample_logits(retuned(model, each)) for each in (tuning.exact(), allowed)]
    if not (error := _error(found, exact)) <= _ROUNDED_TOLERANCE:
        raise RuntimeError(f"rounding the activations changes the logits by {error:.1e}")
    return {"logits": exact, "rounding_error": error, "tuning": asdict(tuning), "adapter": model.info.adapter}


def retuned(model: pyweb.Model, tuning: Tuning) -> pyweb.Model:
    model._engine.programs.retune(tuning)
    model._engine.scheduler.blocks.clear()
    return model


def _clear_as_safari_does(device: Any) -> None:
    """Has one thread clear all workgroup memory at the start of each workgroup, in the kernels of teams."""
    plain = device.compile

    def compile(name: str, source: str, writable: list[bool]) -> Any:
        arrays = [each for each in re.findall(r"var<workgroup> (\w+): (.+);", source) if "atomic" not in each[1]]
        clearing = f"if place.index == 0u {{ {' '.join(f'{array} = {kind}();' for array, kind in arrays)} }}"
        return plain(
            name, re.sub(r"fn main\(.*place: Place\) {", rf"\g<0> {clearing} workgroupBarrier();", source), writable
        )

    device.compile = compile


async def trial(source: str, sizes: dict[str, int], condition: str = "") -> dict[str, Any]:
    """`sizes` are arguments of `measure`, and `condition` names a row of the comparison."""
    device = await host.open_device("gpu", features=condition not in ("default limits", "Safari's clearing"))
    if condition == "Safari's clearing":
        _clear_as_safari_does(device)
    async with await load_pack(await open_pack(source), device, context=sizes["depth"] + 2048) as model:
        sampling: Any = {"temperature": 0.7, "top_k": 40, "top_p": 0.9} if condition == "sampled" else None
        result = await checked(model, condition)
        result |= await measure(model, **sizes, sampling=sampling)
        if device.capabilities.timestamps:
            result["decode_profile"] = await profile(model, sizes["depth"] + sizes["tokens"] // 2)
            result["prefill_profile"] = await profile(model, sizes["depth"], sizes["prompt_tokens"])
        return result | {"overhead_mb": overhead_mb(model._engine)}


async def batched_trial(source: str, counts: list[int], tokens: int, runs: int) -> dict[str, Any]:
    """Checks and times the summed decoding of each count of streams."""
    budget = max(kv_cache_tokens(max(counts), tokens), 2048)
    pack, device = await open_pack(source), await host.open_device("gpu")
    async with await load_pack(pack, device, context=2048, kv_cache_tokens=budget) as model:
        result, tuning = await checked(model), model._engine.workspace.tuning
        for streams in counts:
            result[f"batch_{streams}_error"] = await check_batch(retuned(model, tuning.exact()), streams)
            retuned(model, tuning)
            result |= summarize({f"decode_{streams}_tok_s": await Timer(model, runs=runs).decode(tokens, streams)})
        for streams in counts if model._engine.workspace.device.capabilities.timestamps else ():
            result[f"decode_{streams}_profile"] = await profile(model, 128 + tokens // 2, streams=streams)
        return result | {"overhead_mb": overhead_mb(model._engine)}


async def stall_trial(source: str, idle_seconds: float) -> dict[str, Any]:
    """How much longer the first short answer to a prompt of each length takes than later ones, after one pause.

    The pause lasts until the warm-up ends, or for `idle_seconds` if that is sooner.
    """

    async def answer_seconds(length: int) -> float:
        model._engine.scheduler.blocks.clear()
        prompt, started = random.choices(range(256), k=length), time.perf_counter()
        await read_to_end(model._stream("", prompt, {"max_tokens": 8}, frozenset()))
        return time.perf_counter() - started

    pack, device = await open_pack(source), await host.open_device("gpu")
    device.capabilities = replace(device.capabilities, matrix_units=False)  # A visitor's browser offers none.
    async with await load_pack(pack, device) as model:
        model._engine.start_warm_up(default_sampling(pack.generation_config))
        warm_up, loaded = model._engine.warm_up, time.perf_counter()
        while warm_up and not warm_up.finished and time.perf_counter() - loaded < idle_seconds:
            await asyncio.sleep(0.05)
        result: dict[str, Any] = {"warmed_up": bool(warm_up and warm_up.finished)}
        result["pause_s"] = time.perf_counter() - loaded
        for length in _STALL_PROMPTS:
            first, *later = [await answer_seconds(length) for _ in range(4)]
            result[f"warm_{length}_s"] = statistics.median(later)
            result[f"stall_{length}_s"] = first - statistics.median(later)
        return result | await checked(model) | {"overhead_mb": overhead_mb(model._engine)}
