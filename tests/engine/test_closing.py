import asyncio
import gc
import json
import subprocess
import sys
import weakref

import pytest

import pyweb
import pyweb.sync
from pyweb.nn.ops import Matrix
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


async def test_a_closed_models_tokenizer_goes_without_the_garbage_collector():
    gc.disable()
    try:
        async with await pyweb.load(TINY / "llama", device="cpu") as model:
            await model.generate("Hello", max_tokens=2)
            tokenizer = weakref.ref(model.tokenizer)
        del model
        await asyncio.sleep(0)  # for the callbacks of the tasks that have ended
        assert tokenizer() is None
    finally:
        gc.enable()


async def test_a_close_that_was_cancelled_can_be_repeated():
    model = await pyweb.load(TINY / "llama", device="gpu")
    async with model._engine.lock.take():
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


def test_loading_and_closing_twenty_times_leaves_nothing():
    # In a process of its own, since it counts objects.
    program = f"""
import gc, json, threading, pyweb.sync
from wgpu.backends.wgpu_native import GPUBindGroup, GPUBuffer, GPUComputePipeline, GPUDevice, GPUQueue
KINDS = GPUBindGroup, GPUBuffer, GPUComputePipeline, GPUDevice, GPUQueue
gc.disable()  # the GPU's memory must not wait for it
def held():
    handles = sum(getattr(each, "_internal", None) is not None for each in gc.get_objects() if type(each) in KINDS)
    gc.collect()
    return handles, sum(thread.name.startswith("pyweb") for thread in threading.enumerate()), len(gc.get_objects())
def cycle(first=False):
    with pyweb.sync.load({str(TINY / "qwen3")!r}, device="gpu") as model:
        model.generate("Hi", raw=True, temperature=0, max_tokens=2)
        assert not first or held()[0] > 10
cycle(first=True)
before = held()
for _ in range(20):
    cycle()
print(json.dumps([before, held()]))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (*before, objects_before), (*after, objects_after) = json.loads(done.stdout)
    assert after == before
    assert after[0] == 0
    assert objects_after - objects_before < 1000  # one model that stayed would be several thousand
