import pytest

from pyweb.server.chromium import hosted
from tests.browser.conftest import browser, page  # noqa: F401
from tests.browser.delivery.host import Host


@pytest.fixture(scope="module")
def running_host():
    host = Host()
    with hosted(host.app) as host.url:
        yield host


@pytest.fixture
def host(running_host):
    running_host.reset()
    running_host.add_site()
    return running_host
