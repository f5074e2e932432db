"""Runs llama.cpp's own benchmarks, `llama-bench` and `llama-batched-bench`, from PATH."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from tools.common.trial import summarize

_NO_MATRIX_CORES = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}


def measure(model: Path, prompt_tokens: int, tokens: int, depth: int, matrix_cores: bool = True) -> dict[str, Any]:
    # Each test is asked for twice and the second kept: a process's first can be several times slower.
    sizes = ["-p", f"{prompt_tokens},{prompt_tokens}", "-n", f"{tokens},{tokens}", "-d", str(depth)]
    output = subprocess.run(
        ["llama-bench", "-m", model, "-fa", "1", *sizes, "-o", "json"],
        env=os.environ | ({} if matrix_cores else _NO_MATRIX_CORES),
        capture_output=True,
        check=True,
    ).stdout
    tests = json.loads(output)
    samples = {"prefill_tok_s" if test["n_prompt"] else "decode_tok_s": test["samples_ts"] for test in tests}
    return summarize(samples) | {"adapter": f"{tests[-1]['gpu_info']} ({tests[-1]['backends']})"}


def measure_batched(model: Path, counts: list[int], tokens: int, runs: int) -> dict[str, Any]:
    """The summed decoding of each count of sequences, after prompts of 128 tokens. The first round is a warm-up."""
    rounds = ",".join(map(str, counts * (1 + runs)))
    sizes = ["-c", str(2 * max(counts) * (128 + tokens)), "-npp", "128", "-ntg", str(tokens), "-npl", rounds]
    output = subprocess.run(
        ["llama-batched-bench", "-m", model, "-ngl", "99", "-fa", "on", *sizes, "--output-format", "jsonl"],
        capture_output=True,
        check=True,
    ).stdout
    warm = [json.loads(line) for line in output.splitlines() if line.startswith(b"{")][len(counts) :]
    return summarize({f"decode_{n}_tok_s": [test["speed_tg"] for test in warm if test["pl"] == n] for n in counts})
