"""The kernels with which a tab converts a model, against the native converter and the `gguf` library."""

import gguf
import numpy as np
import pytest

from pyweb.host.protocols import MemoryBlob
from pyweb.tab.kernels import Converter, Job
from pyweb.weights.formats import F16, FORMATS, Q4TP, Q8
from pyweb.weights.gguf.blocks import BLOCK_TYPES
from pyweb.weights.quantize import encode
from tests.nn.rig import only_on

pytestmark = only_on("naga-portable", "tint-portable")
ROWS = 37
ORDER = np.random.default_rng(0).permutation(ROWS)


@pytest.fixture
def convert(loop, device):
    async def run(kind, format, cols, stored):
        """The rows are stored shuffled, from an odd half-word on. Gives the planes, and any weight out of range."""
        starts = 6 + ORDER.astype(np.int64) * stored.shape[1]
        data = bytes(2) + stored[np.argsort(ORDER)].tobytes()
        job = Job(BLOCK_TYPES[kind], format is None, format or FORMATS[BLOCK_TYPES[kind].format], cols, starts)
        output = await Converter(device).submit([(4, MemoryBlob(memoryview(data)))], [job, job])
        result = np.frombuffer(await device.read(output.buffer, output.size), np.uint8)
        device.free(output.buffer)
        names = job.format.row_bytes(cols)
        planes = {name: result[i:j].reshape(ROWS, -1) for name, (i, j) in zip(names, output.planes[1], strict=True)}
        return planes, result[4:8].view(np.float32)[0]

    return lambda *arguments: loop.run(run(*arguments))


def stored_as(kind, weights):
    """The stored bytes, and the weights that they hold."""
    stored = gguf.quants.quantize(weights, gguf.GGMLQuantizationType[kind])
    values = gguf.quants.dequantize(stored, gguf.GGMLQuantizationType[kind])
    return stored.view(np.uint8), values


def weights_of(cols):
    """Rows of very different sizes, so that some scales are subnormal, with outliers and a row and a group of zeros."""
    random = np.random.default_rng(1)
    weights = random.standard_t(3, (ROWS, cols)) * np.logspace(-7, 2, ROWS)[:, None]
    weights[5], weights[20, :32] = 0, 0
    return weights.astype(np.float32)


def test_every_ggml_type_is_repacked_bit_for_bit(convert):
    for name, kind in BLOCK_TYPES.items():
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
        blocks = np.random.default_rng(0).integers(0, 256, (ROWS, 3 * size), np.uint8)
        with np.errstate(invalid="ignore"):  # Some random scales are not finite.
            expected = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name])
            found = FORMATS[kind.format].decode(convert(name, None, 3 * weights, blocks)[0])
        np.testing.assert_array_equal(found, expected, name)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_f16_is_numpys_at_an_odd_width(convert, kind):
    stored, weights = stored_as(kind, weights_of(45))
    planes, largest = convert(kind, F16, 45, stored)
    np.testing.assert_array_equal(planes["values"], weights.astype(np.float16).view(np.uint8))
    assert largest == 0


@pytest.mark.parametrize("format", [Q8, Q4TP], ids=lambda format: format.name)
def test_quantizing_gives_the_native_weights_but_for_ties(convert, format):
    stored, weights = stored_as("BF16", weights_of(13 * 32))  # 13 codes of q4tp take 9 bytes, and cross words.
    found, native = format.decode(convert("BF16", format, 13 * 32, stored)[0]), format.decode(encode(format, weights))
    assert (found == native).mean() > 0.995
    own_error, native_error = (np.linalg.norm(each - weights, axis=1) for each in (found, native))
    assert (own_error <= 1.02 * native_error).all()


@pytest.mark.parametrize(("kind", "bad"), [("BF16", -131072.0), ("F16", np.inf), ("F32", np.nan)])
def test_a_weight_out_of_range_is_reported(convert, kind, bad):
    weights = weights_of(45)
    weights[30, 44] = bad
    np.testing.assert_equal(convert(kind, F16, 45, stored_as(kind, weights)[0])[1], abs(bad))
