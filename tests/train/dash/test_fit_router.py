import asyncio
import errno
import json
import shutil
import signal
import subprocess
from dataclasses import replace

import pytest

import pyweb
from pyweb.loader import open_pack, save_pack
from pyweb.train.corpus import built_in_text
from pyweb.train.dash.fit import Plan, default_texts, fit_routers
from pyweb.train.dash.install import pack_folder
from pyweb.weights import writer
from pyweb.weights.dash import DashConfig
from tests.cli.support import command, error_of
from tests.cli.support import pyweb as run
from tests.support import ROOT, TINY, altered

PLAN = Plan(length=320, windows=4, epochs=3, dash=DashConfig(width=16, block=16, top_k=4, local_blocks=2))
TEXT = built_in_text()[:6000]


class Interrupt(BaseException):
    pass


def make_pack(source, folder):
    asyncio.run(save_pack(source, folder, "f16"))
    return folder


@pytest.fixture
def pack(tmp_path):
    return make_pack(TINY / "llama", tmp_path / "pack")


def fit(pack, text=TEXT, plan=PLAN, **options):
    return asyncio.run(fit_routers(pack_folder(pack), [text], plan, **options))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def interrupt_in_second_layer(pack):
    def progress(stage, done, total):
        if stage == "fit" and done > total * 0.6:
            raise Interrupt

    with pytest.raises(Interrupt):
        fit(pack, progress=progress)


def test_a_fit_adds_routers_and_keeps_all_else(pack):
    (pack / "README.md").write_text("mine")
    before, (shard,) = contents(pack), pack.glob("*.safetensors")
    inode, steps = shard.stat().st_ino, []
    report = fit(pack, progress=lambda stage, *step: stage == "fit" and steps.append(step))

    opened, after = asyncio.run(open_pack(pack)), contents(pack)
    assert opened.dash.layers == (*report.layers,) == ("model.layers.0.self_attn", "model.layers.1.self_attn")
    assert opened.tensors["model.layers.1.self_attn.router.qk_proj.weight"].shape == (32, 96)
    assert [name for name in before if before[name] != after[name]] == ["manifest.json"]
    assert shard.stat().st_ino == inode
    assert [*pack.parent.iterdir()] == [pack]
    assert steps == sorted(steps) and steps[-1][0] == steps[-1][1]
    assert report.kl > 0
    assert all(0 < each.router <= each.oracle < 1 for each in report.layers.values())


@pytest.mark.parametrize(("family", "kinds"), [("gemma3", "sliding_attention"), ("qwen3_5", "linear_attention")])
def test_only_layers_of_full_attention_get_routers(family, kinds, tmp_path):
    config = json.loads((TINY / family / "config.json").read_text("utf-8"))
    types = config.get("text_config", config)["layer_types"]
    assert kinds in types
    full = [f"model.layers.{i}.self_attn" for i, kind in enumerate(types) if kind == "full_attention"]
    assert [*fit(make_pack(TINY / family, tmp_path / "pack")).layers] == full


@pytest.mark.parametrize("family", ["smollm3", "phi3", "granitemoe"])
def test_layers_that_do_not_rotate_are_fused_or_have_experts_get_routers_too(family, tmp_path):
    source = altered(family, tmp_path / "model", use_sliding_window=False)
    layers = json.loads((source / "config.json").read_text("utf-8"))["num_hidden_layers"]
    assert [*fit(make_pack(source, tmp_path / "pack")).layers] == [f"model.layers.{i}.self_attn" for i in range(layers)]


def test_the_layer_that_routes_worst_can_stay_dense(pack):
    with pytest.raises(pyweb.BadArgument, match="--dense-layers must be 0 to 1"):
        fit(pack, dense_layers=2)
    everything, report = fit(pack), fit(pack, dense_layers=1)
    (dense,), opened = report.dense_layers, asyncio.run(open_pack(pack))
    (routed,) = opened.dash.layers
    gaps = {layer: each.oracle - each.router for layer, each in report.layers.items()}
    assert gaps[dense] > gaps[routed]
    assert not [name for name in opened.tensors if name.startswith(f"{dense}.router")]
    assert 0 < report.kl < everything.kl


def test_an_interrupted_fit_carries_on_to_the_same_pack(pack, tmp_path):
    before, reference, steps = contents(pack), shutil.copytree(pack, tmp_path / "reference"), []
    interrupt_in_second_layer(pack)
    assert contents(pack) == before
    resumed = fit(pack, progress=lambda stage, done, total: stage == "fit" and steps.append(done / total))
    assert steps[0] == 0.5
    assert replace(fit(reference), path=resumed.path) == resumed
    assert contents(pack) == contents(reference)


def test_another_text_starts_afresh(pack, caplog):
    interrupt_in_second_layer(pack)
    fit(pack, TEXT[100:])
    assert "starts from the beginning" in caplog.text and "Carrying on" not in caplog.text


def test_a_checkpoint_of_another_training_method_starts_afresh(pack, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr("pyweb.train.dash.fit._METHOD", 1)
        interrupt_in_second_layer(pack)
    fit(pack)
    assert "starts from the beginning" in caplog.text and "Carrying on" not in caplog.text


def test_a_damaged_checkpoint_starts_afresh(pack, caplog):
    interrupt_in_second_layer(pack)
    (saved,) = pack.parent.glob(".*fitting")
    saved.write_bytes(saved.read_bytes()[:1000])
    assert len(fit(pack).layers) == 2
    assert "is damaged" in caplog.text


def test_fitting_again_replaces_the_routers(pack, tmp_path):
    reference = shutil.copytree(pack, tmp_path / "reference")
    fit(pack, TEXT[100:], replace(PLAN, dash=replace(PLAN.dash, width=32)))
    fit(pack)
    fit(reference)
    assert contents(pack) == contents(reference)


def test_a_full_disk_loses_neither_the_pack_nor_the_work(pack, monkeypatch, caplog):
    fit(pack, TEXT[100:])
    before, write_file = contents(pack), writer.write_file

    def fill_up(path, data):
        write_file(path, data[:10])
        if path.name == "manifest.json":
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(pyweb.LoadError, match="No space left"):
        patch.setattr(writer, "write_file", fill_up)
        fit(pack)
    assert contents(pack) == before
    fit(pack)
    assert "after layer 2 of 2" in caplog.text


def test_what_cannot_be_fitted_is_refused(pack, tmp_path, monkeypatch):
    with pytest.raises(pyweb.BadArgument, match="at least 640; give more"):
        fit(pack, "Too short.")
    with pytest.raises(pyweb.Unsupported, match="embedding model"):
        fit(make_pack(TINY / "bert", tmp_path / "bert"))
    with pytest.raises(pyweb.Unsupported, match="DASH is not supported for Gemma 4"):
        fit(make_pack(TINY / "gemma4", tmp_path / "gemma4"))
    with pytest.raises(pyweb.Unsupported, match="only 128 tokens"):
        fit(make_pack(altered("llama", tmp_path / "short", max_position_embeddings=128), tmp_path / "short-pack"))
    monkeypatch.chdir(pack)
    with pytest.raises(pyweb.BadArgument, match="current folder"):
        fit(pack)


def test_the_default_text_is_long_and_leaves_out_the_reference_manual():
    from pydoc_data.topics import topics

    text = "".join(default_texts())
    assert len(text) > 5 * (Plan.windows + 1) * Plan.length
    assert not any(topic[200:400] in text for topic in topics.values() if len(topic) > 400)


def test_a_source_that_is_no_pack_is_sent_to_convert():
    assert "pyweb convert" in error_of("fit-router", TINY / "llama")


@pytest.mark.posix
def test_the_command_hears_ctrl_c_and_then_reports(tmp_path):
    pack = make_pack(altered("llama", tmp_path / "model", max_position_embeddings=1152), tmp_path / "pack")
    (text := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    before, arguments = contents(pack), ("fit-router", pack, "--text", text)
    with subprocess.Popen(command(*arguments), stderr=subprocess.PIPE, cwd=ROOT) as process:
        next(line for line in process.stderr if line.startswith(b"Fitting"))
        process.send_signal(signal.SIGINT)
        assert b"Interrupted" in process.stderr.read()
    assert (process.returncode, contents(pack)) == (130, before)

    done = run(*arguments)
    assert done.returncode == 0, done.stderr.decode()
    assert b"model.layers.1.self_attn" in done.stdout and b"KL from dense   0." in done.stdout
