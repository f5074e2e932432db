"""Whisper's kernels under both compilers, at WebGPU's default limits."""

import numpy as np
import pytest

from pyweb.audio.mel import log_mel
from pyweb.loader import load_pack, open_pack
from pyweb.nn.graph import Graph, Tensor
from pyweb.nn.ops.sampler import NOT_FINITE
from pyweb.nn.ops.timestamps import ALLOWED, PICKED, pick_timed
from pyweb.nn.step import causal_rows
from tests.audio.support import CASES, WHISPER
from tests.nn.rig import normal, only_on
from tests.support import LOGITS_TOLERANCE, relative_error
from tools.common.whisper import syllables


@only_on("naga-portable", "tint-portable")
def test_the_logits_and_tokens_of_two_windows_are_transformers(gpu, cpu):
    expected = np.load(WHISPER / "heard.npz")
    gpu.limit(kind="software")  # Other tests have a real GPU's variants of the shared kernels, which are slow to build.

    async def hear(device):
        model = await load_pack(await open_pack(WHISPER, "f16"), device)
        runner, pace = model._transcriber.runner, model._engine.pace
        pace.batches_in_flight, pace.steps_per_batch, pace.observe = 3, 4, lambda *_: None  # Steps run ahead.
        for seat in range(2):
            runner.reserve(seat + 1)  # The first window's keys must outlast the cache's growth.
            await runner.encode(seat, log_mel(syllables(2.7, seat + 1), 300, 80))
        logits = [await runner.logits(2, *each) for each in enumerate(expected["token_ids"])]
        assert relative_error(np.stack(logits, axis=1), expected["logits"]) < LOGITS_TOLERANCE
        if gpu.device.capabilities.compiler == "naga":  # The next test has Tint's picking, which is slow to build.
            picks = await runner.decode([True, True], CASES[0]["tokens"][:3], 51, 0)
            assert [each["token"].tolist() for each in picks] == [case["tokens"][3:] for case in CASES[:2]]
            assert len(picks[0]) != len(picks[1])  # One window goes on after the other has ended.

    for rig in gpu, cpu:
        rig.loop.run(hear(rig.device))


@only_on("naga-portable", "tint-portable")
def test_picking_follows_the_reference_through_many_steps(gpu, cpu):
    steps, rows, end, first_time, vocabulary = 24, 5, 2200, 2207, 2300
    logits = normal(0, steps, 8, vocabulary) * 3
    logits[..., end : first_time + 40] += 3
    logits[:, 1] = np.round(logits[:, 1])  # Ties go to the first token.
    logits[-1, 2, first_time - 9 :] = np.nan
    suppressed = (normal(1, vocabulary) > 1).astype(np.uint32)
    rules = np.array([(first_time, first_time, first_time + 5, row // 3 * 0.8) for row in range(8)], ALLOWED)

    def picks(rig):
        allocate, given = rig.workspace.allocate, rig.tensor(logits[0])
        state = [allocate(Tensor(each.shape, each.dtype), each.tobytes()) for each in (suppressed, rules)]
        graph, picked = Graph(rig.workspace, rig.step, 8, 256), allocate(Tensor((steps, 8), PICKED))
        pick_timed(graph.view(given), *state, picked, end, first_time)
        program = rig.link(graph)
        rig.set_rows(np.concatenate([causal_rows([0], 0, 64 * row, row) for row in range(rows)]))
        for each in logits:
            rig.device.write(given.buffer, 0, each.tobytes())
            rig.device.submit([program])
        return rig.read(picked)

    found, expected = picks(gpu), picks(cpu)
    assert found["token"].tolist() == expected["token"].tolist()
    assert found["logprob"][:-1] == pytest.approx(expected["logprob"][:-1], abs=1e-3)
    tokens = found["token"][:-1, :rows]
    assert found["token"][-1, 2] == NOT_FINITE
    assert (tokens >= first_time).sum() > 20 < (tokens < end).sum() and not suppressed[tokens].any()
