"""Times decoding with and without a JSON schema, natively and in Chromium, for docs/structured-output.md."""

import argparse
import asyncio
import inspect
import statistics
import tempfile
from pathlib import Path

import pyweb
from pyweb.loader import open_pack
from tools.common import synthetic
from tools.common.chromium import run_python
from tools.common.shapes import SHAPES


async def speeds(source: str) -> list[str]:
    """Leaves out the first two replies, which fill the mask cache. This function's source is also sent to Pyodide."""
    properties = {
        "product_name": {"type": "string", "maxLength": 40},
        "quantity": {"type": "integer", "minimum": 1, "maximum": 99},
        "in_stock": {"type": "boolean"},
    }
    item = {"type": "object", "properties": properties, "required": list(properties)}
    schemas = {
        "no schema": None,
        "one long string": {"type": "string", "minLength": 10_000},
        "a list of records": {"type": "array", "items": item, "minItems": 100},
    }
    lines = []
    async with await pyweb.load(source, device="gpu") as model:
        for name, schema in schemas.items():
            settings = {"raw": True, "max_tokens": 200, "temperature": 1, "top_p": 1, "schema": schema}
            usages = [(await model.generate("JSON:", seed=seed, **settings)).usage for seed in range(7)][2:]
            rates = [(usage.completion_tokens - 1) / usage.decode_seconds for usage in usages]
            lines.append(f"{name:<18}{statistics.median(rates):>6,.0f} ({min(rates):,.0f} to {max(rates):,.0f})")
    return lines


async def compare(folder: Path) -> None:
    print("Natively, in tokens/s", *await speeds(str(folder)), sep="\n", flush=True)
    pack = await open_pack(folder)
    program = f"import json, statistics, pyweb\n{inspect.getsource(speeds)}\njson.dumps(await speeds({pack.name!r}))"
    print("In Chromium", *run_python(program, [pack]), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmarks.schemas", description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="a tokenizer.json, such as the one that masks.py saves")
    parser.add_argument("--shape", choices=SHAPES.keys() - {"minilm"}, default="qwen3-0.6b")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        synthetic.write_q4tp_pack(options.shape, Path(folder), tokenizer=options.tokenizer.read_bytes())
        asyncio.run(compare(Path(folder)))


if __name__ == "__main__":
    main()
