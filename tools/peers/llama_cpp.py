"""Runs llama.cpp's own benchmarks, `llama-bench` and `llama-batched-bench`, from PATH.

Each runs with and without flash attention, and each figure is the better of the two.
"""

import json
import os
import subprocess
from pathlib import Path
from statistics import median
from typing import Any

from tools.common.trial import summarize

_NO_MATRIX_CORES = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}


def measure(model: Path, prompt_tokens: int, tokens: int, depth: int, matrix_cores: bool = True) -> dict[str, Any]:
    # Each test is asked for twice and the second kept: a process's first can be several times slower.
    sizes = ["-p", f"{prompt_tokens},{prompt_tokens}", "-n", f"{tokens},{tokens}", "-d", str(depth)]
    output = subprocess.run(
        ["llama-bench", "-m", model, "-fa", "0,1", *sizes, "-o", "json"],
        env=os.environ | ({} if matrix_cores else _NO_MATRIX_CORES),
        capture_output=True,
        check=True,
    ).stdout
    tests = json.loads(output)
    samples = {
        ("prefill_tok_s" if test["n_prompt"] else "decode_tok_s", bool(test["flash_attn"])): test["samples_ts"]
        for test in tests
    }
    return _best(samples) | {"adapter": f"{tests[-1]['gpu_info']} ({tests[-1]['backends']})"}


def measure_batched(model: Path, counts: list[int], tokens: int, runs: int) -> dict[str, Any]:
    """The summed decoding of each count of sequences, after prompts of 128 tokens. The first round is a warm-up."""
    rounds = ",".join(map(str, counts * (1 + runs)))
    sizes = ["-c", str(2 * max(counts) * (128 + tokens)), "-npp", "128", "-ntg", str(tokens), "-npl", rounds]
    samples = {}
    for flash in False, True:
        settings = ["-ngl", "99", "-fa", "on" if flash else "off", "--output-format", "jsonl"]
        command = ["llama-batched-bench", "-m", model, *settings, *sizes]
        output = subprocess.run(command, capture_output=True, check=True).stdout
        warm = [json.loads(line) for line in output.splitlines() if line.startswith(b"{")][len(counts) :]
        samples |= {
            (f"decode_{n}_tok_s", flash): [each["speed_tg"] for each in warm if each["pl"] == n] for n in counts
        }
    return _best(samples)


def _best(samples: dict[tuple[str, bool], list[float]]) -> dict[str, Any]:
    """`samples` has the speeds for each figure's name and setting of flash attention."""
    flash = {name: median(samples[name, True]) >= median(samples[name, False]) for name, _ in samples}
    best = summarize({name: samples[name, used] for name, used in flash.items()})
    return best | {f"{name}_flash_attention": used for name, used in flash.items()}
