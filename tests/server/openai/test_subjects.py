"""The library's errors name their subject, from which the API takes `param`."""

import pickle

import pytest

import pyweb


@pytest.mark.parametrize(
    "wrong", [{"max_tokens": 0}, {"min_p": 2}, {"seed": 0.5}, {"stop": 1}, {"schema": 1}, {"tool_choice": 1}]
)
def test_an_error_names_its_argument_and_keeps_it_through_pickling(alone, wrong):
    with pytest.raises(pyweb.BadArgument) as caught:
        alone.stream("Why?", **wrong)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.args, [copy._subject]) == (pyweb.BadArgument, caught.value.args, list(wrong))
