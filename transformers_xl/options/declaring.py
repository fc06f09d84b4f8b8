"""How a job declares its options, and the one check that refuses an option which would be ignored.

An option is a field of a dataclass, annotated with its help. Jobs inherit the fields that they share. `job` gives the
caller flat keywords, which editors, type checkers, `inspect.signature`, `help` and `--help` all see.
"""

import inspect
import json
import re
import textwrap
from collections.abc import Callable, Collection, Iterable
from dataclasses import MISSING, dataclass, field, fields
from functools import wraps
from inspect import Parameter
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_args

PathLike = str | Path
Table = PathLike | Iterable[Any]
"""A file, a pandas DataFrame, a `datasets.Dataset` or a list."""
Results = dict[str, Any]
Keywords = ParamSpec("Keywords")
Own = TypeVar("Own", bound="Options")


@dataclass
class Options:
    given: Collection[str] | None = field(default=None, init=False)
    """In a training job, the names that this launch passed. Those that the run has stored are never refused."""

    def refuse(self, reason: str, *names: str, **others: object) -> None:
        """Refuse those of these options that were asked for. `others` are Trainer's arguments, with their values."""
        values = ((own, getattr(self, own.name)) for own in fields(self) if own.name in names)
        asked = {own.name: value for own, value in values if value is True or value != own.default} | others
        refuse_unused(reason, **{name: value for name, value in asked.items() if name in (self.given or asked)})


def refuse_unused(reason: str, **options: object) -> None:
    """Refuse the first option whose value is not None or False. `reason` goes on from "--option has no effect"."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise ValueError(f"{flag(name)} has no effect {reason}. Leave it out.")


def job(options: Callable[Keywords, Own]) -> Callable[[Callable[[Own], Results]], Callable[Keywords, Results]]:
    """Turn a function of an `options` object into one that takes its fields."""

    def decorate(function: Callable[[Own], Results]) -> Callable[Keywords, Results]:
        @wraps(function)
        def call(*args: Keywords.args, **keywords: Keywords.kwargs) -> Results:
            return function(options(*args, **keywords))

        describe(call, options)
        return call

    return decorate


def describe(function: Any, options: Any, takes_arguments: bool = False) -> None:
    """Give a function the signature of a class of options, and their help under `Args:`. Its own fields come first."""
    order = [name for base in options.__mro__ for name in inspect.get_annotations(base)]
    parameters, docs = [], []
    declared = [own for own in fields(options) if own.init]
    for own in sorted(declared, key=lambda own: order.index(own.name) if own.kw_only else -1):
        annotation, doc = get_args(own.type)
        kind = Parameter.KEYWORD_ONLY if own.kw_only else Parameter.POSITIONAL_OR_KEYWORD
        default = Parameter.empty if own.default is MISSING else own.default
        parameters.append(Parameter(own.name, kind, default=default, annotation=annotation))
        docs.append(textwrap.fill(f"{own.name}: {doc}", 116, initial_indent=" " * 4, subsequent_indent=" " * 8))
    if takes_arguments:
        parameters.append(Parameter("arguments", Parameter.VAR_KEYWORD, annotation=object))
        docs.append("    arguments: Any of `TrainingArguments`.")
    function.__signature__ = inspect.Signature(parameters, return_annotation=Results)
    function.__annotations__ = {one.name: one.annotation for one in parameters} | {"return": Results}
    function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Args:", *docs])


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_overrides(text: str) -> dict[str, Any]:
    """Read `a=1,b=[2,3],c=relu`, or a JSON object."""
    if text.lstrip().startswith("{"):
        return dict(json.loads(text))
    pairs = [pair.partition("=") for pair in re.split(r",(?![^\[]*\])", text)]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError(f"The config's overrides must be name=value pairs with commas between them, not {text!r}.")
    return {name.strip(): _value(value.strip()) for name, _, value in pairs}


def _value(text: str) -> object:
    try:
        return json.loads({"none": "null"}.get(text.lower(), text.lower()))
    except ValueError:
        return text
