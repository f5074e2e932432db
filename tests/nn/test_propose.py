import numpy as np
import pytest

from pyweb.nn.graph import Graph
from pyweb.nn.ops.propose import propose
from pyweb.nn.ops.sampler import Sampler
from pyweb.nn.step import MAX_SEQUENCES, causal_rows, live_rows
from tests.nn.rig import only_on

SEAT_SLOTS = 1024
EIGHT = [*range(11, 19)]

# A sequence's tokens, and the drafts that must follow them.
DRAFTS = {
    "the longest match, though a shorter one is later": ([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 1, 2, 3], [4, 5, 6]),
    "the latest of equal matches": ([1, 2, 3, 8, 1, 2, 4, 5, 9, 1, 2], [4, 5]),
    "no row for a draft": ([1, 2, 1], []),
    "no match": ([1, 2, 3], [3, 3]),
    "one token": ([7], [7]),
    "a match that runs into its own drafts": ([9, 1, 2, 3, 1], [2, 3, 1, 2, 3, 1, 2]),
    "only the last eight tokens count": ([1, *EIGHT, 20, 2, *EIGHT, 21, 1, *EIGHT], [21]),
    "a match far into a long sequence": ([*range(100, 900), 700, 701], [702, 703]),
    "a match stops at the sequence's start": ([2, 3, 5, 2, 4, 0, 2], [4]),
}


def check(rig, cases, bucket, decodes):
    sampler = Sampler(rig.workspace, 1000, MAX_SEQUENCES * SEAT_SLOTS)
    history, blank, expected = np.zeros((MAX_SEQUENCES, SEAT_SLOTS), np.uint32), [], []
    for index, (tokens, drafts) in enumerate(cases):
        seat = (31 + 7 * index) % MAX_SEQUENCES
        rig.append(sampler, seat, seat * SEAT_SLOTS, tokens)
        history[seat, : len(tokens) + len(drafts)] = tokens + drafts
        blank.append(causal_rows([0] * (1 + len(drafts)), 0, seat * SEAT_SLOTS, seat))
        expected.append(causal_rows([tokens[-1], *drafts], len(tokens) - 1, seat * SEAT_SLOTS, seat))
    graph = Graph(rig.workspace, rig.step, bucket, 0, decodes)
    propose(graph, sampler)
    rig.set_rows(np.concatenate(blank), round=-1)
    step = rig.read(rig.step, [rig.link(graph)] * 3)
    assert live_rows(step).tolist() == np.concatenate(expected).tolist()
    assert step["round"] == 2
    np.testing.assert_array_equal(rig.read(sampler.history), history.ravel())


@only_on("naga-portable", "naga-software", "tint-portable")
def test_drafts_for_sequences_with_different_numbers_of_rows(gpu, cpu):
    for rig in cpu, gpu:
        check(rig, DRAFTS.values(), 32, decodes=False)


@only_on("naga-portable", "tint-portable")
@pytest.mark.parametrize(("sequences", "bucket"), [(3, 4), (32, 32)])
def test_without_drafts_each_row_gets_its_sequences_last_token(gpu, cpu, sequences, bucket):
    for rig in cpu, gpu:
        check(rig, [([*range(i, 2 * i + 1)], []) for i in range(sequences)], bucket, decodes=True)
