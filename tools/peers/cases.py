"""What is timed, and on which model."""

from typing import NamedTuple

DEEP = 16_384


class Case(NamedTuple):
    shape: str
    quant: str
    runner: str
    condition: str = ""


def _beside_llama_cpp(shape: str) -> list[Case]:
    return [
        Case(shape, "Q4_0", "llama.cpp"),
        Case(shape, "Q4_0", "llama.cpp", "no matrix cores"),
        Case(shape, "Q4_0", "native"),
        Case(shape, "Q4_0", "Chromium"),
        Case(shape, "Q4_K_M", "native"),
        Case(shape, "q4tp", "native"),
    ]


def _in_detail(shape: str) -> list[Case]:
    return [
        Case(shape, "Q4_0", "wllama"),
        Case(shape, "Q4_0", "native", "sampled"),
        Case(shape, "Q4_0", "Chromium", "sampled"),
        Case(shape, "Q4_0", "native", "default limits"),
        Case(shape, "Q4_0", "llama.cpp", "deep"),
        Case(shape, "Q4_0", "native", "deep"),
        Case(shape, "Q4_0", "native", "start"),
    ]


CASES = [
    *_beside_llama_cpp("qwen3-0.6b"),
    *_in_detail("qwen3-0.6b"),
    *_beside_llama_cpp("qwen3-4b"),
    *(Case(shape, "q4tp", runner) for runner in ("native", "Chromium") for shape in ("qwen3.5-0.8b", "gemma-3-1b")),
    *_beside_llama_cpp("tiny"),  # for trying the tool without a GPU
    Case("tiny", "Q4_0", "native", "start"),
]
