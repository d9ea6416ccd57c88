"""Each public function and class describes its parameters and its result, in Google's style."""

import importlib
import inspect
import re
from functools import cached_property

import oracles
import pytest

import meshsim

MODULES = {
    "meshsim": None,
    **{f"meshsim.{name}": None for name in meshsim._MODULES if name != "interop"},
    "meshsim.viz.explore": None,
    "meshsim.interop.jax": "jax",
    "meshsim.interop.torch": "torch",
    "meshsim.interop.lightning": "lightning_fabric",
}
SECTIONS = {"Args", "Attributes", "Returns", "Yields", "Raises", "Example"}


def section(doc, title):
    """The names that a section describes."""
    found = re.search(rf"^{title}:\n((?:    .*\n?|\n)*)", doc, re.MULTILINE)
    return re.findall(r"^    \**(\w+):", found[1], re.MULTILINE) if found else []


def parameters(value):
    found = inspect.signature(value).parameters
    return [name for name in found if name not in ("self", "cls") and not name.startswith("_")]


def faults_of_text(doc):
    if not doc:
        yield "no docstring"
    titles = re.findall(r"^(\w+):\n    ", doc, re.MULTILINE)
    yield from (f"an unknown section, {title}" for title in titles if title not in SECTIONS)
    if re.search(r"^(>>>|Raises \w+Error|\w+: )", doc, re.MULTILINE):
        yield "an example, an error or a parameter outside its section"


def faults_of_function(function):
    doc = inspect.getdoc(function) or ""
    yield from faults_of_text(doc)
    if section(doc, "Args") != parameters(function):
        yield f"Args must be {parameters(function)}"
    gives = inspect.signature(function).return_annotation not in (None, "None")
    if gives and not re.search("^(Returns|Yields):$", doc, re.MULTILINE):
        yield "no Returns"


def faults_of_class(cls):
    """A class that users build has Args. One that they are only given has Attributes."""
    doc = inspect.cleandoc(cls.__doc__ or "")
    yield from faults_of_text(doc)
    if (arguments := section(doc, "Args")) and arguments != parameters(cls):
        yield f"Args must be {parameters(cls)}"
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("meshsim")]
    members = {name: each for base in ours for name, each in vars(base).items()}
    fields = {name for base in ours for name in inspect.get_annotations(base)}
    for name in sorted(fields - {*arguments, *section(doc, "Attributes")}):
        if not name.startswith("_") and not isinstance(members.get(name), property):
            yield f"{name} is in neither Args nor Attributes"
    for name, member in members.items():
        if name.startswith("_"):
            continue
        if isinstance(member, property | cached_property):
            yield from (
                f"{name}: {fault}" for fault in faults_of_text(inspect.getdoc(member) or "")
            )
        elif inspect.isroutine(member) and name not in fields:
            yield from (f"{name}: {fault}" for fault in faults_of_function(getattr(cls, name)))


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_is_described(name):
    if MODULES[name]:
        oracles.oracle(MODULES[name])
    module, faults = importlib.import_module(name), []
    for public in module.__all__:
        value = getattr(module, public)
        if callable(value):
            check = faults_of_class if inspect.isclass(value) else faults_of_function
            faults += [f"{value.__module__}.{public}: {fault}" for fault in check(value)]
    assert not faults, "\n".join(faults)
