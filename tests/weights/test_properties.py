"""Whatever a file holds, its parser gives a result that can be relied on, or a one-line error."""

import json

import gguf
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from pyweb import models
from pyweb.errors import Error
from pyweb.host.native.tokenizer import NativeTokenizer
from pyweb.host.protocols import MemoryBlob
from pyweb.weights.dash import read_dash_config
from pyweb.weights.formats import FORMATS, Q4TP, Q8
from pyweb.weights.gguf import reader as gguf_header
from pyweb.weights.gguf.blocks import BLOCK_TYPES, repack
from pyweb.weights.gguf.config import model_config
from pyweb.weights.gguf.vocabulary import GgufVocabulary
from pyweb.weights.manifest import parse_manifest
from pyweb.weights.pooling import POOLING_FILES, read_pooling
from pyweb.weights.quantize import encode
from pyweb.weights.safetensors import read_header
from tests.damage import edited, or_refused, spoilt, stored
from tests.support import DATA, TINY
from tests.text.properties import examples
from tests.weights.gguf.samples import MIXED, sentence_piece, with_vocabulary
from tests.weights.gguf.writer import write_gguf

pytestmark = pytest.mark.filterwarnings("error")

ROPE_KEYS = ["mscale", "mscale_all_dim", "beta_fast", "beta_slow", "attention_factor", "truncate", "rope_scaling"]


@examples(100)
@given(edited(stored(DATA / "pack_v1" / "manifest.json")))
def test_a_manifest_that_is_accepted_holds_each_row_once_and_can_be_written_again(fields):
    with or_refused():
        manifest = parse_manifest(json.dumps(fields).encode(), "manifest.json")
        rows = {name: [] for name in manifest.tensors}
        for span in (span for shard in manifest.shards for span in shard.slices):
            rows[span.tensor] += range(span.first_row, span.first_row + span.rows)
        assert rows == {name: [*range(tensor.rows)] for name, tensor in manifest.tensors.items()}
        assert parse_manifest(manifest.encode(), "manifest.json") == manifest


@examples(60)
@given(edited(stored(DATA / "pack_v1" / "routers.json")))
def test_routers_settings_are_kept_as_they_were_written(fields):
    with or_refused():
        dash = read_dash_config(json.dumps(fields).encode(), "routers.json")
        assert json.loads(dash.encode()) == fields
        models.build(stored(DATA / "pack_v1" / "config.json"), dash=dash)


@examples(60)
@given(edited({name: stored(TINY / "qwen3_embedding" / name) for name in POOLING_FILES[:4]}))
def test_pooling(files):
    with or_refused():
        pooling = read_pooling({name: json.dumps(value).encode() for name, value in files.items()}, "model")
        assert pooling.mode in ("mean", "cls", "lasttoken") if pooling else "modules.json" not in files


@pytest.mark.parametrize(
    "family",
    [
        "llama3",
        "qwen2",
        "qwen3_5",
        "gemma3",
        "hunyuan",
        "smollm3",
        "granite4",
        "phi3",
        "bert",
        "gemma4",
        "lfm2",
        "lfm3",
    ],
)
@examples(40)
@given(data=st.data())
def test_a_config_that_is_accepted_gives_real_shapes_and_finite_rotations(family, data):
    config = data.draw(edited(stored(TINY / family / "config.json"), ROPE_KEYS))
    with or_refused():
        _, blueprint = models.build(config, context=16, embeds=family == "bert")
        assert all(type(size) is int and size > 0 for spec in blueprint.specs.values() for size in spec.shape)
        assert all(np.isfinite(compute()).all() for _, compute in blueprint.constants.values())


TENSORS = st.dictionaries(
    st.text(max_size=4),
    arrays(st.sampled_from(["u1", "<f2", "<f4"]), array_shapes(min_dims=0, min_side=0, max_side=3)),
    max_size=3,
)


@examples(100)
@given(TENSORS, st.data())
def test_a_safetensors_header_reads_as_in_the_library(tensors, data):
    file = safetensors.numpy.save(tensors)
    byte = st.sampled_from(b'0123456789[]{},:" ') | st.integers(0, 255)
    file = spoilt(file, data.draw(st.lists(st.tuples(st.integers(0, len(file) - 1), byte), max_size=2)))
    try:
        expected = {name: (tuple(each["shape"]), bytes(each["data"])) for name, each in safetensors.deserialize(file)}
    except safetensors.SafetensorError:
        expected = None
    try:
        entries = read_header(MemoryBlob(memoryview(file)), "some.safetensors")
    except Error as error:
        assert expected is None or "one name twice" in str(error)
    else:
        found = {name: (entry.shape, file[entry.start : entry.stop]) for name, entry in entries.items()}
        # A type that the library does not know is no error of ours until a model asks for that tensor.
        assert found == expected or {entry.dtype for entry in entries.values()} - {"U8", "F16", "F32"}


@pytest.fixture(scope="module", params=["byte-level", "sentence-piece"])
def gguf_file(request, tmp_path_factory):
    """A GGUF file's bytes, and the offsets of its metadata values and tensor descriptions."""
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    path = MIXED if request.param == "byte-level" else write_gguf(path, *with_vocabulary(sentence_piece()))
    reader = gguf.GGUFReader(path)
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    ends = [field.offset + sum(part.nbytes for part in field.parts) for field in fields]
    return path.read_bytes(), reader.data_offset, sorted({max(end - back, 0) for end in ends for back in range(1, 9)})


@examples(60)
@given(data=st.data())
def test_a_gguf_header_that_is_accepted_stays_in_its_file_and_makes_a_tokenizer(gguf_file, data):
    file, header_bytes, values = gguf_file
    position = st.sampled_from(values) | st.integers(0, header_bytes - 1)
    file = spoilt(file, data.draw(st.lists(st.tuples(position, st.integers(0, 255)), min_size=1, max_size=2)))
    with or_refused():
        header = gguf_header.read_header(iter([file]), len(file), "some.gguf")
        assert all(entry.start + entry.size <= len(file) for entry in header.tensors.values())
        config = model_config(header.metadata, header.tensors, {})
        vocabulary = GgufVocabulary(header.metadata, config["vocab_size"])
        models.wanted_tensors(config)
        vocabulary.tokenizer_config()
        assert all(0 <= end < config["vocab_size"] for end in vocabulary.generation_config()["eos_token_id"])
        tokenizer = NativeTokenizer(MemoryBlob(memoryview(json.dumps(vocabulary.tokenizer()).encode())))
        assert max(tokenizer.encode("Hello there, é", add_special=True)) < config["vocab_size"]


@examples(60)
@given(st.sampled_from(list(BLOCK_TYPES)), st.integers(1, 3), st.integers(1, 3), st.data())
def test_any_gguf_blocks_keep_their_values(name, rows, count, data):
    kind, format = gguf.GGMLQuantizationType[name], FORMATS[BLOCK_TYPES[name].format]
    blocks = data.draw(arrays(np.uint8, (rows, count * gguf.GGML_QUANT_SIZES[kind][1])))
    with np.errstate(invalid="ignore"):  # A scale need not be finite.
        np.testing.assert_array_equal(format.decode(repack(format.name, blocks)), gguf.quants.dequantize(blocks, kind))


WEIGHTS = arrays(
    np.float32,
    st.tuples(st.integers(1, 2), st.sampled_from([32, 96, 288])),
    elements=st.floats(-65_504, 65_504, width=32),
)


@examples(60)
@given(WEIGHTS)
def test_q8_is_within_half_a_step_of_each_group(weights):
    errors = np.abs(Q8.decode(encode(Q8, weights)) - weights).reshape(-1, 32).max(axis=1)
    steps = np.abs(weights).reshape(-1, 32).max(axis=1) / 127
    # The step is stored as an f16: to 11 bits, or to a multiple of 2**-24.
    assert (errors <= steps * (0.5 + 127 * 2**-11) + 127 * 2**-25).all()


@examples(60)
@given(WEIGHTS)
def test_q4tp_is_within_a_step_of_each_group(weights):
    errors = np.abs(Q4TP.decode(encode(Q4TP, weights)) - weights).reshape(len(weights), -1, 32).max(axis=2)
    steps = np.abs(weights).reshape(len(weights), -1, 32).max(axis=2) / 7
    # The lowest rung of a row's ladder may be six octaves under its highest.
    assert (errors <= 1.2 * np.maximum(steps, steps.max(axis=1, keepdims=True) / 64) + 1e-29).all()
