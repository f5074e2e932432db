"""`Predictor` on batches like Ray's, and the manual's example on a real Ray."""

import json
import re
import subprocess
import sys

import numpy as np
import pyarrow
import pytest

import pyweb.sync
from pyweb.bulk.ray import Predictor
from tests.support import ROOT, SMOLLM, TINY, altered

CPU = {"device": "cpu", "quant": "f16"}


def batch_of(**columns):
    return {name: pyarrow.array(values).to_numpy(zero_copy_only=False) for name, values in columns.items()}


def test_a_killed_workers_rows_are_answered_once(tmp_path):
    folder = altered("llama", tmp_path / SMOLLM)
    (example,) = re.findall("```python\n(.*?)```", (ROOT / "docs" / "ray.md").read_text("utf-8"), re.DOTALL)
    script = [sys.executable, ROOT / "tests" / "bulk" / "local_ray.py"]
    subprocess.run(script, input=example, text=True, cwd=tmp_path, check=True, timeout=600)
    assert (tmp_path / "killed").exists() and len([*tmp_path.glob("worker-*")]) >= 2
    prompts = [f"Name a fact about the number {n}." for n in range(32)]
    with pyweb.sync.load(folder) as model:
        expected = [reply.text for reply in model.generate_many(prompts, max_tokens=10, seed=1)]
    rows = json.loads((tmp_path / "rows.json").read_text("utf-8"))
    assert sorted((row["prompt"], row["generated_text"]) for row in rows) == sorted(zip(prompts, expected, strict=True))


def test_chats_are_answered_and_a_bad_row_spoils_only_itself():
    call = {"function": {"name": "f", "arguments": "{}"}}
    chat = [
        {"role": "user", "content": "Why?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "So."},
    ]
    predictor = Predictor(TINY / "llama", "chat", CPU, max_tokens=4, seed=1)
    found = predictor(batch_of(id=[7, 8, 9], chat=[None, chat, [{"role": "wizard", "content": ""}]]))
    with pyweb.sync.load(TINY / "llama", **CPU) as model:
        assert found["generated_text"].tolist() == ["", model.generate(chat, max_tokens=4, seed=1).text, ""]
    assert (found["id"].tolist(), found["finish_reason"].tolist()) == ([7, 8, 9], ["", "length", ""])
    assert "NoneType" in found["error"][0] and found["error"][1] == "" and "wizard" in found["error"][2]
    for columns, cause in ({"text": ["a"]}, "no column 'chat'"), ({"chat": ["a"], "error": [""]}, "overwritten"):
        with pytest.raises(pyweb.BadArgument, match=cause):
            predictor(batch_of(**columns))
    with pytest.raises(pyweb.BadArgument, match="top_p"):
        Predictor(TINY / "llama", load=CPU, top_p=2)


def test_texts_are_embedded_and_one_that_is_too_long_is_nan():
    found = Predictor(TINY / "bert", load=CPU, prefix="Of ")(batch_of(prompt=["Sky", "sky " * 200, "Bread"]))
    with pyweb.sync.load(TINY / "bert", **CPU) as model:
        np.testing.assert_allclose(found["embedding"][::2], model.embed(["Sky", "Bread"], prefix="Of "), atol=1e-5)
    assert np.isnan(found["embedding"][1]).all() and found["error"][1].startswith("the text has ")
