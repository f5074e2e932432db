"""Drafts are used only while they pay, on a GPU whose steps take made-up times."""

import pytest

from pyweb.engine.speculation import StepCost, choose_drafts


def bucket(rows):
    return next(size for size in (1, 4, 8, 16, 32) if size >= rows)


def share_with_drafts(cost, hit_rates, row_cost, batches=1000):
    """Runs batches in which each further row adds `row_cost` of a one-row step."""
    drafted = 0
    for _ in range(batches):
        drafts = sum(choose_drafts(hit_rates, cost))
        rows, drafted = len(hit_rates) + drafts, drafted + (drafts > 0)
        cost.observe(rows, 2, 2 * 0.004 * (1 + row_cost * (bucket(rows) - 1)))
    return drafted / batches


@pytest.mark.parametrize("plain_batches_first", [0, 50])
@pytest.mark.parametrize("sequences", [1, 3])
def test_drafts_stop_if_they_measure_slow_and_go_on_if_they_measure_fast(plain_batches_first, sequences):
    shares = []
    for row_cost in 0.9, 0.03:
        cost = StepCost("hardware", bucket)
        if plain_batches_first:
            assert share_with_drafts(cost, [0.0], row_cost, plain_batches_first) == 0
        shares.append(share_with_drafts(cost, [0.7] * sequences, row_cost))
    assert shares[0] < 0.05
    assert shares[1] > 0.95


def test_drafts_that_were_slow_are_tried_again():
    cost = StepCost("hardware", bucket)
    assert share_with_drafts(cost, [0.7], row_cost=0.9) < 0.05
    share_with_drafts(cost, [0.7], row_cost=0.03, batches=3000)
    assert share_with_drafts(cost, [0.7], row_cost=0.03) > 0.95


def test_one_stall_does_not_stop_drafts():
    cost = StepCost("hardware", bucket)
    share_with_drafts(cost, [0.7], row_cost=0.03, batches=100)
    before = choose_drafts([0.7], cost)
    cost.observe(1 + before[0], 2, 5.0)
    assert choose_drafts([0.7], cost) == before != [0]
