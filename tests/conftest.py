import pytest


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """The tests neither trust nor touch the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYWEB_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
