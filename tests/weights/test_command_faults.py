"""The faults of files, networks and configs, as the command line meets them."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, TINY, altered, rename_tensors
from tests.weights.server import HTML
from tests.weights.support import contents, flip_last_byte, load, shard_of

NAME = "acme/tiny"


@pytest.fixture
def run(pyweb):
    """The tokens of an answer, or the error."""

    def run(source, fails=False):
        flags = ["--device", "cpu", "--temperature", 0, "--max-tokens", 4, "--json"]
        result = pyweb("run", "Hi", "--model", source, *flags, fails=fails)
        return result if fails else result["token_ids"]

    return run


@pytest.mark.parametrize("place", ["url", "hub"])
def test_a_cut_download_a_flipped_byte_and_no_network_change_no_answer(run, hub, ready, place):
    prefix = hub.publish(NAME, ready) if place == "hub" else "/pack/"
    source, shard = NAME if place == "hub" else hub.host(ready), prefix + shard_of(load(ready)).name
    hub.mishaps[shard], expected = ["cut"], run(ready)
    assert run(source) == expected
    assert hub.fetched(shard) == [0, len(hub.files[shard]) // 2]
    flip_last_byte(shard_of(load(source)))
    assert run(source) == expected
    hub.gone = True
    assert run(source) == expected


def test_what_the_network_refuses_is_named(run, hub, qwen3, ready, packs):
    url, shard = hub.host(ready), shard_of(load(ready)).name
    hub.files[f"/pack/{shard}"] = HTML
    assert f"{url}{shard} is a web page" in run(url, fails=True)
    hub.refusals[hub.publish(NAME, qwen3)] = (401, "GatedRepo")
    assert "is gated" in run(NAME, fails=True)
    assert "check the spelling or, if it is private" in run("acme/tinny", fails=True)
    hub.gone = True
    assert "check the network" in run(NAME, fails=True)
    assert not list(packs.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "pyweb runs bert, "),
        ({"hidden_act": "mish"}, "pyweb runs silu, "),
        ({"rope_scaling": {"type": "spiral"}}, "pyweb runs default, "),
        ({"quantization_config": {"quant_method": "awq"}}, "f32, f16 or bf16"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
    ],
)
def test_a_config_that_cannot_run(run, tmp_path, changes, message):
    assert message in run(altered("llama", tmp_path / "model", **changes), fails=True)


def test_an_older_config_and_another_name_for_the_tied_table_change_no_answer(run, tmp_path):
    scaling = json.loads((TINY / "llama3" / "config.json").read_text("utf-8"))["rope_parameters"]
    theta, scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    older = altered("llama3", tmp_path / "older", rope_parameters=None, rope_theta=theta, rope_scaling=scaling)
    assert run(older) == run(TINY / "llama3")
    renamed = altered("llama", tmp_path / "renamed")
    rename_tensors(renamed / "model.safetensors", lambda name: name.replace("model.embed_tokens", "lm_head"))
    assert run(renamed) == run(TINY / "llama")


def test_weights_that_cannot_be_read(run, llama):
    weights, index = llama / "model.safetensors", llama / "model.safetensors.index.json"
    tensors = load(llama).tensors
    weights.write_bytes(b"\xff" * 64)
    assert "model.safetensors is damaged" in run(llama, fails=True)
    weights.rename(llama / "pytorch_model.bin")
    assert "only pickled weights" in run(llama, fails=True)
    index.write_text(json.dumps({"weight_map": dict.fromkeys(tensors, "../model.safetensors")}))
    assert "not a name that a shard may have" in run(llama, fails=True)
    (llama / "model.gguf").write_bytes(b"GGUF\3\0\0\0" + b"\xff" * 64)
    assert "claims to have" in run(llama / "model.gguf", fails=True)


def converting(source, out, setup="pass"):
    code = f"import os, resource, pyweb.cli; {setup}; pyweb.cli.main()"
    command = [sys.executable, "-c", code, "convert", source, out, "--quant", "f16"]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_processes_that_are_killed_run_out_of_room_or_race_spoil_no_pack(qwen3, ready):
    before = contents(ready)
    killed = converting(
        qwen3, ready, "os.fsync = lambda file: os.fstat(file).st_size > 50_000 and os.kill(os.getpid(), 9)"
    )
    full = converting(qwen3, ready, "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))")
    killed.communicate()
    assert full.communicate()[1].splitlines()[-1].startswith(f"error: cannot write {ready}")
    assert (killed.returncode, full.returncode, contents(ready)) == (-signal.SIGKILL, 1, before)

    rivals = [converting(qwen3, ready) for _ in range(2)]
    assert all(rival.communicate()[0].startswith("Wrote qwen3 in f16") for rival in rivals)
    assert contents(ready) == contents(Path(load(qwen3, "f16").folder.location))
    assert not list(ready.parent.glob(".*"))
