import asyncio
import json

import numpy as np
from typer.testing import CliRunner

import pyweb
from pyweb.cli import app
from tests.support import ROOT, TINY

DECODERS = sorted(
    path.parent.name
    for path in TINY.glob("*/expected.npz")
    if "logits" in np.load(path)
    and json.loads((path.parent / "config.json").read_text("utf-8"))["model_type"] != "bert"
)
HELD_OUT = (ROOT / "LICENSE").read_text("utf-8")


def output_of(*arguments):
    """Runs a command in this process, so that its errors arrive as exceptions, and returns its output."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def result_of(*arguments):
    return json.loads(output_of(*arguments, "--json"))


def with_models(work, *sources, device="cpu"):
    """Runs `work` on loaded models, each given as a source and a quantization."""

    async def run():
        models = [await pyweb.load(source, quant=quant, device=device) for source, quant in sources]
        try:
            return await work(*models)
        finally:
            for model in models:
                await model.close()

    return asyncio.run(run())
