"""The server that a driven browser visits, and the flags that Chromium is started with."""

import socket
import sys
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from uvicorn import Server

from pyweb.server.chromium import chromium_flags, hosted

LAVAPIPE = {"backend_type": "Vulkan", "adapter_type": "CPU"}
CARD = {"backend_type": "Vulkan", "adapter_type": "DiscreteGPU"}
OPENGL = {"backend_type": "OpenGL", "adapter_type": "Unknown"}


@pytest.mark.parametrize(
    ("platform", "adapters", "vulkan"),
    [("linux", [LAVAPIPE, CARD], True), ("linux", [LAVAPIPE, OPENGL], False), ("win32", [CARD], False)],
)
def test_chromium_is_sent_to_vulkan_only_where_that_has_a_gpu(monkeypatch, platform, adapters, vulkan):
    monkeypatch.setattr(sys, "platform", platform)
    listed = [SimpleNamespace(info=info) for info in adapters]
    monkeypatch.setattr("pyweb.host.native.adapters._all_adapters", lambda: listed)
    assert ("--use-angle=vulkan" in chromium_flags()) == vulkan


def test_a_hosted_sites_connections_send_small_responses_at_once(monkeypatch):
    given = SimpleQueue()
    monkeypatch.setattr(Server, "run", lambda _, sockets: given.put(*sockets))
    with hosted(Starlette()):
        listener = given.get()
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
