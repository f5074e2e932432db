"""The first load on a hardware GPU checks its kernels. Here a software adapter stands in for one."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock

import numpy as np
import pytest

import pyweb
from pyweb import host, models
from pyweb.engine import device_check, probes, tuner
from pyweb.host.cpu import NumpyDevice
from pyweb.host.native import adapters
from pyweb.loader import load_pack, open_pack
from pyweb.nn import ops
from pyweb.nn.tuning import Tuning
from pyweb.weights.formats import F32, FORMATS, Q8
from tests.nn.rig import FAST_INT8
from tests.support import DATA, LOGITS_TOLERANCE, ROOT, TINY, relative_error, transformers_logits
from tools.common.shapes import SHAPES

FLUSHING = """
fn flushing(bits: u32) -> vec2f {
    return select(unpack2x16float(bits), vec2f(), abs(unpack2x16float(bits)) < vec2f(0x1p-14f));
}
"""


def one_row(format=Q8):
    probe, *_ = probes.product_probes(format)
    return [probe._replace(steps=probe.steps[:1])]


@pytest.fixture(autouse=True)
def own_notes(monkeypatch, tmp_path):
    monkeypatch.setenv("PYWEB_CACHE", str(tmp_path))


async def gpu(rewrite=lambda source: source, **claimed):
    device = await host.open_device("gpu")
    device.capabilities, compile, device.compiled = (
        replace(device.capabilities, kind="hardware", **claimed),
        device.compile,
        [],
    )
    device.compile = lambda name, source, writable: (
        device.compiled.append(name) or compile(name, rewrite(source), writable)
    )
    return device


async def test_a_pass_is_remembered_for_the_adapter_and_the_release(monkeypatch, caplog):
    async def compiled(**claimed):
        await device_check.verify(device := await gpu(**claimed), one_row())
        assert device.capabilities.subgroup_size > 0
        return device.compiled

    assert [await compiled(), await compiled(), await compiled(adapter="another")] == [["matvec"], [], ["matvec"]]
    monkeypatch.setattr(device_check, "__version__", "99")
    assert await compiled() == ["matvec"]
    assert not caplog.text


async def test_the_first_notes_are_understood(monkeypatch):
    """Never write the file again. A note's key has the release, so only its text can be frozen."""
    notes = json.loads((DATA / "notes_v1.json").read_text("utf-8"))
    monkeypatch.setattr(host, "recall", AsyncMock(side_effect=lambda key: notes[key.split()[0]]))
    await device_check.verify(device := await gpu(), [probes.LAYER_NORM, probes.SAMPLER])
    assert (device.compiled, await tuner.recall(device.capabilities)) == ([], Tuning(128, 34.5, 52.25))


def test_no_workgroup_memory_holds_matrices_which_safari_may_not_compile():
    text = "\n".join(path.read_text("utf-8") for path in (ROOT / "shaders").rglob("*.wgsl"))
    matrices = [r"mat\dx\d\w*"]
    for _ in "aliases and structs", "those that hold them":
        matrices += re.findall(rf"(?:alias|struct) (\w+) [={{][^;}}]*\b(?:{'|'.join(matrices)})\b", text)
    assert "Octet" in matrices and not re.findall(rf"var<workgroup>.*\b(?:{'|'.join(matrices)})\b", text)


@pytest.mark.parametrize(
    "fault",
    [
        {
            "rewrite": lambda source: source.replace(
                "subgroupShuffleXor(total, 2u)", "subgroupShuffleXor(total, 3u - 2u)"
            )
        },
        {"rewrite": lambda source: source.replace("subgroupShuffleXor", "unknownFunction")},
        {
            "rewrite": lambda source: source.replace(
                "first_group += ROW_THREADS", "first_group += 999u * (ROW_THREADS - 16u) + 16u"
            )
        },
        {"subgroup_size": 32},
    ],
    ids=["wrong", "does not compile", "wrong after one pass", "too wide a subgroup"],
)
async def test_a_faulty_tuned_variant_gives_way_to_the_portable_one(fault, caplog):
    device = await gpu(**fault)
    if "subgroup_size" in fault and (await gpu()).capabilities.subgroup_size >= 32:
        pytest.skip("this adapter's subgroups are really that wide")
    await device_check.verify(device, one_row())
    assert (device.capabilities.subgroup_size, device.compiled) == (0, ["matvec", "matvec"])
    assert re.search("check of products of q8 .* portable kernels", caplog.text, re.DOTALL)


async def test_a_load_fails_if_the_portable_variant_is_wrong_too(monkeypatch):
    monkeypatch.setattr("pyweb.loader.probes_for", lambda *arguments: one_row())
    device = await gpu(lambda source: source.replace("a.w * b.w", "a.w * b.z"))
    with pytest.raises(pyweb.DeviceError, match=r"products of q8 gave an error .*driver.*pyweb doctor"):
        await load_pack(await open_pack(TINY / "llama", "q8"), device)


async def test_a_failed_check_ends_the_download(monkeypatch):
    async def failing(device, probes):
        raise pyweb.DeviceError("wrong")

    monkeypatch.setattr(device_check, "verify", failing)
    reports = []
    with pytest.raises(pyweb.DeviceError, match="wrong"):
        await pyweb.load(DATA / "pack_v1", device="gpu", progress=lambda *report: reports.append(report))
    assert not [stage for stage, done, total in reports if done == total]


async def test_a_load_outlives_first_programs_that_do_not_compile(monkeypatch):
    monkeypatch.setattr("pyweb.loader.probes_for", lambda *arguments: one_row())
    device = await gpu(lambda source: source.replace("subgroupShuffleXor", "unknownFunction"))
    async with await load_pack(await open_pack(TINY / "llama", "f16"), device) as model:
        tokens, expected = transformers_logits("llama")
        assert relative_error(await model.logits(tokens[:1]), expected[:1]) < LOGITS_TOLERANCE


@pytest.mark.parametrize(("right", "portable"), [("total, 2u", True), ("a.w * b.w", False)])
async def test_a_report_of_a_fault_says_whether_the_portable_kernels_agree(monkeypatch, right, portable):
    monkeypatch.setattr(probes, "every_probe", lambda hardware: one_row())
    device = await gpu(
        lambda source: source.replace(right, right.replace("2", "1").replace("w", "z")), timestamps=False
    )
    report = await device_check.report(device)
    assert (report["agrees_with_numpy"], report["portable_kernels_agree"]) == (False, portable)


async def test_wrong_8_bit_products_are_dropped_alone(caplog):
    wanted = probes.product_probes(Q8)[1:2]
    assert await device_check.trusted(await gpu(), FAST_INT8, wanted) == FAST_INT8
    device = await gpu(lambda source: source.replace("weights, input.y", "0u, input.y"), adapter="spoiled")
    assert not (await device_check.trusted(device, FAST_INT8, wanted)).uses_int8
    assert device.capabilities.subgroup_size > 0
    assert "16-bit products of q8" in caplog.text


@pytest.mark.parametrize("remembered", [False, True], ids=["timed now", "timed before"])
async def test_a_model_does_without_8_bit_products_that_are_wrong(monkeypatch, caplog, remembered):
    monkeypatch.setattr("pyweb.loader.probes_for", lambda *arguments: probes.product_probes(Q8)[1:2])
    monkeypatch.setattr(tuner, "recall", AsyncMock(return_value=FAST_INT8 if remembered else None))
    monkeypatch.setattr(tuner, "tune", AsyncMock(return_value=FAST_INT8))
    device = await gpu(lambda source: source.replace("weights, input.y", "0u, input.y"), timestamps=True)
    async with await load_pack(await open_pack(TINY / "llama", "q8"), device) as model:
        await model._engine.tune()
        assert model._engine.workspace.tuning == replace(FAST_INT8, int8_teraflops=0.0)
    assert "So products run in f32" in caplog.text


async def test_a_load_does_not_wait_for_the_probes_of_a_remembered_timing(monkeypatch):
    monkeypatch.setattr("pyweb.loader.probes_for", lambda *arguments: probes.product_probes(Q8)[1:2])
    monkeypatch.setattr(tuner, "recall", AsyncMock(return_value=FAST_INT8))
    for at_first in Tuning(), FAST_INT8:  # The second load finds that the probe has passed.
        async with await load_pack(await open_pack(TINY / "llama", "q8"), await gpu(timestamps=True)) as model:
            assert model._engine.workspace.tuning == at_first
            await model._engine.tune()
            assert model._engine.workspace.tuning == FAST_INT8


@pytest.mark.parametrize(("context", "format", "probed"), [(2049, Q8, True), (2048, Q8, False), (2049, F32, False)])
def test_8_bit_attention_is_probed_only_for_a_model_that_may_use_it(context, format, probed):
    _, blueprint = models.build(SHAPES["tiny"], context)
    found = probes.probes_for(blueprint, {name: SimpleNamespace(format=format) for name in blueprint.matrices})
    assert ("8-bit attention over f16" in [probe.name for probe in found]) == probed


async def test_8_bit_attention_is_probed_where_it_can_run():
    def spoiled(source):
        return source.replace("page += PAGE", "page += 1000u * PAGE")

    wanted = [probes.rounded_attention_probe(ops.Heads(6, 2, 64, 0.125, rotated=64))]
    assert not (await device_check.trusted(await gpu(spoiled), FAST_INT8, wanted)).uses_int8
    assert await device_check.trusted(await gpu(), FAST_INT8, wanted) == FAST_INT8
    await device_check.trusted(without := await gpu(subgroup_size=0), FAST_INT8, wanted)
    assert without.compiled == []


@pytest.mark.parametrize(
    ("probe", "right", "wrong"),
    [
        (probes.IMAGES, "22u", "21u"),
        (probes.SPEECH, "kind * VALUES", "0u"),
        (probes.SPEECH, "Picked(best.token", "Picked(best.token + 1u"),
    ],
    ids=["images", "cross-attention", "tokens"],
)
async def test_the_probes_of_images_and_speech_notice_a_fault(probe, right, wrong):
    faults = []
    for device in await gpu(), await gpu(lambda source: source.replace(right, wrong)):
        device.capabilities = replace(device.capabilities, kind="software")  # Its kernels compile faster.
        faults += [outcome.fault[:13] for outcome in await device_check._run_all(device, [probe])]
    assert faults == ["", "gave an error"]


@pytest.mark.parametrize("name", ["q8", "q6_k", "q4_1"])
async def test_a_gpu_that_flushes_subnormals_is_right(name, caplog):
    def flushed(source):
        return source.replace("unpack2x16float(", "flushing(") + FLUSHING

    await device_check.verify(await gpu(flushed), one_row(FORMATS[name]))
    assert not caplog.text
    naive = await gpu(lambda source: flushed(source.replace("unpack_scales(g", "unpack2x16float(g")), adapter="naive")
    with pytest.raises(pyweb.DeviceError):
        await device_check.verify(naive, one_row(FORMATS[name]))


async def test_every_probe_has_a_reference_that_can_be_compared():
    for probe in probes.every_probe(hardware=True):
        results = await device_check._run(NumpyDevice(), probe, set())
        assert all(0 < np.linalg.norm(each) < np.inf for each in results), probe.name


async def test_a_sampler_that_ignores_top_p_is_noticed():
    device = await gpu(lambda source: source.replace("top_p < 1.0", "top_p < 0.0"))
    device.capabilities = replace(device.capabilities, kind="software")  # Its kernels compile faster.
    (outcome,) = await device_check._run_all(device, [probes.SAMPLER])
    assert "gave an error" in outcome.fault


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", {"the sampler"}),
        ("qwen3_moe", {"the sampler", "experts"}),
        ("qwen3_5", {"the sampler", "the delta rule"}),
        ("lfm2", {"the sampler", "short convolutions"}),
        ("whisper", {"layer norm", "Whisper's own kernels"}),
    ],
)
def test_a_model_gets_the_probes_of_its_own_layers_and_formats(family, expected):
    _, blueprint = models.build(json.loads((TINY / family / "config.json").read_bytes()), 64)
    tensors = {name: SimpleNamespace(format=F32 if "embed" in name else Q8) for name in blueprint.matrices}
    found = [probe.name for probe in probes.probes_for(blueprint, tensors)]
    assert {*found} == {
        *(f"{bits}products of q8" for bits in ("", "16-bit ", "8-bit ")),
        "products of f32",
        "attention over f16",
        *expected,
    }


@pytest.mark.parametrize(
    ("vendor", "device", "width"),
    [
        ("", "Intel(R) Iris(TM) Plus Graphics", 8),
        ("", "Apple M2", 32),
        ("radv", "AMD Radeon 780M", 32),
        ("ARM", "Mali", 0),
    ],
)
def test_a_subgroups_width_is_trusted_only_where_it_is_fixed(vendor, device, width):
    assert adapters._narrowest_subgroup(SimpleNamespace(info={"vendor": vendor, "device": device})) == width
