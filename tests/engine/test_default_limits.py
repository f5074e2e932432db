"""The largest tensors of real models, on a GPU that has only WebGPU's default limits."""

import pytest

from pyweb.errors import Unsupported
from pyweb.host.protocols import STORAGE_BUFFERS, Capabilities
from pyweb.nn.step import MAX_SEQUENCES, PAGE, USUAL_ROWS
from tests.engine.stub import StubDevice, stub_engine

SMALLEST_GPU = Capabilities("stub", "hardware", "standard")
GEMMA_4_E4B = {"model_type": "gemma4_text", "hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 42}
GEMMA_4_E4B |= {"num_key_value_heads": 2, "num_kv_shared_layers": 18}
QWEN3_30B_LAYER = {"model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 2048, "num_hidden_layers": 1}
QWEN3_30B_LAYER |= {"num_attention_heads": 32, "head_dim": 128}


@pytest.mark.parametrize(("config", "context"), [(GEMMA_4_E4B, 65_536), (QWEN3_30B_LAYER, 32_768)])
async def test_every_buffer_fits_with_a_full_context(config, context):
    engine = await stub_engine(config, context, device=StubDevice(SMALLEST_GPU))
    programs = engine.programs
    programs.grow("full", context // PAGE)
    for recorded in programs.decode(MAX_SEQUENCES, context), programs.prefill(USUAL_ROWS, context):
        launches = (await recorded).graph.launches
        assert max(len(launch.tensors) for launch in launches) <= STORAGE_BUFFERS
        assert max(recorded.graph.footprint.values()) <= SMALLEST_GPU.binding_bytes


async def test_a_longer_context_than_a_buffer_holds_is_refused_on_loading():
    with pytest.raises(Unsupported, match="smaller context"):
        await stub_engine(GEMMA_4_E4B, 65_537, device=StubDevice(SMALLEST_GPU))
