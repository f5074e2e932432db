import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from pyweb import models
from pyweb.engine.upload import upload
from pyweb.host.native.cpu import CpuDevice
from pyweb.loader import open_pack
from pyweb.nn.graph import Workspace
from pyweb.nn.ops import Heads
from pyweb.nn.ops.dash import index_reference, summarize
from pyweb.nn.ops.norm import norm_reference
from pyweb.results import no_progress
from pyweb.train.dash import teacher
from pyweb.train.dash.student import _SIGMAS, RouterPass, RouterWeights, fit_constants, rope_table, train
from pyweb.train.dash.teacher import (
    Activations,
    AttentionLayer,
    Example,
    Teacher,
    attention_recall,
    make_example,
    routable,
)
from pyweb.weights.dash import DashConfig
from tests.support import LOGITS_TOLERANCE, TINY, relative_error, transformers_logits

DASH = DashConfig(width=16, block=16, top_k=3, local_blocks=1, theta=1e6)
LENGTH, HIDDEN = 256, 12
HEADS = Heads(queries=2, kv=1, width=HIDDEN, scale=1.0, rotated=HIDDEN)


def random_problem():
    random = np.random.default_rng(0)
    router = RouterWeights(*random.normal(size=(2, 16, HIDDEN)), *random.normal(0, 0.5, (3, 16)))
    candidates = routable(DASH, np.arange(DASH.rows_read, LENGTH), np.arange(0, LENGTH, 16))
    return router, Example(random.normal(size=(LENGTH, HIDDEN)), random.random(candidates.shape) * candidates)


def activations_of(x, q, k, v):
    """The layer's projections are zero, so a router's initial weights learn nothing from them."""
    layer = AttentionLayer(
        "layer", HEADS, np.zeros((HEADS.projected, HIDDEN), np.float32), np.ones((LENGTH, HIDDEN // 2, 2))
    )
    return Activations(layer, *(each.astype(np.float32) for each in (x, np.stack([q, q], 1), k[:, None], v[:, None])))


@pytest.mark.parametrize("name", RouterWeights._fields)
def test_the_gradient_matches_finite_differences(name):
    (router, example), rope = random_problem(), rope_table(DASH, LENGTH)
    direction = np.random.default_rng(1).normal(size=getattr(router, name).shape)

    def loss(step):
        scores = RouterPass(DASH, router._replace(**{name: getattr(router, name) + step * direction}), example, rope)
        logs = scores.scores - np.logaddexp.reduce(scores.scores, axis=1, keepdims=True)
        return -np.sum(example.mass[example.mass > 0] * logs[example.mass > 0]) / example.mass.sum()

    derivative = np.vdot(getattr(RouterPass(DASH, router, example, rope).gradient(), name), direction)
    assert derivative == pytest.approx((loss(1e-5) - loss(-1e-5)) / 2e-5, rel=1e-5)


def test_what_is_trained_is_what_the_engine_runs():
    (router, example), rope = random_problem(), rope_table(DASH, LENGTH)
    router_pass, rotations = RouterPass(DASH, router, example, rope), np.moveaxis(rope, 0, -1)
    queries = index_reference(example.x @ router.q_proj.T, router.q_norm, DASH.eps, rotations)
    keys = index_reference(example.x @ router.k_proj.T, router.k_norm, DASH.eps, rotations)
    assert relative_error(router_pass.queries, queries[DASH.rows_read :]) < 1e-6
    assert relative_error(router_pass.summaries, summarize(keys.reshape(-1, 16, 16), router.head_cls)) < 1e-6


def test_an_example_holds_the_mass_between_the_sink_and_the_window():
    x = np.zeros((LENGTH, HIDDEN))
    mass = make_example(DASH, activations_of(x, x, x, x)).mass
    # Attention is even. At position 100 the window begins at row 85.
    np.testing.assert_allclose(mass[100 - DASH.rows_read] * 101, [0, 16, 16, 16, 16, 5, *[0] * 10], rtol=1e-5)


def test_a_router_learns_to_find_the_block_that_a_query_asks_for():
    random = np.random.default_rng(0)

    def example():
        """Six channels hold the topic of a token's block, and six the topic that the token asks about."""
        topics = random.normal(size=(LENGTH // 16, 6))
        topics *= 3 / np.linalg.norm(topics, axis=1, keepdims=True)
        held, asked = topics.repeat(16, axis=0), topics[random.integers(np.arange(LENGTH) // 16 + 1)]
        x = np.hstack([held, asked])
        return activations_of(x, np.hstack([asked, 0 * asked]), np.hstack([held, 0 * held]), x)

    windows = [example() for _ in range(13)]
    *training, unseen = (make_example(DASH, activations) for activations in windows)
    router = train(DASH, windows[0].layer, training, 12, lambda: None)
    shares = attention_recall(DASH, unseen, RouterPass(DASH, router, unseen, rope_table(DASH, LENGTH)).scores)
    assert shares.window < 0.6
    assert shares.oracle - 0.05 < shares.router <= shares.oracle


def test_the_prior_is_used_only_where_it_helps():
    x, blocks = np.zeros((LENGTH, HIDDEN)), np.arange(LENGTH) // 16
    summaries = np.zeros((LENGTH // 16, 16), np.float32)
    summaries[1:3, 0] = 16, 8
    router_pass = SimpleNamespace(queries=np.ones((LENGTH, 16), np.float32), summaries=summaries)

    def sigma(values):
        return fit_constants(DASH, activations_of(x, x, x, x + values[:, None]), router_pass)[2]

    # Blocks 1 and 2 are chosen, and the prior favours 1. That helps if the unread blocks are like it.
    assert sigma(np.where(blocks == 2, -1, 1)) < _SIGMAS[0]
    assert sigma(np.where(blocks == 1, -1, 1)) == _SIGMAS[0]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "hunyuan", "qwen3_5", "olmo2", "lfm3"])
def test_a_block_at_a_time_gives_the_logits_of_transformers(family, monkeypatch):
    monkeypatch.setattr(teacher, "_CHUNK", 13)
    tokens, expected = transformers_logits(family)
    pack, workspace = asyncio.run(open_pack(TINY / family, "f16")), Workspace(CpuDevice())
    network, blueprint = models.build(pack.config, len(tokens))
    asyncio.run(upload(workspace, blueprint, pack, no_progress))
    dense = Teacher(workspace, network, blueprint, len(tokens))
    other, stream = dense.embed(tokens[::-1]), dense.embed(tokens)
    for block in range(len(network.blocks)):
        dense.run_block(block, tokens[::-1], other)  # Another window must not affect the next.
        dense.run_block(block, tokens, stream)
    states = norm_reference(stream, network.norm.weight.array, network.norm.eps, network.norm.offset)
    assert relative_error(states @ network.head.weight.expanded.array.T, expected) < LOGITS_TOLERANCE
    workspace.close()
