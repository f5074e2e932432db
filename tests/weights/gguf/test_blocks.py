"""Repacked blocks decode to exactly the numbers that the `gguf` library reads from the originals."""

import gguf
import numpy as np
import pytest

from pyweb.weights.formats import FORMATS
from pyweb.weights.gguf.blocks import BLOCK_TYPES, repack, stored_bytes

# The bytes that a block gains because its 6-bit scales are unpacked to a byte each.
UNPACKED = {"Q3_K": 4, "Q4_K": 4, "Q5_K": 4, "IQ4_XS": 2}


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_every_bit_keeps_its_meaning(name):
    kind, rows, cols = gguf.GGMLQuantizationType[name], 37, 768
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (rows, cols // weights * size), np.uint8)
    format = FORMATS[BLOCK_TYPES[name].format]
    planes = repack(format.name, blocks)
    assert stored_bytes(BLOCK_TYPES[name], cols) == blocks.shape[1]
    assert [(plane, array.shape) for plane, array in planes.items()] == [
        (plane, (rows, width)) for plane, width in format.row_bytes(cols).items()
    ]
    assert sum(plane.size for plane in planes.values()) == blocks.size // size * (size + UNPACKED.get(name, 0))
    with np.errstate(invalid="ignore"):  # Some random scales are not finite.
        expected, decoded = gguf.quants.dequantize(blocks, kind), format.decode(planes)
    assert np.isfinite(expected).mean() > 0.85
    assert decoded.dtype == np.float32
    np.testing.assert_array_equal(decoded, expected)
