"""`help()` explains every public name of pyweb and pyweb.sync."""

import dataclasses
import inspect
import re

import pytest

import pyweb
import pyweb.sync

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (pyweb, pyweb.sync)
    for name in module.__all__
    if name != "__version__"
}
MEMBERS = {
    f"{owner}.{name}": member
    for owner, value in PUBLIC.items()
    if inspect.isclass(value)
    for name, member in vars(value).items()
    if not name.startswith("_") and (inspect.isroutine(member) or inspect.isdatadescriptor(member))
}


@pytest.mark.parametrize("name", PUBLIC | MEMBERS)
def test_it_has_a_docstring(name):
    assert ((PUBLIC | MEMBERS)[name].__doc__ or "").strip()


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if dataclasses.is_dataclass(value)])
def test_a_dataclass_describes_each_field(name):
    """`help()` shows no attribute docstrings, and for a dataclass without a docstring it shows only the signature."""
    described = re.findall(r"^(\w+): \S", inspect.getdoc(PUBLIC[name]), re.MULTILINE)
    assert described == [field.name for field in dataclasses.fields(PUBLIC[name])]
