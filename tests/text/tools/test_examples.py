"""The examples that build on schemas, embeddings and tools, natively."""

import asyncio
import runpy
import sys

import pyweb
from pyweb.host.resources import STATIC
from tests.text.tools.support import calling_model


def example(name):
    return str(STATIC / "chat" / "examples" / name)


def test_semantic_search_says_how_to_add_a_model_that_is_missing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "nowhere")])
    runpy.run_path(example("semantic_search.py"), run_name="__main__")
    assert f"--model {tmp_path / 'nowhere'}" in capsys.readouterr().out


def test_the_tool_loop_hands_back_results_and_errors(tmp_path, capsys):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "CITY"}}\n</tool_call>'
    turns, prompts = [call.replace("CITY", "Rome"), call.replace("CITY", "Oslo"), "Cold."], []

    async def loop():
        async with await pyweb.load(calling_model("qwen3", "qwen", tmp_path / "model"), device="cpu") as model:

            async def generate(sequence):
                prompts.append(model.tokenizer.decode(sequence.tokens))
                for token in [*model.tokenizer.encode(turns.pop(0)), 2]:
                    yield token

            model._engine.generate = generate
            await runpy.run_path(example("tool_loop.py"), {"model": model})["main"]()

    asyncio.run(loop())
    assert capsys.readouterr().out.endswith("-> 3 degrees and snowing\nCold.\n")
    assert "tool\nThat failed: KeyError('Rome')" in prompts[1]
    assert "tool\n3 degrees and snowing" in prompts[2]
