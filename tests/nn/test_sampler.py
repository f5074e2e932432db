"""The GPU's sampler against its reference, and both against the distribution that the filters define."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pytest

from pyweb.nn.graph import Graph
from pyweb.nn.ops.propose import propose
from pyweb.nn.ops.sampler import (
    MASK_EDGES,
    MASK_SLOTS,
    MAX_BIASES,
    NOT_FINITE,
    REJECTED,
    Sampler,
    Sampling,
    Stages,
    sample,
)
from pyweb.nn.step import MAX_SEQUENCES, causal_rows
from tests.nn.rig import normal, only_on

QWEN_VOCABULARY = 151_936
SEAT_SLOTS = 2048


@dataclass
class Chat:
    """A sequence in a step, whose rows all have the same logits."""

    logits: np.ndarray
    sampling: Sampling
    prompt: Sequence[int] = (0,)
    allowed: Sequence[int] | None = None
    drafts: Sequence[int] = ()
    slot: int = 0
    """Where it begins in the mask graph."""


def seat_of(index):
    return (2 + 29 * index) % MAX_SEQUENCES


def mask_of(allowed, vocabulary):
    return np.packbits(np.isin(range(-(-vocabulary // 32) * 32), allowed), bitorder="little").tobytes()


def decode(rig, chats, count, vocabulary=None, bucket=1, nodes=()):
    """The sampler after one submit of `count` steps, and its results: `[step, row, word]`."""
    sampler, rows = Sampler(rig.workspace, vocabulary or len(chats[0].logits), MAX_SEQUENCES * SEAT_SLOTS), []
    for node in nodes:
        sampler.store_mask(*node)
    for index, chat in enumerate(chats):
        seat = seat_of(index)
        sampler.start(seat, chat.sampling, len(chat.prompt))
        if chat.slot:
            sampler.use_mask(seat, chat.slot)
        rig.append(sampler, seat, seat * SEAT_SLOTS, chat.prompt)
        if chat.drafts:
            sampler.remember(seat * SEAT_SLOTS + len(chat.prompt), chat.drafts)
        if chat.allowed is not None:
            sampler.store_mask(1 + seat, mask_of(chat.allowed, sampler.vocabulary), {})
            sampler.use_mask(seat, 1 + seat)
        rows.append(causal_rows([chat.prompt[-1], *chat.drafts], len(chat.prompt) - 1, seat * SEAT_SLOTS, seat))
    logits = np.array([chat.logits for chat in chats for _ in range(1 + len(chat.drafts))])
    graph, stages = Graph(rig.workspace, rig.step, bucket, 0, decodes=True), Stages.of(each.sampling for each in chats)
    if advances := len(logits) == len(chats):
        propose(graph, sampler)
    sample(rig.input(graph, logits), sampler, stages)
    rig.set_rows(np.concatenate(rows), round=-1 if advances else 0)
    words = rig.read(sampler.results, [rig.link(graph)] * count)
    results, rest = np.split(words, [count * len(logits) * stages.result_words])
    assert not rest.any()
    return sampler, results.reshape(count, len(logits), -1)


def draw(rig, logits, sampling, count, history=(0,), vocabulary=None, allowed=None):
    return decode(rig, [Chat(logits, sampling, history, allowed)], count, vocabulary)[1][:, 0, 0]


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
    assert (int(step["count"]), step["rows"][0].tolist()[:5]) == (1, (found[-2], 13, 2 * SEAT_SLOTS, 14, 2))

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


@only_on("naga-software", "naga-portable", "tint-portable")
def test_each_row_of_a_step_samples_as_it_would_alone(gpu, cpu):
    samplings = [*SAMPLINGS.values(), Sampling(), replace(SAMPLINGS["top_k"], seed=7)]
    masks = [None, range(5, 1483, 3), None, range(700), None, [31, 32, 1482], [0, 31, 32, 700, 1481]]
    chats = [
        Chat(normal(i, 1500) * 2 - 3, sampling, range(i + 1), mask)
        for i, (sampling, mask) in enumerate(zip(samplings, masks, strict=True))
    ]
    chats.insert(3, Chat(np.where(np.arange(1500) == 9, np.nan, chats[0].logits), SAMPLINGS["all"]))
    expected = [draw(cpu, each.logits, each.sampling, 4, each.prompt, 1483, each.allowed).tolist() for each in chats]
    assert expected[3] == [NOT_FINITE] * 4
    for rig in cpu, gpu:
        assert decode(rig, chats, 4, 1483, bucket=16)[1][..., 0].T.tolist() == expected


@only_on("naga-software", "tint-portable")
def test_drafts_count_until_the_first_that_plain_decoding_would_not_give(gpu, cpu):
    logits, prompt = normal(3, 300) * 2, [4, 5, 6]
    sampling, top = Sampling(0.7, frequency_penalty=2.0, seed=8), int(np.argmax(logits))
    plain = draw(cpu, logits, sampling, 4, prompt).tolist()
    # The settings, the drafts, and the tokens that the step must add.
    cases = [
        (sampling, plain[:3], plain),
        (sampling, [plain[0] ^ 1, *plain[1:3]], plain[:1]),
        (sampling, [], plain[:1]),
        (sampling, [*plain[:2], plain[2] ^ 1], plain[:3]),
        (Sampling(), [top, top ^ 1, top, top], [top, top]),  # right again after a wrong one
    ]
    chats = [Chat(logits, settings, prompt, drafts=drafts) for settings, drafts, _ in cases]
    expected = [token for _, drafts, added in cases for token in added + [REJECTED] * (len(drafts) + 1 - len(added))]
    for rig in cpu, gpu:
        sampler, results = decode(rig, chats, 1, bucket=32)
        assert results.ravel().tolist() == expected
        history, lengths = rig.read(sampler.history).reshape(MAX_SEQUENCES, -1), rig.read(sampler.lengths)
        for index, (_, _, added) in enumerate(cases):
            assert history[seat_of(index), : lengths[seat_of(index)]].tolist() == prompt + added


@only_on("naga-software", "tint-software")
def test_each_seat_follows_the_edges_of_the_mask_graph(gpu, cpu):
    logits, last = np.arange(300, dtype=np.float32) / 100, MASK_SLOTS - 1  # The highest token that is allowed wins.
    nodes = [
        (1, mask_of([3, 40], 300), {3: 4, 40: 2}),
        (2, 0, {0: last}),
        (last, 299, {**dict.fromkeys(range(MASK_EDGES - 1), 1), 299: 3}),  # Its last edge is the one to take.
        (3, mask_of([31, 32], 300), {31: 1}),  # The token 32 has no edge, so the mask stays.
        (4, 31, {31: 1}),
        (5, 0, {}),  # An unused edge is not one for the token 0.
    ]
    chats = [Chat(logits, Sampling(), slot=slot) for slot in (1, 0, 4, 5)] + [Chat(logits, Sampling(5.0), slot=2)]
    for rig in cpu, gpu:
        *greedy, drawn = decode(rig, chats, 6, bucket=8, nodes=nodes)[1][..., 0].T.tolist()
        assert greedy == [[40, 0, 299, 32, 32, 32], [299] * 6, [31, 40, 0, 299, 32, 32], [0] * 6]
        assert drawn[:2] == [0, 299]
        assert drawn[2] in (31, 32)


def greedy_by_the_book(chat, count):
    """Transformers' bias and repetition penalty, and then the formula in OpenAI's documentation."""
    sampling, biases, reply = chat.sampling, dict(chat.sampling.logit_bias), []

    def score(token):
        logit = float(chat.logits[token]) + biases.get(token, 0)
        if token in chat.prompt or token in reply:
            logit = logit * sampling.repetition_penalty if logit < 0 else logit / sampling.repetition_penalty
        return logit - reply.count(token) * sampling.frequency_penalty - (token in reply) * sampling.presence_penalty

    for _ in range(count):
        reply.append(max(range(1100), key=score))
    return reply


@only_on("naga-software", "tint-portable")
def test_penalties_and_biases(gpu, cpu):
    logits = normal(4, 1120) * 2
    best = np.argsort(-logits[:1100])[:4].tolist()
    prompt = [*range(300, 600), best[0], best[0], best[2], 1100 + best[0]]  # The last is past the vocabulary.
    most_biases = (*((token, -0.5) for token in range(MAX_BIASES - 1)), (1099, 7.5 - float(logits[1099])))
    chats = [
        Chat(logits, Sampling(presence_penalty=0.9), prompt),
        Chat(logits, Sampling(frequency_penalty=0.3), prompt),
        Chat(logits, Sampling()),
        Chat(logits - 9, Sampling(repetition_penalty=1.4, presence_penalty=-0.2, frequency_penalty=0.25), prompt),
        Chat(logits, Sampling(repetition_penalty=1.3, logit_bias=((best[0], -100), (best[2], 2), (300, 5))), prompt),
        Chat(logits, Sampling(frequency_penalty=0.6, logit_bias=most_biases)),
    ]
    expected = [greedy_by_the_book(chat, 10) for chat in chats]
    assert len({tuple(reply) for reply in expected}) == len(chats)
    assert 1099 in expected[-1]
    for rig in cpu, gpu:
        sampler, results = decode(rig, chats, 10, 1100, bucket=8)
        assert results[..., 0].T.tolist() == expected
    assert not gpu.read(sampler.tallies(8)).any()


@pytest.mark.parametrize(
    ("device", "vocabulary"),
    [("naga-software", 1483), ("naga-software", 6), ("naga-portable", 1483), ("tint-portable", 1483)],
    indirect=["device"],
)
def test_logprobs_are_a_log_softmax_of_the_plain_logits(gpu, cpu, vocabulary):
    logits = normal(5, 5, vocabulary + 17) * 3
    logits[0, vocabulary:] = 14  # rows that the tokenizer has no token for
    logits[1, 3:vocabulary:128] = 12  # ties, several of which fall to one thread
    logits[2] = 0
    logits[3] -= 200
    chats = [
        Chat(logits[0], Sampling(logprobs=5)),
        Chat(logits[1], Sampling(2.0, frequency_penalty=1.0, logit_bias=((3, -100),), seed=1, logprobs=20)),
        Chat(logits[2], Sampling(logprobs=20), allowed=[4, 5]),
        Chat(logits[3], Sampling(0.5, seed=2, logprobs=1)),
        Chat(logits[4], Sampling(logprobs=0)),
        Chat(logits[4], Sampling(1.0, seed=3)),
    ]
    tokens = [draw(cpu, x.logits, replace(x.sampling, logprobs=None), 2, [0], vocabulary, x.allowed) for x in chats]
    for rig in cpu, gpu:
        _, results = decode(rig, chats, 2, vocabulary, bucket=8)
        np.testing.assert_array_equal(results[..., 0].T, tokens)
        for chat, steps in zip(chats, results.swapaxes(0, 1), strict=True):
            logprobs = chat.logits - np.log(np.exp(chat.logits.astype(np.float64)).sum())
            best = sorted(range(vocabulary), key=(-logprobs).__getitem__)[: chat.sampling.logprobs or 0]
            for words in steps:
                assert words[2::2][: len(best)].tolist() == best
                found = words.view(np.float32)[1::2][: 1 + len(best)]
                np.testing.assert_allclose(found, logprobs[[words[0], *best]], atol=1e-4)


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
