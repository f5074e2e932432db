"""Trains a pack's DASH routers layer by layer, with every window's residual stream in memory."""

import ast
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
from pyweb.host.native.files import sha256_hex
from pyweb.loader import load, open_pack, open_tokenizer
from pyweb.nn.graph import Workspace
from pyweb.nn.ops import KvCache
from pyweb.results import Progress, no_progress
from pyweb.text.tokenizer import Tokenizer
from pyweb.train.corpus import Windows, built_in_text, check_vocabulary
from pyweb.train.dash.checkpoint import Checkpoint, State
from pyweb.train.dash.install import ROUTER, install, without_routers
from pyweb.train.dash.student import RouterPass, fit_constants, rope_table, train
from pyweb.train.dash.teacher import Recall, Teacher, attention_recall, make_example
from pyweb.train.evaluation import evaluate
from pyweb.version import __version__
from pyweb.weights.atomic import locked
from pyweb.weights.dash import DashConfig
from pyweb.weights.pack import Pack

_METHOD = 2  # Part of a checkpoint's key. Raise it when the training changes, so that no fit mixes two methods.
_FEW_WINDOWS = 8
_MODULES = 60  # The default text has the docstrings of this many modules, and an excerpt of code from the first few.
_CODE_MODULES, _CODE_CHARACTERS = 10, 16_000
_LOG = logging.getLogger("pyweb")


@dataclass(frozen=True)
class Plan:
    """The training's settings. `length` is the tokens in a window, if the model's context holds as many."""

    length: int = 4096
    windows: int = 24
    epochs: int = 12
    # With this RoPE base a third of the channels hardly rotate within a window, so they match at any distance.
    dash: DashConfig = DashConfig(theta=1e6)  # noqa: RUF009 (it is frozen)


@dataclass(frozen=True)
class Report:
    """The result of a fit, measured on the held-out window from position `first` up to `length`."""

    path: str
    fitted_tokens: int
    first: int
    length: int
    kl: float  # the mean of KL(dense ‖ DASH), in nats
    top_token_agreement: float
    layers: Mapping[str, Recall]
    dense_layers: Sequence[str]  # those of `layers` whose routers were left out


async def fit_routers(
    folder: Path,
    texts: Sequence[str],
    plan: Plan | None = None,
    progress: Progress = no_progress,
    dense_layers: int | None = None,
) -> Report:
    """Trains and installs routers in the pack that `pack_folder` returned. The worst `dense_layers` stay dense."""
    plan = plan or Plan()
    with locked(folder, lambda: progress("wait", 0, 1)):
        pack = await open_pack(folder)
        network, blueprint = _build(pack, plan)
        layers = _full_layers(blueprint)
        if dense_layers is None:
            dense_layers = usual_dense_layers(layers)
        elif not 0 <= dense_layers < layers:
            raise BadArgument(f"this model has {layers} layer(s) to route; --dense-layers must be 0 to {layers - 1}")
        length = blueprint.context // plan.dash.block * plan.dash.block
        windows = _training_windows(await open_tokenizer(pack), texts, length, plan.windows)
        check_vocabulary(windows, network.vocabulary)
        inputs = __version__, _METHOD, without_routers(pack.manifest).encode(), plan, windows
        checkpoint = Checkpoint(folder, sha256_hex(repr(inputs).encode()))
        try:
            with closing(Workspace(CpuDevice())) as workspace:
                _check_memory(workspace, network, blueprint, len(windows) * length)
                await upload(workspace, blueprint, pack, progress)
                teacher = Teacher(workspace, network, blueprint, length)
                state = _fit_blocks(teacher, windows, plan, checkpoint, progress)
        except MemoryError as error:
            raise DeviceError("the machine ran out of memory; close other programs, and run this again") from error
        # Layers are ranked by recall lost against the best choice of blocks; diffuse attention alone costs little.
        gaps = {layer: recall.router - recall.oracle for layer, recall in state.recalls.items()}
        unrouted = sorted(gaps, key=gaps.__getitem__)[:dense_layers]
        routed = tuple(layer for layer in gaps if layer not in unrouted)
        tensors = {name: values for name, values in state.tensors.items() if name.partition(ROUTER)[0] in routed}
        install(folder, replace(plan.dash, layers=routed), tensors)
        checkpoint.remove()
    first = 2 * plan.dash.rows_read
    async with (
        await load(folder, device="cpu", context=length) as dense,
        await load(folder, device="cpu", context=length, attention="dash") as dash,
    ):
        quality = await evaluate(dash, dense, windows[-1:], slice(first, None), progress)
    assert quality.kl is not None and quality.top_token_agreement is not None
    tokens = (len(windows) - 1) * length
    return Report(str(folder), tokens, first, length, quality.kl, quality.top_token_agreement, state.recalls, unrouted)


def default_texts() -> list[str]:
    """Prose and code that every machine has: the largest modules of Python's library, and their docstrings."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"), key=lambda path: (-path.stat().st_size, path))
    if not paths:
        raise LoadError("this Python has no source of its library to fit on; name a long text with --text")
    sources = [path.read_text("utf-8", "replace") for path in paths[:_MODULES]]
    code = [source[len(source) // 2 :][:_CODE_CHARACTERS] for source in sources[:_CODE_MODULES]]
    return [built_in_text(), *code, *map(_docstrings, sources)]


def usual_dense_layers(layers: int) -> int:
    """How many layers stay dense by default. A few layers retrieve by content, and cause most of DASH's error."""
    return round(layers / 10)


def _docstrings(source: str) -> str:
    kinds = ast.Module, ast.ClassDef, ast.FunctionDef
    nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, kinds))
    return "\n\n".join(filter(None, map(ast.get_docstring, nodes)))


def _training_windows(tokenizer: Tokenizer, texts: Sequence[str], length: int, most: int) -> list[list[int]]:
    """Samples full-length windows from the joined texts: at most `most` to train on, and a last one to hold out."""
    windows = Windows(tokenizer, "\n\n".join(texts), length)
    whole = len(windows) - (len(windows) > 0 and len(windows[len(windows) - 1]) < length)
    if whole < 2:
        raise BadArgument(
            f"the text has {sum(map(len, windows)):,} tokens, and fitting takes at least {2 * length:,}; "
            "give more, or leave --text out"
        )
    if whole <= min(_FEW_WINDOWS, most):
        _LOG.warning(
            f"The text is short, so the routers may choose badly on other text. Give {(most + 1) * length:,} tokens."
        )
    return [windows[index] for index in random.Random(0).sample(range(whole), min(whole, most + 1))]


def _full_layers(blueprint: models.Blueprint) -> int:
    return sum(isinstance(cache, KvCache) and not cache.heads.window for cache in blueprint.caches)


def _build(pack: Pack, plan: Plan) -> tuple[models.Decoder, models.Blueprint]:
    if pack.pooling is not None:
        raise Unsupported(f"{pack.name} is an embedding model; only models that generate can have routers")
    context = min(plan.length, models.build(pack.config, dash=plan.dash)[1].context)
    network, blueprint = models.build(pack.config, context, embeds=True)  # the output head is never run
    if not (isinstance(network, models.Decoder) and _full_layers(blueprint)):
        raise Unsupported(f"no layer of {pack.name} attends to the whole context; use it without routers")
    if context < 2 * plan.dash.rows_read + plan.dash.block:
        raise Unsupported(f"the context of {pack.name} is only {context} tokens; use it without routers")
    return network, blueprint


def _check_memory(workspace: Workspace, network: models.Decoder, blueprint: models.Blueprint, tokens: int) -> None:
    """Training holds the model, the residual streams and a layer's inputs. The final evaluation holds two models."""
    needed = 4 * (blueprint.parameters + max(blueprint.parameters, 2 * tokens * network.hidden))
    free = workspace.device.capabilities.memory_bytes
    if free is not None and needed > free:
        raise DeviceError(
            f"fitting this model needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free; "
            "close other programs, or fit on a larger machine and copy the pack"
        )


def _fit_blocks(
    teacher: Teacher, windows: Sequence[Sequence[int]], plan: Plan, checkpoint: Checkpoint, progress: Progress
) -> State:
    blocks = len(teacher.network.blocks)
    state = checkpoint.load() or State(np.stack([teacher.embed(window) for window in windows]))
    if state.blocks:
        _LOG.warning(f"Carrying on from an earlier run, after layer {state.blocks} of {blocks}.")
    # Progress counts training steps. A window's pass through the teacher takes about as long as `epochs` of them.
    per_block, done = plan.epochs * (2 * len(windows) - 1), 0

    def advance(steps: int) -> None:
        nonlocal done
        done += steps
        progress("fit", done, blocks * per_block)

    while state.blocks < blocks:
        done = state.blocks * per_block
        advance(0)
        with np.errstate(all="ignore"):
            _fit_block(teacher, windows, plan, state, advance)
        state.blocks += 1
        checkpoint.save(state)
    progress("fit", blocks * per_block, blocks * per_block)
    return state


def _fit_block(
    teacher: Teacher, windows: Sequence[Sequence[int]], plan: Plan, state: State, advance: Callable[[int], None]
) -> None:
    dash, examples, sample = plan.dash, [], None
    for window, stream in zip(windows, state.streams, strict=True):
        if activations := teacher.run_block(state.blocks, window, stream):
            examples.append(make_example(dash, activations))
            sample = sample or activations
        if not np.isfinite(stream).all():
            raise LoadError(f"layer {state.blocks} gives numbers that are not finite; convert the model again")
        advance(plan.epochs)
    if sample is None:
        return
    *training, held_out = examples
    router = train(dash, sample.layer, training, plan.epochs, lambda: advance(1))
    rope = rope_table(dash, len(sample.x))
    tensors = {
        "qk_proj.weight": np.concatenate([router.q_proj, router.k_proj]),
        "q_norm": router.q_norm,
        "k_norm": router.k_norm,
        "head_cls": router.head_cls,
        "constants": fit_constants(dash, sample, RouterPass(dash, router, training[0], rope)),
    }
    state.tensors |= {sample.layer.name + ROUTER + name: values for name, values in tensors.items()}
    state.recalls[sample.layer.name] = attention_recall(dash, held_out, RouterPass(dash, router, held_out, rope).scores)
