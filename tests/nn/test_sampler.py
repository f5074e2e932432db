"""The GPU's sampler against its reference, and both against the distribution that the filters define."""

import numpy as np
import pytest

from pyweb.nn.graph import Graph
from pyweb.nn.ops.propose import propose
from pyweb.nn.ops.sampler import NOT_FINITE, Sampler, Sampling, Stages, sample
from pyweb.nn.step import causal_rows
from tests.nn.rig import normal, only_on

QWEN_VOCABULARY = 151_936


def draw(rig, logits, sampling, count, history=(0,), vocabulary=None, allowed=None):
    """The tokens of one submit of `count` decode steps, whose logits are all the same."""
    sampler, seat, start = Sampler(rig.workspace, vocabulary or len(logits), 2048), 2, 64
    sampler.start(seat, sampling, len(history))
    sampler.remember(start, history)
    rig.device.write(sampler.lengths.buffer, seat * 4, np.uint32(len(history)).tobytes())
    if allowed is not None:
        sampler.allow(seat, mask_of(sampler, allowed))
    graph = Graph(rig.workspace, rig.step, 1, 0)
    propose(graph, sampler)
    sample(rig.input(graph, logits[None]), sampler, Stages.of([sampling]))
    program = rig.link(graph)
    rig.set_rows(causal_rows([0], 0, start, seat), round=-1)
    return rig.read(sampler.results, [program] * count)[:count]


def mask_of(sampler, allowed):
    return np.packbits(np.isin(range(sampler.allowed.shape[1] * 32), allowed), bitorder="little").tobytes()


SAMPLINGS = {
    "greedy": Sampling(repetition_penalty=1.7),
    "min_p": Sampling(1.3, min_p=0.05, seed=2**40 + 1),
    "top_k": Sampling(2.0, top_k=17, seed=2),
    "top_p": Sampling(0.8, top_p=0.6, repetition_penalty=1.2, seed=3),
    "all": Sampling(3.0, top_k=200, top_p=0.3, min_p=0.01, repetition_penalty=1.1, seed=-4),
}


@pytest.mark.parametrize(
    ("device", "name"),
    [
        *((device, name) for device in ("naga-software", "tint-software") for name in SAMPLINGS),
        *((device, name) for device in ("naga-portable", "tint-portable") for name in ("greedy", "all")),
    ],
    indirect=["device"],
)
def test_the_same_tokens_as_the_reference(gpu, cpu, name):
    sampling, logits = SAMPLINGS[name], normal(0, 1500) * 2 - 3
    logits[1483:] = 50  # rows that the tokenizer has no token for
    history = np.argsort(-logits[:1483])[:3].tolist()
    found, expected = (draw(rig, logits, sampling, 12, history, vocabulary=1483) for rig in (gpu, cpu))
    assert found.tolist() == expected.tolist()
    assert len(set(found.tolist())) > 3
    assert found.max() < 1483
    step = gpu.read(gpu.step)
    assert (int(step["count"]), step["rows"][0].tolist()) == (1, (found[-2], 13, 64, 14, 2))

    # A mask acts before the filters: as if the other tokens had hopeless logits, also where fewer than top_k are left.
    for allowed in [1482], [0, 31, 32, 700, 1481], range(5, 1483, 3):
        hopeless = np.where(np.isin(range(1500), allowed), logits, np.float32(-1e4))
        expected = draw(cpu, hopeless, sampling, 12, history, vocabulary=1483).tolist()
        assert set(expected) <= set(allowed)
        for rig in gpu, cpu:
            assert draw(rig, logits, sampling, 12, history, 1483, allowed).tolist() == expected


@only_on("naga-software", "tint-software")
def test_ties_and_logits_that_are_not_finite(gpu, cpu):
    logits = np.zeros(1500, np.float32)
    logits[[1400, 77, 300]] = 1
    for rig in gpu, cpu:
        assert draw(rig, logits, Sampling(), 1).tolist() == [77]
        for bad in np.nan, np.inf:
            broken = np.where(np.arange(1500) == 1234, bad, logits)
            assert draw(rig, broken, Sampling(), 1).tolist() == [NOT_FINITE]
            assert draw(rig, broken, Sampling(1.0), 1).tolist() == [NOT_FINITE]


@only_on("naga-portable")
def test_a_nearly_flat_vocabulary_draws_what_the_reference_draws(gpu, cpu):
    logits, sampling = normal(1, QWEN_VOCABULARY) / 100, Sampling(1.0, top_k=120_000, top_p=0.75, seed=5)
    assert draw(gpu, logits, sampling, 2).tolist() == draw(cpu, logits, sampling, 2).tolist()


def chi_squared(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    expected = probabilities[probabilities > 0] * len(tokens)
    return ((counts[probabilities > 0] - expected) ** 2 / expected).sum()


@only_on("naga-software")
@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(1.0), [40, 25, 15, 10, 6, 4]),
        (Sampling(0.5), [1600, 625, 225, 100, 36, 16]),
        (Sampling(1.0, top_k=3), [40, 25, 15, 0, 0, 0]),
        (Sampling(1.0, top_p=0.81), [40, 25, 15, 10, 0, 0]),
        (Sampling(1.0, top_k=3, top_p=0.81), [40, 25, 0, 0, 0, 0]),  # top-p is a share of what top-k left
        (Sampling(0.5, top_p=0.81), [1600, 625, 0, 0, 0, 0]),  # and comes after the temperature
        (Sampling(1.0, min_p=0.14), [40, 25, 15, 10, 6, 0]),
    ],
)
def test_the_distribution(gpu, cpu, sampling, weights):
    logits = np.log(np.float32([40, 25, 15, 10, 6, 4]))
    for rig in gpu, cpu:
        # With five degrees of freedom, chance passes 20.5 once in a thousand.
        assert chi_squared(draw(rig, logits, sampling, 1024), np.array(weights) / sum(weights)) < 20.5


@only_on("naga-software")
@pytest.mark.parametrize("top_p", [1.0, 0.5])
def test_a_nearly_flat_distribution_has_no_hidden_top_k(gpu, top_p):
    logits = normal(2, QWEN_VOCABULARY) / 100
    order = np.argsort(-logits)
    mass_before = np.empty(QWEN_VOCABULARY)
    mass_before[order] = np.cumsum(np.exp(logits[order].astype(np.float64))) - np.exp(logits[order])
    mass_before /= np.exp(logits.astype(np.float64)).sum()
    tenths = (mass_before[draw(gpu, logits, Sampling(1.0, top_p=top_p, seed=6), 256)] * 10).astype(int)
    # With nine degrees of freedom, chance passes 27.9 once in a thousand.
    assert chi_squared(tenths, np.where(np.arange(10) < top_p * 10, 0.1 / top_p, 0)) < 27.9
