import pytest

import pyweb.sync
from tests.support import TINY


@pytest.fixture(scope="module")
def answer():
    """A function that gives the library's reply to a prompt, with the same settings as `RUN`."""
    with pyweb.sync.load(TINY / "llama", quant="f16", device="cpu") as model:
        yield lambda prompt, **settings: model.generate(prompt, **{"temperature": 0, "max_tokens": 12} | settings)
