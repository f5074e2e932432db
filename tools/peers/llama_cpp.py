"""Runs llama.cpp's own benchmark, `llama-bench`, from PATH."""

import json
import os
import statistics
import subprocess
from pathlib import Path
from typing import Any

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
    result: dict[str, Any] = {}
    for test in json.loads(output):
        name = "prefill_tok_s" if test["n_prompt"] else "decode_tok_s"
        result[name] = statistics.median(test["samples_ts"])
        result[f"{name}_range"] = [min(test["samples_ts"]), max(test["samples_ts"])]
        result["adapter"] = f"{test['gpu_info']} ({test['backends']})"
    return result
