"""The built wheel, installed in an environment of its own, far from the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.browser.harness import ChatPage, serving
from tests.support import ROOT, TINY


def output_of(*command, cwd):
    result = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def install_wheel(folder):
    """Returns the new environment's Python. It borrows our dependencies, which spares their download."""
    output_of(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    venv.create(folder / "environment", symlinks=True)
    python = folder / "environment" / "bin" / "python"
    output_of(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel, cwd=folder)
    packages = output_of(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=folder)
    # Python does not read the .pth files of a folder added this way, so an editable install stays out of sight.
    Path(packages, "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return python


def test_run_and_serve_work_from_the_installed_wheel(page, tmp_path):
    python = install_wheel(tmp_path)
    shutil.copytree(TINY / "llama", tmp_path / "model")
    model = ["--model", "./model", "--quant", "f16"]
    where = output_of(python, "-c", "from pyweb.host import resources; print(resources.SHADERS)", cwd=tmp_path)
    assert Path(where).is_relative_to(tmp_path)

    settings = ["--device", "gpu", "--temperature", "0", "--max-tokens", "8", "--json"]
    native = json.loads(output_of(python.with_name("pyweb"), "run", *model, *settings, "Hello", cwd=tmp_path))
    with serving(*model, python=python, cwd=tmp_path) as url:
        reply = ChatPage(page, url + "?temperature=0&max_tokens=8").wait_until_ready().ask("Hello")
    assert reply["token_ids"] == native["token_ids"] != []
