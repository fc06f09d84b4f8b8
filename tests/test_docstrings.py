"""Every exported function, class and method documents each of its arguments."""

import dataclasses
import inspect
import re

import pytest

import transformers_xl as xl


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("transformers_xl")


def documented(*docstrings):
    """The names that begin an entry under `Args:`. One entry may name several."""
    sections = (inspect.cleandoc(text or "").partition("Args:\n")[2] for text in docstrings)
    entries = (entry for section in sections for entry in re.findall(r"^    ([\w*, ]+?)(?: \(.*?\))?:", section, re.M))
    return {name.strip(" *") for entry in entries for name in entry.split(",")}


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    names = {one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}
    return {name for name in names - {"self", "cls"} if not name.startswith("_")}


def undocumented(name):
    """By function. An override of another library's method is documented there, except for `forward`."""
    thing = getattr(xl, name)
    if not inspect.isclass(thing):
        return {name: arguments(thing) - documented(thing.__doc__)}
    ours, theirs = [base for base in thing.__mro__ if is_ours(base)], [b for b in thing.__mro__ if not is_ours(b)]
    wanted = arguments(thing.__init__) if is_ours(thing.__init__) else set()
    if dataclasses.is_dataclass(thing):
        wanted = {field.name for field in dataclasses.fields(thing) if field.init and not field.name.startswith("_")}
        wanted -= {field for base in theirs for field in getattr(base, "__dataclass_fields__", ())}
    lacking = {name: wanted - documented(*(text for base in ours for text in (base.__doc__, base.__init__.__doc__)))}
    for member in {member for base in ours for member in vars(base) if member == "__call__" or member[0] != "_"}:
        method = getattr(thing, member, None)
        is_new = member == "forward" or not any(member in vars(base) for base in theirs)
        if is_new and inspect.isroutine(method) and getattr(method, "__name__", None) == member:
            texts = [getattr(base, member).__doc__ for base in ours if hasattr(base, member)]
            lacking[f"{name}.{member}"] = arguments(method) - documented(*texts)
    return lacking


@pytest.mark.parametrize("name", xl.__all__)
def test_every_argument_has_an_entry(name):
    assert getattr(xl, name).__doc__
    assert not {function: sorted(names) for function, names in undocumented(name).items() if names}
