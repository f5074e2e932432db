"""Fits a pack's routers one layer after another, with every window's residual stream in memory."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pyweb import models
from pyweb.engine.upload import upload
from pyweb.errors import BadArgument, DeviceError, LoadError, Unsupported
from pyweb.fitting.checkpoint import Checkpoint, State
from pyweb.fitting.dense import Dense
from pyweb.fitting.installing import ROUTER, install, without_routers
from pyweb.fitting.prior import fit_constants
from pyweb.fitting.report import Report, divergence
from pyweb.fitting.sample import choose_windows
from pyweb.fitting.student import Scoring, turns
from pyweb.fitting.teacher import capture, hardest_to_route, reach, teach
from pyweb.fitting.training import train
from pyweb.graph import Workspace
from pyweb.host.native.cpu import CpuDevice
from pyweb.loading import open_tokenizer
from pyweb.ops import KvCache
from pyweb.results import Progress, no_progress
from pyweb.sources import open_pack
from pyweb.version import __version__
from pyweb.weights.pack import Pack
from pyweb.weights.routing import DashConfig
from pyweb.weights.staging import locked


@dataclass(frozen=True)
class Plan:
    length: int = 4096
    """Tokens in a window, if the model's context holds as many."""
    windows: int = 24
    epochs: int = 12
    dash: DashConfig = DashConfig(theta=1e6)  # noqa: RUF009 (it is frozen)
    """With this `theta`, a third of the channels hardly turn in a window, and can match a text at any distance."""


async def fit_routers(
    folder: Path,
    texts: Sequence[str],
    plan: Plan | None = None,
    progress: Progress = no_progress,
    dense_layers: int | None = None,
) -> Report:
    """`folder` is what `pack_folder` gave. That many layers get no router; by default, `usual_dense_layers`."""
    plan = plan or Plan()
    with locked(folder, lambda: progress("wait", 0, 1)):
        pack = await open_pack(folder)
        network, blueprint = _build(pack, plan)
        dense_layers = _checked_dense_layers(dense_layers, _full_layers(blueprint))
        length = blueprint.context // plan.dash.block * plan.dash.block
        tokenizer = await open_tokenizer(pack)
        windows = choose_windows(tokenizer, texts, length, plan.windows)
        if (largest := max(map(max, windows))) >= network.vocabulary:
            raise LoadError(
                f"the tokenizer gives token {largest}, but config.json has a vocab_size of {network.vocabulary}; "
                "check that the two belong together"
            )
        inputs = __version__, without_routers(pack.manifest).encode(), plan, windows
        checkpoint = Checkpoint(folder, hashlib.sha256(repr(inputs).encode()).hexdigest())
        try:
            with closing(Workspace(CpuDevice())) as workspace:
                _check_memory(workspace, network, blueprint, len(windows) * length)
                await upload(workspace, blueprint, pack, progress)
                teacher = Dense(workspace, network, blueprint, length)
                state = _fit_blocks(teacher, len(network.blocks), windows, plan, checkpoint, progress)
        except MemoryError as error:
            raise DeviceError("the machine ran out of memory; close other programs, and run this again") from error
        dense = hardest_to_route(state.captures, dense_layers)
        routed = tuple(layer for layer in state.captures if layer not in dense)
        tensors = {name: values for name, values in state.tensors.items() if name.partition(ROUTER)[0] in routed}
        install(folder, replace(plan.dash, layers=routed), tensors)
        checkpoint.remove()
    first = 2 * reach(plan.dash)
    kl, agreement = await divergence(folder, windows[-1], first, progress)
    return Report(str(folder), (len(windows) - 1) * length, first, length, kl, agreement, state.captures, dense)


def usual_dense_layers(layers: int) -> int:
    """A few layers look things up by content, and hold most of what routing loses."""
    return round(layers / 10)


def _checked_dense_layers(asked: int | None, layers: int) -> int:
    if asked is not None and not 0 <= asked < layers:
        raise BadArgument(f"this model has {layers} layer(s) to route, so --dense-layers must be 0 to {layers - 1}")
    return usual_dense_layers(layers) if asked is None else asked


def _full_layers(blueprint: models.Blueprint) -> int:
    return sum(isinstance(cache, KvCache) and not cache.heads.window for cache in blueprint.caches)


def _build(pack: Pack, plan: Plan) -> tuple[models.Decoder, models.Blueprint]:
    if pack.pooling is not None:
        raise Unsupported(f"{pack.name} is an embedding model; only models that generate can have routers")
    context = min(plan.length, models.build(pack.config)[1].context)
    network, blueprint = models.build(pack.config, context, embeds=True)  # the output head is never run
    if not (isinstance(network, models.Decoder) and _full_layers(blueprint)):
        raise Unsupported(f"no layer of {pack.name} attends to the whole context, so it has no use for routers")
    if context < 2 * reach(plan.dash) + plan.dash.block:
        raise Unsupported(f"the context of {pack.name} is only {context} tokens, so it has no use for routers")
    return network, blueprint


def _check_memory(workspace: Workspace, network: models.Decoder, blueprint: models.Blueprint, tokens: int) -> None:
    """The streams and a layer's inputs while fitting; two copies of the model for the report."""
    needed = 4 * (blueprint.parameters + max(blueprint.parameters, 2 * tokens * network.hidden))
    free = workspace.device.capabilities.memory_bytes
    if free is not None and needed > free:
        raise DeviceError(
            f"fitting this model needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free; "
            "close other programs, or fit on a larger machine and copy the pack"
        )


def _fit_blocks(
    dense: Dense, blocks: int, windows: Sequence[Sequence[int]], plan: Plan, checkpoint: Checkpoint, progress: Progress
) -> State:
    state = checkpoint.load() or State(np.stack([dense.embed(window) for window in windows]))
    if state.blocks:
        logging.getLogger("pyweb").warning(f"Carrying on from an earlier run, after layer {state.blocks} of {blocks}.")
    # Taking a window through a block is about as long as all its training steps.
    a_block, done = plan.epochs * (2 * len(windows) - 1), 0

    def advance(steps: int) -> None:
        nonlocal done
        done += steps
        progress("fit", done, blocks * a_block)

    while state.blocks < blocks:
        done = state.blocks * a_block
        advance(0)
        with np.errstate(all="ignore"):
            _fit_block(dense, windows, plan, state, advance)
        state.blocks += 1
        checkpoint.save(state)
    progress("fit", blocks * a_block, blocks * a_block)
    return state


def _fit_block(
    dense: Dense, windows: Sequence[Sequence[int]], plan: Plan, state: State, advance: Callable[[int], None]
) -> None:
    dash, lessons, example = plan.dash, [], None
    for window, stream in zip(windows, state.streams, strict=True):
        if trace := dense.advance(state.blocks, window, stream):
            lessons.append(teach(dash, trace))
            example = example or trace
        if not np.isfinite(stream).all():
            raise LoadError(f"layer {state.blocks} gives numbers that are not finite; convert the model again")
        advance(plan.epochs)
    if example is None:
        return
    *taught, held_out = lessons
    router = train(dash, example.layer, taught, plan.epochs, lambda: advance(1))
    angles = turns(dash, len(example.x))
    tensors = {
        "qk_proj.weight": np.concatenate([router.q_proj, router.k_proj]),
        "q_norm": router.q_norm,
        "k_norm": router.k_norm,
        "head_cls": router.head_cls,
        "constants": fit_constants(dash, example, Scoring(dash, router, taught[0], angles)),
    }
    state.tensors |= {example.layer.name + ROUTER + name: values for name, values in tensors.items()}
    state.captures[example.layer.name] = capture(dash, held_out, Scoring(dash, router, held_out, angles).scores)
