"""Runs llama.cpp's own benchmark, `llama-bench`, from PATH."""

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
