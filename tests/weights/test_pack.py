import asyncio
import hashlib
import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from pyweb.errors import Error, Unsupported
from pyweb.host import open_folder
from pyweb.host.protocols import MemoryBlob
from pyweb.weights.formats import F16, F32, Q4TP, Q8
from pyweb.weights.manifest import StoredTensor, parse_manifest
from pyweb.weights.pack import Pack
from pyweb.weights.quantize import encode
from pyweb.weights.writer import PackWriter
from tests.support import ROOT
from tests.weights.support import decoded, editing, refused, shard_of, slices_of

SHARD_BYTES = 24_000
TENSORS = {
    "table": StoredTensor((700, 96), Q8),
    "norm": StoredTensor((37,), F32),
    "ragged": StoredTensor((201, 35), F16),
    "matrix": StoredTensor((1001, 96), Q4TP),
}


def planes_of(tensor):
    return encode(tensor.format, np.random.default_rng(0).standard_normal((tensor.rows, tensor.cols), np.float32))


def write(folder, settings=None, tensors=TENSORS):
    writer = PackWriter(folder, SHARD_BYTES)
    for name, value in ({"config.json": {}} | (settings or {})).items():
        writer.add_file(name, value if isinstance(value, bytes) else json.dumps(value).encode())
    for name, tensor in tensors.items():
        planes = planes_of(tensor)
        writer.add_tensor(
            name, tensor, lambda start, stop, planes=planes: {k: v[start:stop] for k, v in planes.items()}
        )
    writer.finish("mixed", "q4tp")
    return reopen(folder)


def reopen(folder):
    return asyncio.run(Pack.open(open_folder(str(folder))))


def test_tensors_of_mixed_formats_come_back_from_aligned_slices(tmp_path):
    pack = write(tmp_path)
    assert (pack.name, pack.quant, pack.tensors) == ("mixed", "q4tp", TENSORS)
    pieces = slices_of(pack)
    assert len(pieces) > len(TENSORS) + 3
    assert all(piece.first_row % 64 == 0 for piece in pieces)
    for name, values in decoded(pack).items():
        np.testing.assert_array_equal(values.ravel(), TENSORS[name].format.decode(planes_of(TENSORS[name])).ravel())


def test_shards_are_small_named_by_hash_and_open_in_the_safetensors_library(tmp_path):
    pack = write(tmp_path)
    codes = []
    for shard in pack.manifest.shards:
        data = (tmp_path / shard.file).read_bytes()
        assert len(data) <= SHARD_BYTES
        assert shard.file == f"{hashlib.sha256(data).hexdigest()}.safetensors"
        codes += [plane for key, plane in safetensors.numpy.load(data).items() if key == "matrix/codes"]
    np.testing.assert_array_equal(np.concatenate(codes), planes_of(TENSORS["matrix"])["codes"])
    assert pack.size == sum(path.stat().st_size for path in tmp_path.glob("*.safetensors"))


def test_a_version_1_pack_written_from_the_manual_is_read(tmp_path):
    """This pack is built without PackWriter, so the writer and the reader cannot drift together."""
    values, scales = np.arange(-32, 32, dtype=np.int8).reshape(2, 32), np.array([[0.5], [2]], np.float16)
    shard = safetensors.numpy.save({"w/values": values.view(np.uint8), "w/scales": scales.view(np.uint8)})
    name = f"{hashlib.sha256(shard).hexdigest()}.safetensors"
    files = {name: shard, "config.json": b'{"a": 1}', "1_Pooling/config.json": b"{}"}
    manifest = {
        "format": "pyweb-pack",
        "version": 1,
        "name": "by the book",
        "quant": "q8",
        "files": {
            name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in files.items()
        },
        "tensors": {"w": {"shape": [2, 32], "format": "q8"}},
        "shards": [{"file": name, "slices": [{"tensor": "w", "first_row": 0, "rows": 2}]}],
        "a key from the future": True,
    }
    (tmp_path / "1_Pooling").mkdir()
    for name, data in (files | {"manifest.json": json.dumps(manifest).encode()}).items():
        (tmp_path / name).write_bytes(data)
    pack = reopen(tmp_path)
    assert pack.config == {"a": 1}
    np.testing.assert_array_equal(decoded(pack)["w"], values * scales)


def test_rows_too_wide_for_a_shard_are_refused(tmp_path):
    with refused("wide is too wide", Unsupported):
        write(tmp_path, tensors={"wide": StoredTensor((65, 512), F16)})


def test_progress_rises_to_the_size(tmp_path):
    pack, reports = write(tmp_path), []
    slices_of(pack, lambda *report: reports.append(report))
    assert reports == sorted(reports)
    assert (reports[0], reports[-1]) == (("weights", 0, pack.size), ("weights", pack.size, pack.size))


def test_only_headers_are_copied_to_the_heap(tmp_path, monkeypatch):
    pack, copied = write(tmp_path), []
    monkeypatch.setattr(MemoryBlob, "read", lambda blob: copied.append(blob.size) or bytes(blob.handle))
    slices_of(pack)
    shards = [path.read_bytes() for path in tmp_path.glob("*.safetensors")]
    assert sum(copied) == sum(8 + int.from_bytes(shard[:8], "little") for shard in shards)


def test_a_browser_needs_no_native_module_to_open_a_source():
    native = {"filelock", "huggingface_hub", "mmap", "platformdirs", "safetensors", "pyweb.host.native.files"}
    code = "import sys, pyweb.loader; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "pyweb.weights.pack" in modules
    assert not native & set(modules)


NAMED = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]


@pytest.mark.parametrize(
    ("settings", "template"),
    [
        ({}, None),
        ({"tokenizer_config.json": {"chat_template": "inline"}}, "inline"),
        ({"tokenizer_config.json": {"chat_template": NAMED}}, "plain"),
        ({"tokenizer_config.json": {"chat_template": "inline"}, "chat_template.jinja": "雨\r\n".encode()}, "雨\n"),
        ({"chat_template.json": {"chat_template": "processor's"}}, "processor's"),
    ],
)
def test_chat_template(tmp_path, settings, template):
    assert write(tmp_path, settings, {}).chat_template == template


@pytest.mark.parametrize(("extra", "winner"), [({}, "map"), ({"added_tokens_decoder": {}}, "config")])
def test_special_tokens_are_merged(tmp_path, extra, winner):
    settings = {
        "tokenizer_config.json": {"eos_token": "config"} | extra,
        "special_tokens_map.json": {"eos_token": "map", "bos_token": "<s>"},
    }
    assert write(tmp_path, settings, {}).tokenizer_config == {"eos_token": winner, "bos_token": "<s>"} | extra


def first_slice(manifest, shard=0):
    return manifest["shards"][shard]["slices"][0]


def misalign(manifest):
    first_slice(manifest)["rows"] -= 1
    first_slice(manifest, 1)["first_row"] -= 1


def listing(name):
    return lambda manifest: manifest["files"].update({name: manifest["files"]["config.json"]})


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda m: m.update(version=2, tensors="laid out anew"), "version 2.*upgrade pyweb"),
        (lambda m: m["tensors"]["table"].update(format="q3_z"), "'q3_z'.*q4tp.*upgrade pyweb"),
        (lambda m: m.pop("format"), "not the manifest of a pyweb pack"),
        (lambda m: m["files"].pop("config.json"), "no config.json"),
        (lambda m: m["files"]["config.json"].update(size=3), "2 bytes, not 3"),
        (lambda m: m["shards"].pop(), "rows of 'matrix', which has 1001"),
        (lambda m: m["shards"].pop(0), "out of place"),
        (lambda m: m["shards"].append(m["shards"][-1]), "out of place"),
        (misalign, "out of place"),
        (lambda m: m["shards"][0].update(file="../x.safetensors"), "not listed"),
        (lambda m: m["files"][m["shards"][0]["file"]].update(size=(64 << 20) + 1), "too large"),
        (lambda m: m["tensors"]["table"].update(shape=[700, 1 << 40]), "too small"),
        (lambda m: m["tensors"]["table"].update(shape=[700, 95]), "valid shape"),
        *(
            (listing(name), "not a name")
            for name in ("../x", "a/../../x", "/x", "a\\b", "C:x", "%2e%2e/x", "", "x\n", "Manifest.json")
        ),
    ],
)
def test_a_lying_manifest_is_refused(tmp_path, tamper, message):
    write(tmp_path)
    with editing(tmp_path / "manifest.json") as manifest:
        tamper(manifest)
    with refused(message, Error):
        reopen(tmp_path)


def test_any_field_of_the_wrong_type_is_refused(tmp_path):
    write(tmp_path, tensors={"norm": TENSORS["norm"]})
    manifest = json.loads((tmp_path / "manifest.json").read_text("utf-8"))
    pending = [manifest]
    for parent in pending:
        for key, right in list(parent.items() if isinstance(parent, dict) else enumerate(parent)):
            for wrong in (None, True, -1, 1.5, [[]], {"x": None}):
                parent[key] = wrong
                with refused("manifest.json"):
                    parse_manifest(json.dumps(manifest).encode(), "manifest.json")
            parent[key] = right
            pending += [right] if isinstance(right, dict | list) else []


def test_a_shard_that_disagrees_with_the_manifest_is_refused(tmp_path):
    write(tmp_path)
    with editing(tmp_path / "manifest.json") as manifest:
        manifest["tensors"]["table"]["shape"] = [700, 64]
    with refused("does not hold 'table/values'"):
        slices_of(reopen(tmp_path))


def test_a_truncated_shard_is_refused(tmp_path):
    pack = write(tmp_path)
    shard_of(pack).write_bytes(b"")
    with refused("has 0 bytes"):
        slices_of(pack)
