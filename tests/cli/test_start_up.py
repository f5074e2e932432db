import os
import re
import subprocess
import sys

from tests.cli.support import pyweb
from tests.support import ROOT

SLOW_TO_IMPORT = {"gguf", "huggingface_hub", "playwright", "pydantic", "starlette", "tokenizers", "uvicorn", "wgpu"}


def test_help_imports_no_slow_package():
    done = pyweb("--help", environment={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"\| +(\w+)", done.stderr.decode()))
    assert done.returncode == 0 and "typer" in imported
    assert imported & SLOW_TO_IMPORT == set()


def test_ctrl_c_during_the_imports_ends_the_command_quietly_and_is_left_to_any_other_program(tmp_path):
    (tmp_path / "numpy.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    interrupting = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    done = pyweb("--help", environment=interrupting)
    assert (done.returncode, done.stderr) == (130, b"")
    for name, traceback in ("pyweb", False), ("app.py", True):
        (tmp_path / "bin").mkdir(exist_ok=True)
        (script := tmp_path / "bin" / name).write_text("import pyweb.cli")
        done = subprocess.run([sys.executable, script], env=os.environ | interrupting, capture_output=True)
        assert (b"KeyboardInterrupt" in done.stderr, done.returncode == 130) == (traceback, not traceback)
