"""The largest things that real models bring, on a device with WebGPU's default limits and no feature."""

import numpy as np

import pyweb
from pyweb import host
from pyweb.loader import load_pack, open_pack
from tests.support import LOGITS_TOLERANCE, relative_error
from tools.common import synthetic
from tools.common.shapes import SHAPES

# The token table takes 134,311,424 bytes, and a binding holds 134,217,728.
WIDE = SHAPES["qwen3-0.6b"] | {
    "hidden_size": 832,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
}


async def test_a_table_over_128_mib_with_151936_rows_and_a_prompt_of_5000_tokens(tmp_path, monkeypatch):
    monkeypatch.setitem(SHAPES, "wide", WIDE)
    synthetic.write_q4tp_pack("wide", tmp_path)
    tokens = np.random.default_rng(0).integers(0, 151_936, 5000).tolist()
    async with await pyweb.load(tmp_path, device="cpu") as reference:
        expected = await reference.logits(tokens, last=1)

    device = await host.open_device("gpu", features=False)
    assert (device.capabilities.binding_bytes, device.capabilities.subgroup_size) == (128 << 20, 0)
    async with await load_pack(await open_pack(tmp_path), device) as model:
        model._engine.scheduler.chunk_rows = 512  # as on a real GPU
        assert len(model._engine.programs._network.head.weight.parts) == 2
        assert relative_error(await model.logits(tokens, last=1), expected) < LOGITS_TOLERANCE
        # The head of a decode step, and the sampler.
        stream = model._stream("", tokens, {"temperature": 0, "max_tokens": 1}, frozenset())
        async for _ in stream:
            pass
    assert stream.reply.token_ids == [expected.argmax()]
