import asyncio
import gc
import subprocess
import sys
import weakref

import pytest

import pyweb
import pyweb.sync
from pyweb.ops import Matrix
from tests.support import ROOT, TINY


async def test_closing_frees_the_weights_without_the_garbage_collector():
    gc.disable()
    try:
        model = await pyweb.load(TINY / "llama", device="cpu")
        blueprint = model._engine.programs._blueprint
        weights = [weakref.ref(each.expanded.buffer) for each in blueprint.stacks if isinstance(each, Matrix)]
        async with model.stream("Hello") as stream:
            await anext(stream)
        assert all(weight() is not None for weight in weights)
        await model.close()
        assert {weight() is None for weight in weights} == {True}
    finally:
        gc.enable()


async def test_a_close_that_was_cancelled_can_be_repeated():
    model = await pyweb.load(TINY / "llama", device="gpu")
    async with model._engine.turns.take():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(model.close(), 0.01)
    assert model.info.gpu_bytes > 0
    await model.close()
    assert model.info.gpu_bytes == 0


def test_a_program_that_ends_mid_answer_ends_quietly():
    program = f"""
import asyncio, pyweb
async def main():
    model = await pyweb.load({str(TINY / "qwen3")!r}, device="gpu")
    async for piece in model.stream("Hello", temperature=0):
        break
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_blocking_api_works_in_a_forked_child():
    # In a process of its own: pytest's has other tests' GPU drivers and browsers in it, whose threads a fork loses.
    program = f"""
import multiprocessing, pyweb.sync
def answer():
    with pyweb.sync.load({str(TINY / "llama")!r}, device="cpu") as model:
        return model.generate("Hello", temperature=0, max_tokens=4).token_ids
expected = answer()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(answer).get(120) == expected
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
