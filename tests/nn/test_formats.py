"""GGUF's formats on the GPU, against the `gguf` library's own decoding of the same blocks."""

import gguf
import numpy as np
import pytest

from pyweb.nn import ops
from pyweb.nn.ops.rounding import rounding_reference
from pyweb.weights.formats import FORMATS
from pyweb.weights.gguf.blocks import repack
from tests.nn.rig import FAST_INT8, normal, to_16_bits
from tests.support import relative_error

COLS = 512
# Each trio is the segments of one product, as Q, K and V are in a real file.
TRIOS = {"k": ("q4_k", "q6_k", "q5_k"), "legacy": ("q4_0", "q5_1", "q4_1"), "rest": ("q5_0", "bf16", "f32")}
TRIOS |= {"small": ("q2_k", "iq4_xs", "q3_k"), "iq": ("iq4_nl", "q2_k", "iq4_xs")}


def random_blocks(name, rows):
    kind = gguf.GGMLQuantizationType[name.upper()]
    if name in ("bf16", "f32"):
        blocks = gguf.quantize(normal(rows, rows, COLS), kind).view(np.uint8)
    else:
        size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        blocks = np.random.default_rng(rows).integers(0, 256, (rows, COLS // size * block_bytes), dtype=np.uint8)
        blocks[:, 1::2] &= np.where(blocks[:, 1::2] & 0x7C == 0x7C, 0xBF, 0xFF).astype(np.uint8)  # no f16 is infinite
    return repack(name, blocks), gguf.dequantize(blocks, kind)


@pytest.mark.parametrize(
    ("device", "trio", "rows"),
    [
        *((f"{compiler}-subgroups", trio, 1) for compiler in ("naga", "tint") for trio in TRIOS),
        ("naga-portable", "k", 3),
        ("naga-portable", "legacy", 33),
        ("tint-portable", "legacy", 3),
        ("naga-portable", "small", 33),
        ("tint-portable", "iq", 3),
        ("naga-software", "legacy", 1),
        ("tint-software", "small", 1),
        ("tint-software", "k", 1),
    ],
    indirect=["device"],
)
def test_products(gpu, trio, rows):
    x = normal(0, rows, COLS)
    check(gpu, TRIOS[trio], x, x)


@pytest.mark.parametrize(
    ("device", "names"),
    [
        ("naga-portable", ("q4_k", "q5_0", "q4_1")),
        ("naga-portable", ("q6_k", "iq4_xs", "q3_k")),
        ("naga-portable", ("q2_k", "iq4_nl", "q5_k")),
    ],
    indirect=["device"],
)
def test_products_of_8_bit_inputs(gpu, names):
    gpu.workspace.tuning, x = FAST_INT8, normal(0, 33, COLS)
    check(gpu, names, x, rounding_reference(x, 8))


@pytest.mark.parametrize(
    ("device", "trio"),
    [("naga-subgroups", "k"), ("tint-subgroups", "legacy"), ("naga-subgroups", "iq")],
    indirect=["device"],
)
def test_one_row_in_integers(gpu, trio):
    gpu.workspace.tuning, x = FAST_INT8, normal(0, 1, COLS)
    check(gpu, TRIOS[trio], x, to_16_bits(x))


def check(gpu, names, x, as_multiplied):
    segments = [(FORMATS[name], *random_blocks(name, count)) for name, count in zip(names, (7, 5, 9), strict=True)]
    layer = ops.Linear(gpu.packed(COLS, *((format, planes) for format, planes, _ in segments)))
    found = gpu.run(lambda graph: ops.linear(gpu.input(graph, x), layer), len(x))
    for part, (_, _, weights) in zip(np.split(found, [7, 12], axis=1), segments, strict=True):
        assert relative_error(part, as_multiplied @ weights.T) < 2e-5
