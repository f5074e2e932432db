from pathlib import Path

import pytest

from pyweb.weights.atomic import locked
from tests.weights.support import checkpoint_tensors, contents, editing, load, save, shard_of


def test_convert_writes_the_pack_that_load_would_and_nothing_else(pyweb, qwen3, tmp_path, packs):
    out = tmp_path / "new" / "pack"
    assert pyweb("convert", qwen3, out, "--quant", "q4tp", "--json") == {
        "name": "qwen3",
        "quant": "q4tp",
        "parameters": sum(tensor.size for tensor in checkpoint_tensors(qwen3).values()),
        "size": sum(len(data) for name, data in contents(out).items() if name != "manifest.json"),
        "path": str(out),
    }
    assert list(out.parent.iterdir()) == [out]
    assert not packs.exists()
    assert contents(out) == contents(Path(load(qwen3, "q4tp").folder.location))


def test_convert_fills_an_empty_folder_and_replaces_a_pack(pyweb, llama, ready, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "llama in f16" in pyweb("convert", llama, tmp_path / "empty", "--quant", "f16")
    pyweb("convert", llama, ready, "--quant", "f16")
    assert contents(ready) == contents(tmp_path / "empty")


def test_convert_copies_a_pack_even_onto_itself(pyweb, server, ready, tmp_path):
    before = contents(ready)
    pyweb("convert", ready, ready)
    pyweb("convert", server.host(ready), tmp_path / "copy")
    assert contents(ready) == contents(tmp_path / "copy") == before


def test_convert_destroys_nothing_but_a_pack(pyweb, qwen3, ready, tmp_path, monkeypatch):
    (ready / "README.md").write_text("mine")
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "manifest.json").write_text('{"name": "a web app"}')
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    before = contents(tmp_path)
    assert "README.md, which is no part of a pack" in pyweb("convert", qwen3, ready, fails=True)
    assert "manifest.json, which is no part" in pyweb("convert", qwen3, tmp_path / "app", fails=True)
    assert "no part of a pack" in pyweb("convert", qwen3, qwen3, fails=True)
    assert "is a file" in pyweb("convert", qwen3, ready / "README.md", fails=True)
    assert "cannot write" in pyweb("convert", qwen3, ready / "README.md" / "pack", fails=True)
    assert "current folder" in pyweb("convert", qwen3, ".", fails=True)
    assert contents(tmp_path) == before


def test_cache_list(pyweb, qwen3, packs):
    assert pyweb("cache", "list", "--json") == []
    path = Path(load(qwen3).folder.location)
    runtime = packs.parent / "runtime" / "pyodide-1"
    runtime.mkdir(parents=True)
    (runtime / "pyodide.mjs").write_bytes(bytes(10))
    size = sum(map(len, contents(path).values()))
    assert pyweb("cache", "list", "--json") == [
        {"kind": "pack", "name": "qwen3", "quant": "q8", "size": size, "path": str(path)},
        {"kind": "runtime", "name": "runtime", "quant": None, "size": 10, "path": str(runtime)},
    ]
    assert pyweb("cache", "list").splitlines()[0].split()[::3] == ["qwen3", "q8"]
    pyweb("cache", "remove", "runtime")
    assert (runtime.exists(), path.exists()) == (False, True)


def test_cache_remove_takes_only_what_is_named(pyweb, qwen3, llama, packs):
    def left():
        return [(entry["name"], entry["quant"]) for entry in pyweb("cache", "list", "--json")]

    load(qwen3), load(qwen3, "f16"), load(llama), load(llama, "f16")
    save(qwen3, packs / "put-here-by-the-user")
    assert "--all" in pyweb("cache", "remove", fails=True)
    assert "holds no '..'" in pyweb("cache", "remove", "llama", "..", fails=True)
    assert len(left()) == 4
    pyweb("cache", "remove", "qwen3", "--quant", "f16")
    assert left() == [("llama", "f16"), ("llama", "q8"), ("qwen3", "q8")]
    assert len(pyweb("cache", "remove", llama, "--json")) == 2
    assert left() == [("qwen3", "q8")]
    pyweb("cache", "remove", "--all")
    assert [path.name for path in packs.iterdir()] == ["put-here-by-the-user"]


def test_cache_remove_spares_a_pack_that_is_being_written(pyweb, qwen3):
    path = Path(load(qwen3).folder.location)
    with locked(path, pytest.fail):
        assert "being written" in pyweb("cache", "remove", "--all", fails=True)
    assert path.exists()


def test_a_packs_name_stays_text(pyweb, server, ready, packs):
    with editing(ready / "manifest.json") as manifest:
        manifest.update(name="\x1b[2J[bold]x\n", quant="../../up")
    assert Path(load(server.host(ready)).folder.location).parent == packs
    assert pyweb("cache", "list").startswith("\\x1b[2J[bold]x ")


@pytest.mark.parametrize("manifest", [None, "", '{"format": "pyweb-pack", "ver'])
def test_convert_replaces_a_damaged_or_littered_pack_and_keeps_its_mode(pyweb, llama, ready, manifest):
    (ready / ".DS_Store").write_bytes(b"\0")
    ready.chmod(0o700)
    mode = ready.stat().st_mode
    if manifest is not None:
        (ready / "manifest.json").write_text(manifest)
    (ready / "notes.txt").write_text("mine")
    assert "notes.txt, which is no part of a pack" in pyweb("convert", llama, ready, fails=True)
    (ready / "notes.txt").unlink()
    pyweb("convert", llama, ready)
    assert (load(ready).name, ready.stat().st_mode) == ("llama", mode)


def test_a_pack_whose_removal_was_killed_is_listed_as_unfinished(pyweb, qwen3):
    shard_of(load(qwen3)).unlink()
    assert [entry["kind"] for entry in pyweb("cache", "list", "--json")] == ["unfinished"]
