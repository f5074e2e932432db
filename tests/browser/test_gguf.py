"""Packs made from GGUF files, in a real Pyodide, against llama.cpp."""

import numpy as np
import pytest

from pyweb.server.chromium import hosted
from pyweb.server.http import create_app
from tests.support import relative_error
from tests.weights.gguf.samples import (
    LLAMA_CPP_ROUNDING,
    RECORDED,
    TEXTS,
    VOCABULARIES,
    recorded_ids,
    with_vocabulary,
)
from tests.weights.gguf.writer import write_gguf
from tests.weights.support import save
from tools.common.driven_python import Python

NAMES = ("llama-bpe", "qwen2", "smollm", "gpt-4o", "llama2", "phi3", "gemma")


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    files = [write_gguf(folder / f"{name}.gguf", *with_vocabulary(VOCABULARIES[name]())) for name in NAMES]
    return [save(file, folder / file.stem) for file in [*files, RECORDED / "mixed.gguf"]]


@pytest.fixture(scope="module")
def python(packs, browser):
    with hosted(create_app(packs)) as url:
        yield Python(browser.new_page(), url)


@pytest.mark.parametrize("name", NAMES)
def test_a_vocabulary_gives_llama_cpps_ids(python, name):
    code = """
from pyweb import host
tokenizer = await host.open_tokenizer(await host.open_folder(f"packs/{name}.gguf/").fetch("tokenizer.json"))
result = [tokenizer.encode(text, add_special=True) for text in texts]
"""
    assert python.run(code, name=name, texts=TEXTS) == recorded_ids()[name]


def test_mixed_types_give_llama_cpps_logits(python):
    recorded = np.load(RECORDED / "logits.npz")
    code = """
import pyweb
async with await pyweb.load("mixed.gguf", context=128) as model:
    result = (await model.logits(ids, last=rows)).tolist()
"""
    found = python.run(code, ids=recorded["mixed.ids"].tolist(), rows=len(recorded["mixed"]))
    assert relative_error(np.array(found), recorded["mixed"]) < LLAMA_CPP_ROUNDING
