"""What decoding asks of the device."""

import asyncio
import collections

import pytest
import wgpu

import pyweb
from pyweb.benchmark import profile
from pyweb.engine.runner import Pace
from pyweb.host.native.device import NativeDevice
from pyweb.nn.ops.sampler import RESULT_WORDS
from tests.models.test_logits import load_as_hardware
from tests.support import TINY

CREATORS = ["create_buffer", "create_bind_group", "create_compute_pipeline"]


@pytest.fixture
def spies(monkeypatch):
    """Counts the GPU objects that are created, and collects the sizes of the readbacks."""
    created, sizes_read = collections.Counter(), set()

    def spy(owner, name, note):
        original = getattr(owner, name)

        def wrapper(*arguments, **keywords):
            note(*arguments)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, wrapper)

    for name in CREATORS:
        spy(wgpu.backends.wgpu_native.GPUDevice, name, lambda *_, name=name: created.update([name]))
    spy(NativeDevice, "read", lambda device, buffer, size, *_: sizes_read.add(size))
    return created, sizes_read


async def test_steady_decoding_creates_nothing_and_reads_no_logits(spies):
    created, sizes_read = spies
    async with await pyweb.load(TINY / "qwen3", device="gpu") as model:
        model._engine.pace = Pace(batches_in_flight=3, readback_seconds=0.01)
        stream = model.stream("Hello", temperature=0.8, top_k=40, seed=1, max_tokens=100)
        await anext(stream)
        assert set(created) == set(CREATORS)
        created.clear()
        async for _ in stream:
            pass
    assert stream.reply.usage.completion_tokens == 100
    assert not created
    assert max(sizes_read) <= 256


async def test_steady_decoding_of_a_batch_creates_nothing(spies):
    (created, sizes_read), after_each_batch = spies, []
    async with await pyweb.load(TINY / "qwen3", device="gpu") as model:
        scheduler = model._engine.scheduler
        finish = scheduler.finish

        def note(results):
            if not (batch := scheduler.in_flight[0]).prefill and len(batch.entries) == 4:
                after_each_batch.append(created.total())
            finish(results)

        scheduler.finish = note
        settings = [{"temperature": 0}, {"top_k": 40}, {"frequency_penalty": 1}, {"logprobs": 2}]
        await asyncio.gather(*(model.generate("Hi", raw=True, seed=1, max_tokens=24, **each) for each in settings))
    assert len(after_each_batch) > 2
    assert set(after_each_batch) == {after_each_batch[0]} != {0}
    assert max(sizes_read) <= 4 * RESULT_WORDS


@pytest.mark.parametrize(("depth", "a_layer"), [(200, 5), (5000, 6)])
@pytest.mark.parametrize("features", [True, False])
async def test_dispatches_a_layer(depth, a_layer, features):
    async with await load_as_hardware(TINY / "qwen3", "q4tp", features) as model:
        launches = (await model._engine.programs.decode(1, depth)).graph.launches
    assert len(launches) == 2 * a_layer + len(["propose", "embed", "head"])


async def test_a_slow_readback_is_shared_by_many_tokens(monkeypatch):
    reads, original = [], NativeDevice.read

    def slow_read(device, *arguments):
        async def delayed(result):
            await asyncio.sleep(0.1)
            return await result

        reads.append(arguments)
        return asyncio.ensure_future(delayed(original(device, *arguments)))

    monkeypatch.setattr(NativeDevice, "read", slow_read)
    async with await pyweb.load(TINY / "qwen3", device="gpu") as model:
        reads.clear()
        reply = await model.generate("Hello", temperature=0, max_tokens=60)
    assert len(reads) < len(reply.token_ids) / 2


async def test_a_profile_of_more_dispatches_than_a_query_set_can_time(monkeypatch):
    async def time(device, dispatches):
        device._device.create_query_set(type="timestamp", count=2 * len(dispatches))  # running them all is slow
        return [1.0] * len(dispatches)

    monkeypatch.setattr(NativeDevice, "time", time)
    async with await pyweb.load(TINY / "qwen3", device="gpu") as model:
        launches = (await model._engine.programs.decode(1, 1)).graph.launches
        launches *= 2048 // len(launches) + 1
        assert sum(row["seconds"] for row in await profile(model)) > len(launches)
