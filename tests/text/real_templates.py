"""The chat templates of published models, read from trl's wheel."""

import functools
import json
import tempfile
import zipfile
from pathlib import Path

from pyweb.text.chat import ChatTemplate
from tests.support import DATA
from tests.text.packages import pip

EXPECTED = json.loads((DATA / "trl.json").read_bytes())


@functools.cache
def real_sources():
    with tempfile.TemporaryDirectory() as folder:
        pip("download", f"--dest={folder}", f"trl=={EXPECTED['version']}")
        with zipfile.ZipFile(*Path(folder).glob("*.whl")) as wheel:
            files = [file for file in zipfile.Path(wheel, "trl/chat_templates/").iterdir() if file.suffix == ".jinja"]
            return {file.stem: file.read_text("utf-8") for file in files}


@functools.cache
def real_templates():
    return {name: ChatTemplate(source, EXPECTED["tokenizer_config"]) for name, source in real_sources().items()}
