"""The flags that Chromium is started with."""

import sys
from types import SimpleNamespace

import pytest
import wgpu

from pyweb.server.driver import chromium_flags

LAVAPIPE = {"backend_type": "Vulkan", "adapter_type": "CPU"}
CARD = {"backend_type": "Vulkan", "adapter_type": "DiscreteGPU"}
OPENGL = {"backend_type": "OpenGL", "adapter_type": "Unknown"}


@pytest.mark.parametrize(
    ("platform", "adapters", "vulkan"),
    [("linux", [LAVAPIPE, CARD], True), ("linux", [LAVAPIPE, OPENGL], False), ("win32", [CARD], False)],
)
def test_chromium_is_sent_to_vulkan_only_where_that_has_a_gpu(monkeypatch, platform, adapters, vulkan):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(wgpu.gpu, "enumerate_adapters_sync", lambda: [SimpleNamespace(info=info) for info in adapters])
    assert ("--use-angle=vulkan" in chromium_flags()) == vulkan
