"""Whatever goes wrong in a request is one line and exit status 1."""

import subprocess

import numpy as np
import pytest
import wgpu
from safetensors.numpy import load_file, save_file

from pyweb.host.native.device import NativeDevice
from pyweb.text.output_parser import OutputParser
from tests.cli.in_process import error_of, pyweb, result_of
from tests.cli.support import EMBED, MODEL, RUN, command, error_in
from tests.support import ROOT, altered


def test_prompts_around_the_end_of_the_context():
    arguments = [*RUN, "--raw", "--context=40"]
    result = result_of(*arguments, "~" * 38)
    assert (result["usage"]["prompt_tokens"], len(result["token_ids"]), result["finish_reason"]) == (39, 1, "length")
    for count in 40, 41:
        assert f"has {count} tokens and the context holds 40" in error_of(*arguments, "~" * (count - 1))


@pytest.mark.parametrize(("arguments", "piped"), [([], b""), ([""], b""), ([" ", "--raw"], b"\xef\xbb\xbf\r\n")])
def test_an_empty_prompt(arguments, piped):
    assert "the prompt is empty" in error_of(*RUN, *arguments, piped=piped)


@pytest.mark.parametrize("arguments", [["run", "Hello"], ["perplexity", ROOT / "LICENSE"], ["bench", "--runs=1"]])
def test_logits_that_are_not_finite(tmp_path, arguments):
    weights = altered("llama", tmp_path / "model") / "model.safetensors"
    save_file(load_file(weights) | {"model.norm.weight": np.full(96, 3e38, np.float32)}, weights)
    assert "not finite" in error_of(*arguments, "--model", weights.parent, "--quant=f16", "--device=cpu")


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


def test_a_gpu_that_is_full_while_loading(monkeypatch):
    allocate = NativeDevice.allocate

    def allocate_once(device, size):
        buffer = allocate(device, size)
        monkeypatch.setattr(device._device, "create_buffer", raising(wgpu.GPUOutOfMemoryError("Not enough memory")))
        return buffer

    monkeypatch.setattr(NativeDevice, "allocate", allocate_once)
    assert "the GPU is out of memory" in error_of("run", *MODEL, "--device=gpu", "Hello")


def test_a_gpu_that_is_lost_in_the_middle_of_an_answer(monkeypatch, answer):
    from wgpu.backends.wgpu_native import GPUQueue

    push = OutputParser.push

    def push_and_lose(output_parser, token):
        if events := push(output_parser, token):
            monkeypatch.setattr(GPUQueue, "submit", raising(wgpu.GPUValidationError("Parent device\n  is lost")))
        return events

    monkeypatch.setattr(OutputParser, "push", push_and_lose)
    done = pyweb("run", *MODEL, "--device=gpu", "--temperature=0", "--max-tokens=200", "Hello")
    assert done.stdout.startswith(answer("Hello").text[0].encode()) and done.stdout.endswith(b"\n")
    done.stdout = b""
    assert "Parent device is lost" in error_in(done)


@pytest.mark.parametrize(
    "arguments",
    [RUN, [*RUN, "--schema=/dev/zero", "Hello"], EMBED, ["perplexity", "/dev/zero"]],
    ids=["prompt", "schema", "embed", "perplexity"],
)
def test_endless_input_is_refused_under_a_memory_cap(arguments):
    script = 'ulimit -d 1000000; if [ "$0" = file ]; then "$@"; else yes 2> /dev/null | "$@"; fi'
    source = "file" if "/dev/zero" in str(arguments) else "pipe"
    done = subprocess.run(["sh", "-c", script, source, *command(*arguments)], input=b"", capture_output=True, cwd=ROOT)
    assert " MiB; give a part of it" in error_in(done)
