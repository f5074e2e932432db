import pytest

import pyweb
from pyweb.server.page import parse_settings


def test_the_address_presets_the_sampler():
    settings = parse_settings("?temperature=0&max_tokens=8&top_p=.5&seed=7&utm_source=x&top_k=")
    assert settings == {"temperature": 0.0, "max_tokens": 8, "top_p": 0.5, "seed": 7}
    assert type(settings["max_tokens"]) is int


@pytest.mark.parametrize("query", ["?temperature=warm", "?max_tokens=1.5"])
def test_a_setting_that_is_no_number_is_an_error(query):
    with pytest.raises(pyweb.BadArgument, match=query[1:].split("=")[0]):
        parse_settings(query)
