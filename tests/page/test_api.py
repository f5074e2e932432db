"""What a script uses, natively."""

import asyncio
import pickle
import shutil
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import pytest

import pyweb
import pyweb.sync
from tests.support import TINY, altered


@pytest.mark.parametrize("decorator", [pyweb.expose, pyweb.chat])
def test_a_decorator_leaves_a_function_as_it_is_and_refuses_anything_else(decorator):
    def double(number):
        return 2 * number

    assert decorator(double) is double
    for other in ("name", int, len):
        with pytest.raises(pyweb.BadArgument, match="takes a function"):
            decorator(other)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_s_text_is_the_same_however_it_was_saved(encoding):
    assert pyweb.File("a.txt", "café\r\n雨".encode(encoding)).text() == "café\n雨"


def test_a_file_has_a_type_and_names_itself_in_errors():
    file = pyweb.File("a.pdf", bytearray(b"\xff"))
    assert (file.type, file.data) == ("application/pdf", b"\xff") and pickle.loads(pickle.dumps(file)) == file
    assert pyweb.File("a.txt.gz", "é") == pyweb.File("a.txt.gz", b"\xc3\xa9", "application/octet-stream")
    assert [pyweb.File(name, "").type for name in ("Sales: #1.png", "data:text/html,a.png")] == ["image/png"] * 2
    with pytest.raises(pyweb.BadArgument, match=r"a\.pdf is not Unicode text"):
        file.text()
    with pytest.raises(pyweb.BadArgument, match="a name, then bytes"):
        pyweb.File(b"data", "a.txt")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets the user's data folder be moved")
def test_each_script_has_its_own_storage(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.delenv("PYWEB_STORAGE")

    def storage_of(script, cwd):
        script.parent.mkdir(exist_ok=True)
        script.write_text("import pyweb; print(pyweb.storage())")
        return Path(subprocess.check_output([sys.executable, script], cwd=cwd, text=True).strip())

    one, other = tmp_path / "one" / "app.py", tmp_path / "other" / "app.py"
    folder = storage_of(one, tmp_path)
    # Users' files are in there, so every release must give a script this same folder.
    assert folder.is_dir() and folder == tmp_path / "data" / "pyweb" / f"app-{sha256(bytes(one)).hexdigest()[:12]}"
    assert storage_of(one, one.parent) == folder != storage_of(other, tmp_path)


async def test_callers_share_one_load_whoever_of_them_is_cancelled(tmp_path):
    source = altered("llama", tmp_path / "model")
    first, *others = (asyncio.ensure_future(pyweb.shared(source, device="cpu")) for _ in range(3))
    await asyncio.sleep(0)
    first.cancel()
    model, same = await asyncio.gather(*others)
    assert model is same is await pyweb.shared(str(source), device="cpu")
    assert (await pyweb.shared(source, device="cpu", context=16)).info.context == 16 != model.info.context
    await model.close()
    assert not (await pyweb.shared(source, device="cpu")).closed


def test_a_failed_load_is_tried_again_and_blocking_code_shares_too(tmp_path):
    with pytest.raises(pyweb.LoadError):
        pyweb.sync.shared(tmp_path / "model", device="cpu")
    shutil.copytree(TINY / "llama", tmp_path / "model")
    with pyweb.sync.shared(tmp_path / "model", device="cpu") as model:
        assert model is pyweb.sync.shared(tmp_path / "model", device="cpu")
        assert model.generate("Hi", max_tokens=1).usage.prompt_tokens
