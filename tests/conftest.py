import asyncio
import gc
import inspect
import os
import signal
from fnmatch import fnmatchcase

import pytest

# `tools/check --quick` leaves out the tests whose ids begin with these patterns. Every layer keeps some tests.
SLOW = [
    "audio/test_transcribe.py::test_whisper_base",
    "browser/",
    "bulk/test_ray.py::test_a_killed",
    "cli/test_diagnostics.py",
    "cli/test_failures.py",
    "cli/test_terminal.py",
    "engine/test_batching.py*gpu",
    "engine/test_closing.py",
    "engine/test_constrained.py::test_a_second*gpu",
    "engine/test_dash.py*gpu",
    "engine/test_default_limits.py",
    "engine/test_device_check.py::test_a_[fglps]",
    "engine/test_embed.py",
    "engine/test_large_gpu.py::test_memory",
    "engine/test_programs.py",
    "engine/test_q8_cache.py*gpu",
    "engine/test_recurrent.py*gpu",
    "engine/test_sampling.py*gpu",
    "engine/test_soak.py",
    "host/test_device_faults.py",
    "models/test_encoders.py::test_the_kernels",
    "models/test_logits.py*gpu",
    "models/test_logits.py::test_granite",
    "models/test_logits.py::test_quantized",
    "models/test_logits.py::test_smollm2",
    "nn/*naga-software",  # The two hardware profiles remain.
    "nn/*tint-",  # Tint, the other WGSL compiler, needs Chromium.
    "nn/test_attention.py*qwen3",
    "nn/test_attention.py*wide-gated",
    "nn/test_attention.py::test_a_context",
    "nn/test_attention.py::test_a_layer",
    "nn/test_attention.py::test_the_tiled",
    "nn/test_batches.py*full",
    "nn/test_batches.py::test_dash",
    "nn/test_dash.py",
    "nn/test_experts.py*matmul",
    "nn/test_experts.py::test_with_8",
    "nn/test_formats.py",
    "nn/test_linear.py*-35",
    "nn/test_linear.py::test_a_few_rows_gated",
    "nn/test_linear.py::test_a_few_rows_in_the_narrowest",
    "nn/test_linear.py::test_a_few_rows_with*portable",
    "nn/test_q8_cache.py::test_prompt",
    "nn/test_rounding.py::test_8_bits_[bi]",
    "nn/test_sampler.py::test_a_nearly",
    "nn/test_sampler.py::test_logprobs",
    "server/openai/test_clients.py",
    "server/openai/test_properties.py",
    "server/openai/test_structure.py",
    "server/test_export.py",
    "server/test_http.py::test_a_check",
    "server/test_packages.py::test_pip",
    "server/test_properties.py",
    "server/test_runtime.py",
    "server/test_serve.py",
    "test_sync.py*gpu",
    "text/grammar/test_properties.py",
    "text/test_library_versions.py",
    "text/test_real_templates.py",
    "train/dash/test_fit_router.py",
    "train/test_gptq.py::test_every_family",
    "vision/test_chats.py*gpu",
    "vision/test_logits.py::test_a_real",
    "vision/test_logits.py::test_smolvlm",
    "weights/gguf/test_convert.py*gpu",
    "weights/test_command_faults.py",
    "weights/test_pack_v1.py*gpu",
]

if os.name == "nt":
    collect_ignore = ["cli/test_keyboard.py"]  # It needs a pseudo-terminal.

# A shell's background job ignores SIGINT, and so would every command that a test starts and then interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """The tests neither trust nor touch the user's cache and data."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYWEB_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYWEB_STORAGE", str(tmp_path_factory.mktemp("storage")))
        yield


@pytest.fixture(scope="module", autouse=True)
def own_garbage():
    """A module's finalizers run before the next module starts, which may turn their warnings into errors."""
    yield
    gc.collect()


def pytest_itemcollected(item):
    if any(fnmatchcase(item.nodeid, f"tests/{pattern}*") for pattern in SLOW):
        item.add_marker(pytest.mark.slow)
    if os.name == "nt" and item.get_closest_marker("posix"):
        item.add_marker(pytest.mark.skip("not on Windows"))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs each `async def` test in an event loop of its own."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    asyncio.run(asyncio.wait_for(pyfuncitem.obj(**arguments), 600))
    return True
