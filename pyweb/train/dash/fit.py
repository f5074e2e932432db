"""Fits a pack's routers one layer after another, with every window's residual stream in memory.

The tokens that routers are fitted on, and those that are held out.

What a fit ends with: how far the pack, as it now is on the disk, strays from dense attention.
"""

import ast
import hashlib
import logging
import random
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pyweb import models
from pyweb.engine.upload import upload
from pyweb.errors import BadArgument, DeviceError, LoadError, Unsupported
from pyweb.host.native.cpu import CpuDevice
from pyweb.loader import load, open_pack, open_tokenizer
from pyweb.nn.graph import Workspace
from pyweb.nn.ops import KvCache
from pyweb.results import Progress, no_progress
from pyweb.text.tokenizer import Tokenizer
from pyweb.train.corpus import Windows, built_in_text
from pyweb.train.dash.checkpoint import Checkpoint, State
from pyweb.train.dash.install import ROUTER, install, without_routers
from pyweb.train.dash.student import Scoring, fit_constants, train, turns
from pyweb.train.dash.teacher import Capture, Dense, capture, hardest_to_route, reach, teach
from pyweb.train.evaluation import LOGIT_ROWS, log_softmax
from pyweb.version import __version__
from pyweb.weights.atomic import locked
from pyweb.weights.dash import DashConfig
from pyweb.weights.pack import Pack

FEW_WINDOWS = 8
_MODULES = 60
_CODE_MODULES, _CODE_CHARACTERS = 10, 16_000


def default_texts() -> list[str]:
    """Prose and code that every machine has: the largest modules of Python's library, and their docstrings."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"), key=lambda path: (-path.stat().st_size, path))
    if not paths:
        raise LoadError("this Python has no source of its library to fit on; name a long text with --text")
    sources = [path.read_text("utf-8", "replace") for path in paths[:_MODULES]]
    code = [source[len(source) // 2 :][:_CODE_CHARACTERS] for source in sources[:_CODE_MODULES]]
    return [built_in_text(), *code, *map(_docstrings, sources)]


def choose_windows(tokenizer: Tokenizer, texts: Sequence[str], length: int, most: int) -> list[list[int]]:
    """Whole windows from anywhere in the texts: at most `most` to fit on, and then one to hold out."""
    windows = Windows(tokenizer, "\n\n".join(texts), length)
    whole = len(windows) - (len(windows) > 0 and len(windows[len(windows) - 1]) < length)
    if whole < 2:
        raise BadArgument(
            f"the text has {sum(map(len, windows)):,} tokens, and fitting takes at least {2 * length:,}; "
            "give more, or leave --text out"
        )
    if whole <= min(FEW_WINDOWS, most):
        logging.getLogger("pyweb").warning(
            f"The text is short, so the routers may choose badly on other text. Give {(most + 1) * length:,} tokens."
        )
    return [windows[index] for index in random.Random(0).sample(range(whole), min(whole, most + 1))]


def _docstrings(source: str) -> str:
    nodes = (
        node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
    )
    return "\n\n".join(filter(None, map(ast.get_docstring, nodes)))


@dataclass(frozen=True)
class Report:
    """All that was measured is of the held-out window, from position `first` up to `length`."""

    path: str
    fitted_tokens: int
    first: int
    length: int
    kl: float
    """The mean of KL(dense ‖ DASH), in nats."""
    top_token_agreement: float
    layers: Mapping[str, Capture]
    dense_layers: Sequence[str]
    """Those of `layers` whose routers were left out."""


async def divergence(folder: Path, tokens: Sequence[int], first: int, progress: Progress) -> tuple[float, float]:
    """The mean KL from position `first` on, and how often the top token is the same."""
    kl, agreeing, total = 0.0, 0, len(tokens) - first
    progress("measure", 0, total)
    async with (
        await load(folder, device="cpu", context=len(tokens)) as dense,
        await load(folder, device="cpu", context=len(tokens), attention="dash") as dash,
    ):
        for start in range(first, len(tokens), LOGIT_ROWS):
            seen = tokens[: start + LOGIT_ROWS]
            log_p, log_q = [log_softmax(await model.logits(seen, last=len(seen) - start)) for model in (dense, dash)]
            kl += float(np.sum(np.exp(log_p) * (log_p - log_q)))
            agreeing += int(np.sum(log_p.argmax(axis=1) == log_q.argmax(axis=1)))
            progress("measure", len(seen) - first, total)
    return kl / total, agreeing / total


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
