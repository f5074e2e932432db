"""Seeded properties of the scheduler and the block manager, on a simulated device that checks every page."""

import random
from collections import Counter

import pytest

from pyweb.engine.sequence import Sequence
from pyweb.nn.ops.sampler import Sampling
from tests.engine.simulation import END, PAGE, SEATS, VOCABULARY, Matcher, Simulation, activations_alone, tokens_alone

MIXES = ["full", "window", "state", "full window", "full state", "window state", "full window state"]
CONTEXT = 72
SEEDS = 20


@pytest.fixture(autouse=True)
def miniature(monkeypatch):
    monkeypatch.setattr("pyweb.engine.block_manager.PAGE", PAGE)
    monkeypatch.setattr("pyweb.engine.scheduler.PAGE", PAGE)
    monkeypatch.setattr("pyweb.engine.scheduler.MAX_SEQUENCES", SEATS)


def noise(rng, count):
    return rng.choices(range(1, VOCABULARY), k=count)


def random_request(rng, earlier, simulation):
    """A sequence that often begins like an earlier one, and what it would get alone."""
    opening = rng.choice(earlier).tokens if earlier and rng.random() < 0.75 else []
    prompt = opening[: rng.choice([len(opening), rng.randint(0, len(opening))])] + noise(rng, rng.choice([0, 1, 5, 20]))
    prompt = prompt[: rng.choice([30, 30, CONTEXT - 1])] or [1]
    model = [*simulation.memory], simulation.window
    if rng.random() < 0.1:
        sequence, last = Sequence(prompt, 0), rng.randint(1, len(prompt))
        sequence.logits = [None] * last
        return sequence, activations_alone(prompt, *model, [])[-last:]
    max_tokens, seed = min(rng.choice([1, 2, 10, 30, CONTEXT]), CONTEXT - len(prompt)), rng.randrange(4)
    script = rng.choices(["free", "forced", "forced", "masked"], k=rng.randint(1, 8)) if rng.random() < 0.4 else None
    end_tokens, sampling = rng.choice([(), (END,)]), Sampling(seed=seed, logprobs=rng.choice([None, None, 0]))
    boundaries = sorted(rng.sample(range(1, len(prompt) + 1), min(rng.randrange(4), len(prompt))))
    sequence = Sequence(prompt, max_tokens, sampling, end_tokens, script and Matcher(script), boundaries, True)
    return sequence, tokens_alone(prompt, max_tokens, seed, end_tokens, script and Matcher(script), *model)


def random_traffic(mix, seed):
    rng = random.Random(seed)
    pages = CONTEXT // PAGE + rng.choice([0, 0, 3, 30])
    limits = {name: rng.choice([1, 2, 4, 12, 12, 12]) if name == "state" else pages for name in mix.split()}
    simulation = Simulation(limits, rng.choice([1, 3, 8, 9, 20]), rng.choice([4, 16, 40]), rng.choice([1, 3]))
    scheduler, counts, expected, paused = simulation.scheduler, simulation.counts, {}, []
    arrivals = rng.choice([0.1, 0.6])

    def callers():
        while len(expected) < 14 and rng.random() < arrivals:
            sequence, alone = random_request(rng, [*expected], simulation)
            expected[sequence] = alone
            if not sequence.finished:
                scheduler.add(sequence)
        if rng.random() < 0.08 and (wanted := [each for each in expected if each.wanted and not each.finished]):
            paused.append(rng.choice(wanted))
            scheduler.abort(paused[-1])
            counts["pauses"] += 1
        if paused and rng.random() < 0.2 and not (sequence := paused.pop(rng.randrange(len(paused)))).finished:
            scheduler.add(sequence)

    simulation.meanwhile = callers
    for _ in range(5000):
        callers()
        simulation.turn(steps=rng.choice([1, 2, 5]))
        if len(expected) == 14 and not (paused or simulation.busy):
            break
    for sequence, alone in expected.items():
        assert (sequence.finished, sequence.failure) == (True, None)
        assert (sequence.tokens if sequence.logits is None else sequence.logits) == alone
        counts.update(cached=sequence.cached_tokens, accepted=sequence.accepted_tokens)
        counts.update(rejected=sequence.drafted_tokens - sequence.accepted_tokens)
    assert not any(pool.held for pool in simulation.blocks.pools.values())
    counts.update(preemptions=scheduler.preemptions, evictions=simulation.blocks.evictions)
    return counts


@pytest.mark.parametrize("mix", MIXES)
def test_random_traffic_gets_the_tokens_that_it_would_get_alone(mix):
    counts = Counter()
    for seed in range(SEEDS):
        try:
            counts += random_traffic(mix, seed)
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    happened = {"copies", "void entries", "pauses", "cached", "evictions"}
    happened |= {"preemptions"} if "full" in mix else set()
    happened |= set() if "state" in mix else {"accepted", "rejected", "edges followed"}
    assert happened <= {name for name, count in counts.items() if count >= 5}


@pytest.mark.parametrize("mix", ["full", "full window", "full state"])
def test_the_mask_graph_can_be_cleared_while_sequences_run_ahead(mix, monkeypatch):
    slots, counts = SEATS + 6, Counter()
    monkeypatch.setattr("pyweb.engine.mask_graph.MAX_SEQUENCES", SEATS)
    monkeypatch.setattr("pyweb.engine.mask_graph.MASK_SLOTS", slots)
    monkeypatch.setattr("pyweb.engine.mask_graph.MASK_EDGES", 2)
    for seed in range(SEEDS):
        rng, simulation, expected = random.Random(seed), roomy(mix), {}
        scheduler = simulation.scheduler
        scripts = [rng.choices(["free", "forced", "masked", "masked"], k=rng.randint(2, 5)) for _ in range(2)]
        for _ in range(10):
            prompt, script = noise(rng, 5), rng.choice(scripts)
            scheduler.add(sequence := Sequence(prompt, 40, matcher=Matcher(script)))
            expected[sequence] = tokens_alone(prompt, 40, 0, (), Matcher(script), mix.split(), simulation.window)
        for _ in range(5000):
            if not simulation.busy:
                break
            ahead = [each.node for each in scheduler.running if each.node and each.node.slot and each.pending]
            simulation.turn(steps=rng.choice([1, 2, 5]))
            counts["cleared under a step"] += any(not node.slot for node in ahead)
        assert [sequence.tokens for sequence in expected] == [*expected.values()]
        assert max(simulation.mask_slots) < slots
        assert max(len(edges) for _, edges in simulation.mask_slots.values()) <= 2
        counts += simulation.counts
    assert min(counts["cleared under a step"], counts["edges followed"]) >= 20


@pytest.mark.parametrize("mix", MIXES)
def test_sequences_that_each_need_the_whole_pool_all_finish(mix):
    simulation = Simulation(dict.fromkeys(mix.split(), CONTEXT // PAGE), window=30)
    sequences = [Sequence([first], CONTEXT - 1) for first in range(8)]
    for sequence in sequences:
        simulation.scheduler.add(sequence)
    simulation.run()
    for first, sequence in enumerate(sequences):
        assert sequence.tokens == tokens_alone([first], CONTEXT - 1, 0, (), None, mix.split(), window=30)
    assert simulation.scheduler.preemptions or mix == "state"


def roomy(mix, **options):
    return Simulation(dict.fromkeys(mix.split(), 200), **options)


@pytest.mark.parametrize("mix", ["window", "full window"])
@pytest.mark.parametrize("window", [3, 14])
def test_window_layers_hold_only_their_window(mix, window):
    simulation = roomy(mix, window=window, chunk_rows=8, batches_in_flight=2)
    simulation.scheduler.add(Sequence(noise(random.Random(0), 300), 300))
    simulation.run()
    # Besides the window there are the 8 rows in flight, and the window that is kept for a repeat of the prompt.
    pages = (window + 8) // PAGE + 2 + window // PAGE + 2
    assert simulation.blocks.pools["window"].capacity <= pages + 4  # a pool grows by four pages or more


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("boundaries", [(), (42,)], ids=["raw", "chat"])
@pytest.mark.parametrize("own", [1, 30])
@pytest.mark.parametrize("chunk_rows", [8, 128])
def test_an_opening_that_prompts_arrive_with_together_is_computed_and_stored_once(mix, boundaries, own, chunk_rows):
    simulation, rng = roomy(mix, chunk_rows=chunk_rows), random.Random(0)
    opening = noise(rng, 42)
    for first in range(1, 6):
        simulation.scheduler.add(Sequence([*opening, first, *noise(rng, own - 1)], 8, boundaries=boundaries))
    simulation.run()
    shared = 42 // PAGE * PAGE
    assert simulation.counts["prefilled"] <= shared + 5 * (42 - shared + own)
    if pool := simulation.blocks.pools.get("full"):
        assert len(pool.idle) <= shared // PAGE + 5 * ((42 - shared + own + 8) // PAGE + 1)


@pytest.mark.parametrize("long_prompts", [1, SEATS - 1])
def test_a_short_prompt_overtakes_long_ones(long_prompts):
    simulation, rng = Simulation({"full": 500}), random.Random(0)
    long, short = [Sequence(noise(rng, 200), 1) for _ in range(long_prompts)], Sequence(noise(rng, 3), 4)
    for sequence in long:
        simulation.scheduler.add(sequence)
    simulation.turn()
    simulation.scheduler.add(short)
    while not short.finished:
        simulation.turn()
    assert simulation.counts["prefilled"] < 100
