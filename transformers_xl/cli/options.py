"""Command-line options, made from the signatures of the functions that the commands call."""

import argparse
import dataclasses
import inspect
import re
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from pathlib import Path
from types import UnionType
from typing import Any, NoReturn

from transformers import HfArgumentParser, TrainingArguments
from transformers.hf_argparser import string_to_bool

from ..options.declaring import flag, parse_overrides
from .help import argument_docs, short_help

SPELLINGS = {
    "max_length": ["--max-seq-length"],
    "model": ["--model-name-or-path"],
    "task": ["--task-name"],
    "lower_case": ["--uncased", "--do-lower-case"],
    "labels": ["--label-names"],
    "vocab": ["--vocab-file"],
}
"""The names that Hugging Face's scripts and the authors' use."""
TRUTH_WORDS = ("true", "false", "yes", "no", "1", "0")
INPUTS = re.compile(r"(?!output_).*file|dataset_name|text|text_pair|prompt")
"""Giving one of these twice would drop data, so that is refused unless it takes a list."""
PYTHON_ONLY = ("callbacks", "compute_metrics")
"""Their values are code, so they have no flag."""
PLACEHOLDERS = {int: "N", float: "X", str: "TEXT", Path: "PATH", Mapping: "A=1,B=2"}


class UsageError(ValueError):
    """The command line itself is wrong."""


class _Store(argparse.Action):
    """Stores a single value. argparse's own action would drop an earlier one without a word."""

    def __call__(
        self, parser: argparse.ArgumentParser, options: argparse.Namespace, value: Any, spelled: str | None = None
    ) -> None:
        earlier = getattr(options, self.dest, value)
        if isinstance(earlier, dict):
            value = earlier | value
        elif earlier != value:
            if INPUTS.fullmatch(self.dest):
                parser.error(f"{spelled} takes one value, and was given {earlier!r} and {value!r}")
            print(f"{spelled} is given twice, and the last value counts.", file=sys.stderr)
        setattr(options, self.dest, value)


class Parser(HfArgumentParser):
    """Reports only the options that were given, so that functions and recipes keep their own defaults."""

    def __init__(
        self,
        functions: Sequence[Callable[..., Any]],
        positional: Sequence[str],
        examples: Sequence[str] = (),
        **settings: object,
    ) -> None:
        settings |= {"conflict_handler": "resolve", "allow_abbrev": False, "formatter_class": argparse.HelpFormatter}
        super().__init__([], **settings)
        self.register("action", None, _Store)
        parameters = [
            p for function in functions for p in inspect.signature(function, eval_str=True).parameters.values()
        ]
        named = {p.name: p for p in parameters if p.kind is not p.VAR_KEYWORD and p.name not in PYTHON_ONLY}
        self.examples, self.trains = examples, any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.required = [name for name, p in named.items() if p.default is p.empty and len(functions) == 1]
        docs = {name: text for function in functions for name, text in argument_docs(function).items()}
        self.own = [self._add_parameter(p, docs.get(name, ""), name in positional) for name, p in named.items()]
        self.own += [
            self.add_argument("--json", action="store_true", help="Print the result as one JSON object."),
            self.add_argument("--traceback", action="store_true", help="Show where an error came from."),
        ]
        self.add_argument("--help-all", action="store_true", help="Show this text.")
        if self.trains:
            self._add_trainer_flags(named)
        for action in self._actions:
            action.default = argparse.SUPPRESS

    def _add_parameter(self, parameter: inspect.Parameter, doc: str, positional: bool) -> argparse.Action:
        name, default = parameter.name, parameter.default
        has_default = default not in (parameter.empty, None, "") and default is not False
        doc += f" (default: {default})" * has_default
        settings: dict[str, Any] = {"help": doc.replace("%", "%%")}
        if positional:
            nargs = None if default is parameter.empty else "?"
            return self.add_argument(name, nargs=nargs, metavar=name.upper(), action="store", **settings)
        kinds = _alternatives(parameter.annotation)
        if lists := [kind for kind in kinds if typing.get_origin(kind) in (list, Sequence)]:
            kinds = _alternatives(typing.get_args(lists[0])[0])
            settings |= {"nargs": "+", "action": "extend"}
        kind = typing.get_origin(kinds[0]) or kinds[0]
        if kind is bool:
            settings |= {"type": string_to_bool, "nargs": "?", "const": True, "metavar": "BOOL"}
        else:
            settings["type"] = _overrides if kind is Mapping else kind
            settings["metavar"] = PLACEHOLDERS.get(Path if Path in kinds else kind, "VALUE")
        return self.add_argument(flag(name), *SPELLINGS.get(name, []), dest=name, **settings)

    def _add_trainer_flags(self, own: Mapping[str, object]) -> None:
        group, hints = self.add_argument_group("Trainer's options"), typing.get_type_hints(TrainingArguments)
        for field in map(copy, dataclasses.fields(TrainingArguments)):
            if field.init and field.name not in own:
                field.type = hints[field.name]
                self._parse_dataclass_field(group, field)  # type: ignore[arg-type]
        resume = "a checkpoint; without a value, the last whole one in the output folder"
        group.add_argument("--resume-from-checkpoint", nargs="?", const="last", help=resume)

    def format_help(self) -> str:
        return short_help(self, self.own, self.examples, self.trains)

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        """`_` and `-` are the same in a flag. A switch takes true or false, or no value, and `--no-` turns it off."""
        switches = {name for name, action in self._option_string_actions.items() if action.type is string_to_bool}
        spelled = []
        for word, following in zip(words, [*words[1:], ""], strict=False):
            if name := re.match(r"--[\w-]+(?==|$)", word):
                word = name[0].replace("_", "-") + word[name.end() :]
            if word.replace("--no-", "--", 1) in switches and word not in switches:
                word = word.replace("--no-", "--", 1) + "=false"
            elif word in switches and following.lower() not in TRUTH_WORDS:
                word += "=true"
            spelled.append(word)
        if "--help-all" in spelled:
            self.usage = "%(prog)s [options]"
            print(super().format_help(), end="")
            self.exit()
        options = vars(self.parse_args(spelled))
        required = ["output_dir"] if "resume_from_checkpoint" in options else self.required  # The rest is stored.
        if missing := [flag(name) for name in required if name not in options]:
            self.error(f"the following arguments are required: {', '.join(missing)}")
        return options

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def _alternatives(annotation: object) -> Sequence[Any]:
    return typing.get_args(annotation) if typing.get_origin(annotation) in (UnionType, typing.Union) else [annotation]


def _overrides(text: str) -> dict[str, Any]:
    try:
        return parse_overrides(text)
    except ValueError as error:  # argparse would show a message of its own.
        raise argparse.ArgumentTypeError(error) from None
