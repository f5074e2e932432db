"""A short run of tools/soak's mixed and cancelled requests."""

import pytest

from tests.support import TINY
from tools.soak.traffic import MODELS, Soak, check, fresh_answers


async def test_every_answer_is_a_fresh_models():
    sources = [str(TINY / name) for name in MODELS]
    soak = await Soak.start(sources, await fresh_answers(sources, nudges=0), device="cpu")
    rounds = [await soak.run(50), await soak.run(50)]
    assert 10 < rounds[-1]["cut short"] < 90
    while not rounds[-1]["preemptions"] and len(rounds) < 20:  # Which requests meet depends on the machine's speed.
        rounds.append(await soak.run(50))
    await soak.close()
    check(rounds)


@pytest.mark.parametrize(
    "change", [{"objects": 7000}, {"GPU bytes": 101}, {"preemptions": 0}, {"evictions": 0}], ids=str
)
def test_growth_or_a_pool_that_was_never_full_fails_the_soak(change):
    steady = {"evictions": 9, "preemptions": 2, "programs": 5, "pages": 8, "GPU bytes": 100, "objects": 5000}
    check([steady, steady])
    with pytest.raises(AssertionError):
        check([steady, steady | change])
