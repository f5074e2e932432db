"""What models of real shapes ask of a large GPU: memory, the size of steps, and compiling."""

import asyncio
import dataclasses

import pytest

from pyweb import host
from pyweb.engine import tuner, warm_up
from pyweb.engine.sequence import Sequence
from pyweb.nn.ops.sampler import Sampling, Stages
from pyweb.nn.step import MAX_SEQUENCES, USUAL_ROWS
from pyweb.nn.tuning import Tuning
from pyweb.weights.formats import F16, Q4TP
from tests.engine.stub import LARGE_GPU, StubDevice, stub_engine
from tests.nn.rig import FAST_INT8
from tools.common.shapes import SHAPES
from tools.common.trial import overhead_mb

LAYERS = 6  # enough for one of each kind; the others reuse their memory
SAMPLING = Sampling(temperature=0.7, top_k=40, top_p=0.9)


async def answer(engine, length):
    """Returns the rows of each prefill step."""
    steps, send = [], engine.scheduler.prefill_sent
    engine.scheduler.prefill_sent = lambda batch: steps.append(len(batch.entries[0].positions)) or send(batch)
    sequence = Sequence([length] * length, max_tokens=4, sampling=SAMPLING)
    assert len([token async for token in engine.generate(sequence)]) == 4
    del engine.scheduler.prefill_sent
    return steps


@pytest.mark.parametrize("shape", SHAPES)
async def test_memory_beyond_the_weights_and_the_cache(shape):
    embeds = shape == "minilm"
    engine = await stub_engine(
        shape, 512 if embeds else 18_432 if shape == "qwen3-0.6b" else 8192, LAYERS, embeds=embeds
    )
    programs = engine.programs
    programs.retune(FAST_INT8)
    for recorded in programs.likely(Stages.of([SAMPLING])):
        await recorded
    for rows in () if embeds else (8, 16, MAX_SEQUENCES):
        await programs.decode(rows, 2048)
        await programs.sample(rows, Stages.of([SAMPLING])._replace(logprobs=True))
    assert overhead_mb(engine) <= 150


async def test_scratch_memory_does_not_grow_with_the_prompt():
    """It grows at first, as attention is split into more chunks, but only until those occupy the GPU."""
    engine = await stub_engine("qwen3-0.6b", 32_768, layers=1)
    await answer(engine, 4000)
    before = overhead_mb(engine)
    await answer(engine, 32_000)
    assert overhead_mb(engine) == before


async def test_a_long_prompt_takes_large_steps_only_while_they_are_quick():
    engine = await stub_engine("qwen3-0.6b", 8192, layers=1)
    engine.pace.longest_step, large = 1e6, engine.programs.largest_bucket
    assert large > USUAL_ROWS
    assert await answer(engine, USUAL_ROWS + 2 * large) == [USUAL_ROWS, large, large]
    engine.pace.longest_step = 0
    assert await answer(engine, large + 2 * USUAL_ROWS) == [large, USUAL_ROWS, USUAL_ROWS]


@pytest.mark.parametrize(
    ("options", "rows", "depth", "rounds"),
    [
        ({}, 129, 2049, True),
        ({}, 128, 8192, False),
        ({}, 512, 2048, False),
        ({"format": F16}, 512, 8192, False),
        ({"tuning": FAST_INT8.exact()}, 512, 8192, False),
        ({"gpu": dataclasses.replace(LARGE_GPU, subgroup_size=0)}, 512, 8192, False),
        ({"gpu": dataclasses.replace(LARGE_GPU, workgroup_bytes=32 << 10)}, 512, 8192, False),
    ],
)
async def test_only_a_long_prompt_of_a_quantized_model_attends_in_8_bits(options, rows, depth, rounds):
    device = StubDevice(options.get("gpu", LARGE_GPU))
    engine = await stub_engine("qwen3-0.6b", 8192, layers=1, device=device, format=options.get("format", Q4TP))
    engine.programs.retune(options.get("tuning", FAST_INT8))
    await engine.programs.prefill(rows, depth)
    assert ("attend_int8" in device.compiled) == rounds


async def test_attending_in_8_bits_fits_a_binding_when_the_cache_is_split_unevenly():
    device = StubDevice(dataclasses.replace(LARGE_GPU, binding_bytes=128 << 20))
    engine = await stub_engine("qwen3-0.6b", 36_000, layers=1, device=device)
    engine.programs.retune(FAST_INT8)
    await engine.programs.prefill(USUAL_ROWS, 4096)
    assert [len(part) for part in engine.programs._blueprint.caches[0].parts] == [7, 1]
    assert "attend_int8" in device.compiled
    assert overhead_mb(engine) <= 150


async def test_a_software_adapter_keeps_small_steps_and_compiles_nothing_ahead():
    engine = await stub_engine("tiny", 8192, device=StubDevice(dataclasses.replace(LARGE_GPU, kind="software")))
    engine.pace.longest_step = 1e6
    engine.start_warm_up(SAMPLING)
    assert (set(await answer(engine, 1024)), engine.warm_up) == ({32}, None)


@pytest.mark.parametrize("shape", ["tiny", "qwen3.5-0.8b"])
async def test_after_a_pause_no_answer_compiles_anything(shape, monkeypatch):
    monkeypatch.setattr(warm_up, "_IDLE_SECONDS", 1e-3)
    engine = await stub_engine(shape, 4096, layers=4)
    engine.pace.longest_step, compiled = 1e6, engine.workspace.device.compiled
    loaded = len(compiled)
    engine.start_warm_up(SAMPLING)
    async with engine.lock.take():  # as a request does
        await asyncio.sleep(10 * warm_up._IDLE_SECONDS)
        assert len(compiled) == loaded
    while not engine.warm_up.finished:
        await asyncio.sleep(0)
    compiled.clear()
    for length in 1, 3, 12, 30, 100, 200, 400, 700, 1500, 4000:
        await answer(engine, length)
        await answer(engine, length)  # from the prefix cache
    assert compiled == []


@pytest.mark.parametrize("compilers", [1, 3])
async def test_the_warm_up_compiles_each_shader_once_and_as_many_at_a_time_as_the_host_allows(monkeypatch, compilers):
    monkeypatch.setattr(warm_up, "_IDLE_SECONDS", 0)
    monkeypatch.setattr(host, "background_compilers", lambda: compilers)
    engine, begun, running = await stub_engine("tiny", 512), [], set()

    async def compile_slowly(name, source, writable):
        running.add(source)
        begun.append((source, len(running)))
        for _ in range(20):
            await asyncio.sleep(0)
        running.remove(source)

    engine.workspace.device.compile = compile_slowly
    engine.start_warm_up(SAMPLING)
    while not engine.warm_up.finished:
        await asyncio.sleep(0)
    sources, at_once = zip(*begun, strict=True)
    assert (len(set(sources)), max(at_once), running) == (len(sources), compilers, set())


async def test_closing_waits_for_the_shaders_in_hand_and_ends_the_warm_up(monkeypatch):
    monkeypatch.setattr(warm_up, "_IDLE_SECONDS", 0)
    monkeypatch.setattr(host, "background_compilers", lambda: 2)
    engine, events, begun = await stub_engine("tiny", 512), [], []

    async def compile_slowly(*shader):
        begun.append(shader)
        for _ in range(20):
            await asyncio.sleep(0)
        events.append("compiled")

    engine.workspace.device.compile, engine.workspace.device.close = compile_slowly, lambda: events.append("closed")
    engine.start_warm_up(SAMPLING)
    while len(begun) < 2:
        await asyncio.sleep(0)
    await engine.close()
    assert events == ["compiled", "compiled", "closed"]


@pytest.mark.parametrize("exact", [False, True])
async def test_a_busy_gpu_is_timed_after_its_first_answer_and_later_prompts_are_rounded(monkeypatch, exact):
    async def timed(device):
        assert engine.has_answered
        return FAST_INT8

    monkeypatch.setattr(tuner, "tune", timed)
    monkeypatch.setattr(warm_up, "_IDLE_SECONDS", 1e-3)
    device = StubDevice(dataclasses.replace(LARGE_GPU, timestamps=True))
    engine = await stub_engine("qwen3-0.6b", 1024, layers=1, device=device, exact=exact)
    engine.lock.idle_seconds = lambda: 0
    engine.start_warm_up(SAMPLING)
    await asyncio.sleep(10 * warm_up._IDLE_SECONDS)
    await answer(engine, 100)
    assert "matmul_int8" not in device.compiled
    while not engine.workspace.tuning.f32_teraflops:
        await asyncio.sleep(warm_up._IDLE_SECONDS)
    assert not engine.workspace.uncompiled(engine.programs.decode(1, 1).graph.launches)
    await answer(engine, 101)
    assert ("matmul_int8" in device.compiled) != exact
    await engine.close()


def test_shaders_that_were_compiling_when_the_event_loop_ended_are_compiled_in_the_next(monkeypatch):
    async def load():
        engine, begun = await stub_engine("tiny", 512), asyncio.Event()

        async def compile_until_the_page_copy(name, source, writable):
            if name == "copy_page":  # No later program has this shader.
                begun.set()
                await asyncio.sleep(1e6)

        engine.workspace.device.compile = compile_until_the_page_copy
        engine.start_warm_up(SAMPLING)
        await begun.wait()
        return engine

    async def go_on():
        del engine.workspace.device.compile
        engine.warm_up.follow()
        while not engine.warm_up.finished:
            await asyncio.sleep(0)

    monkeypatch.setattr(warm_up, "_IDLE_SECONDS", 0)
    engine = asyncio.run(load())
    asyncio.run(go_on())
    for recorded in engine.programs.likely(Stages.of([SAMPLING])):
        assert not engine.workspace.uncompiled(recorded.graph.launches)


def test_the_timing_goes_on_in_the_next_event_loop(monkeypatch):
    begun = []

    async def timed(device):
        begun.append(device)
        await asyncio.sleep(1e6 if len(begun) == 1 else 0)  # The first timing ends with its loop.
        return FAST_INT8

    async def load():
        engine = await stub_engine("tiny", 512, device=StubDevice(dataclasses.replace(LARGE_GPU, timestamps=True)))
        engine.start_warm_up(SAMPLING)
        return engine

    async def ask_until(done):
        await answer(engine, 3)
        async with asyncio.timeout(10):
            while not done():
                await asyncio.sleep(1e-3)

    monkeypatch.setattr(tuner, "tune", timed)
    engine = asyncio.run(load())
    asyncio.run(ask_until(lambda: begun))
    asyncio.run(ask_until(lambda: engine.workspace.tuning == FAST_INT8))
    asyncio.run(engine.close())


@pytest.mark.parametrize(("seconds", "whole_runs"), [(1e-3, 9), (0.2, 3), (0.0, 3)], ids=["fast", "slow", "no clock"])
async def test_a_slow_gpu_is_timed_briefly_and_a_still_clock_is_not_believed(
    monkeypatch, tmp_path, seconds, whole_runs
):
    monkeypatch.setenv("PYWEB_CACHE", str(tmp_path))
    device, counts = StubDevice(), []

    async def time(dispatches):
        counts.append(len(dispatches))
        return [seconds] * len(dispatches)

    device.time = time
    tuning = await tuner.tune(device)
    assert counts.count(1) == whole_runs
    assert (tuning == Tuning(), await tuner.recall(LARGE_GPU)) == ((False, tuning) if seconds else (True, None))
