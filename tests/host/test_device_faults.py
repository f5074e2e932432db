"""A native device that is lost or runs out of memory."""

import threading

import pytest
import wgpu
from wgpu.backends.wgpu_native import GPUDevice

import pyweb
from pyweb import host
from tests.support import TINY

LONG = "1234567890 " * 22
GREEDY = {"raw": True, "temperature": 0, "max_tokens": 60}


@pytest.fixture
def devices(monkeypatch):
    """Those that the test opens, all of which must be closed by its end."""
    opened, open_device, threads = [], host.open_device, set(threading.enumerate())

    async def spy(choice):
        opened.append(await open_device(choice))
        return opened[-1]

    monkeypatch.setattr(host, "open_device", spy)
    yield opened
    assert not [each for each in set(threading.enumerate()) - threads if each.name.startswith("pyweb-submit")]


def lose(device):
    """Between two steps: wgpu-native aborts the process if the loss meets a submit or a readback."""
    for worker in device._queue, device._reader:
        worker.ask(lambda: None).result()
    device._device.destroy()


def run_out_of_memory(patch, after):
    create_buffer, made = GPUDevice.create_buffer, []

    def scarce(device, **options):
        made.append(options)
        if len(made) > after:
            raise wgpu.GPUOutOfMemoryError("Not enough memory left")
        return create_buffer(device, **options)

    patch.setattr(GPUDevice, "create_buffer", scarce)


@pytest.mark.parametrize("after", [0, 4, 10, 35])
async def test_out_of_memory_while_loading(devices, monkeypatch, after):
    run_out_of_memory(monkeypatch, after)
    with pytest.raises(pyweb.DeviceError, match="out of memory; use a smaller model"):
        await pyweb.load(TINY / "qwen3", device="gpu")


async def test_out_of_memory_as_the_cache_grows_mid_answer_spoils_nothing(devices, monkeypatch):
    # A batch reserves its pages at once, and its size would otherwise follow the machine's speed.
    monkeypatch.setattr("pyweb.engine.runner._MAX_STEPS_PER_BATCH", 1)
    async with await pyweb.load(TINY / "qwen3", device="cpu") as fresh:
        expected = await fresh.generate(LONG, **GREEDY)
    assert expected.usage.prompt_tokens < 256 < expected.usage.prompt_tokens + len(expected.token_ids)
    async with await pyweb.load(TINY / "qwen3", device="gpu") as model:
        stream = model.stream(LONG, **GREEDY)
        while stream.completion_tokens < 3:
            await anext(stream)
        with monkeypatch.context() as patch, pytest.raises(pyweb.DeviceError, match="out of memory"):
            run_out_of_memory(patch, after=1)  # the first layer's cache has grown, and the second's has not
            async for _ in stream:
                pass
        assert stream.completion_tokens > 256 - expected.usage.prompt_tokens - 3
        assert (await model.generate(LONG, **GREEDY)).token_ids == expected.token_ids


@pytest.mark.parametrize("stage", ["weights", "compile"])
async def test_lost_while_loading(devices, stage):
    def progress(now, done, total):
        if now == stage and devices:
            lose(devices.pop())

    with pytest.raises(pyweb.DeviceError, match="load the model again"):
        await pyweb.load(TINY / "qwen3", device="gpu", progress=progress)


async def test_lost_mid_answer(devices):
    async with await pyweb.load(TINY / "qwen3", device="gpu") as model:
        stream = model.stream("Hello", **GREEDY)
        await anext(stream)
        lose(devices[0])
        with pytest.raises(pyweb.DeviceError, match="load the model again"):
            async for _ in stream:
                pass
        with pytest.raises(pyweb.DeviceError, match="load the model again"):
            await model.generate("Again", **GREEDY)
