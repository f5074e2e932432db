"""A short run of tools/soak's mixed and cancelled requests."""

from tests.support import TINY
from tools.soak.traffic import MODELS, Soak, check, fresh_answers


async def test_every_answer_is_a_fresh_models():
    sources = [str(TINY / name) for name in MODELS]
    soak = await Soak.start(sources, await fresh_answers(sources, nudges=0), device="cpu")
    counts = await soak.run(100)
    await soak.close()
    check([counts])
    assert 10 < counts["cut short"] < 90
