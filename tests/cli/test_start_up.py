import re

from tests.cli.support import pyweb

SLOW_TO_IMPORT = {"gguf", "huggingface_hub", "playwright", "pydantic", "starlette", "tokenizers", "uvicorn", "wgpu"}


def test_help_imports_no_slow_package():
    done = pyweb("--help", environment={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"\| +(\w+)", done.stderr.decode()))
    assert done.returncode == 0 and "typer" in imported
    assert imported & SLOW_TO_IMPORT == set()
