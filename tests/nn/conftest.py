"""Unless it says otherwise, a kernel test runs under both WGSL compilers, with each of three sets of variants."""

import asyncio
import dataclasses

import pytest

from pyweb import host
from tests.chromium import CHROMIUM_FLAGS, chromium_path
from tests.nn.chromium_device import ChromiumDevice
from tests.nn.rig import EVERYWHERE, PROFILES, Rig


@pytest.fixture(scope="module")
def loop():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(scope="module")
def browser(loop):
    from playwright.async_api import async_playwright

    playwright = loop.run(async_playwright().start())
    browser = loop.run(playwright.chromium.launch(executable_path=chromium_path(), args=CHROMIUM_FLAGS))
    yield browser
    loop.run(browser.close())
    loop.run(playwright.stop())


@pytest.fixture(scope="module", params=EVERYWHERE)
def device(request, loop):
    compiler, profile = request.param.split("-")
    kind, features = PROFILES[profile]
    if compiler == "naga":
        device = loop.run(host.open_device("gpu", features=features))
    else:
        device = loop.run(ChromiumDevice.open(request.getfixturevalue("browser"), features))
    assert (device.capabilities.subgroup_size > 0) == features, "these tests need an adapter with subgroups"
    device.capabilities = dataclasses.replace(device.capabilities, kind=kind)
    yield device
    device.close()


@pytest.fixture
def gpu(loop, device):
    capabilities = device.capabilities
    yield Rig(loop, device)
    device.capabilities = capabilities


@pytest.fixture
def cpu(loop):
    device = loop.run(host.open_device("cpu"))
    yield Rig(loop, device)
    device.close()
