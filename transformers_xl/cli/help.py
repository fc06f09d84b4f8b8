"""A command's `--help`: examples, then one line for each of its own options."""

import argparse
import inspect
import re
import shutil
import textwrap
from collections.abc import Callable, Sequence

from ..options.presets import PRESETS
from ..tasks.catalogue import TASKS

CHOICES = {"preset": list(PRESETS), "task": list(TASKS)}
TRAINER_FLAGS = (
    "Trainer's flags work too, such as --max-steps, --num-train-epochs, --learning-rate, "
    "--per-device-train-batch-size, --bf16, --resume-from-checkpoint and --push-to-hub. "
)
FLAG_WIDTH = 30
ONLY_IN_FULL_HELP = ("dialect", "header", "label_separator", "traceback")
"""They are needed only after an error, and the short help must fit a screen."""


def argument_docs(function: Callable[..., object]) -> dict[str, str]:
    """Each entry under `Args:` in a docstring."""
    section = (inspect.getdoc(function) or "").partition("Args:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^    (\w+(?:, \w+)*): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for names, text in entries for name in names.split(", ")}


def short_help(
    parser: argparse.ArgumentParser, options: Sequence[argparse.Action], examples: Sequence[str], trains: bool
) -> str:
    width = max(80, shutil.get_terminal_size((120, 0)).columns)
    lines = [f"{parser.prog}: {parser.description}", "", "examples:"]
    lines += [f"  {parser.prog} {example}".rstrip() for example in examples]
    lines += ["", "options:"]
    for option in (option for option in options if option.dest not in ONLY_IN_FULL_HELP):
        value = option.metavar if option.option_strings and option.nargs in (None, "+") else ""
        name = f"{(option.option_strings or [option.dest.upper()])[0]} {value}{'...' * (option.nargs == '+')}"
        name = f"  {name} ".ljust(FLAG_WIDTH)
        first_sentence = re.sub(r"(?<=\.) [A-Z`].*?(?=( \(default: .*\))?$)", "", str(option.help), count=1)
        lines.append(name + textwrap.shorten(first_sentence.replace("%%", "%"), width - len(name), placeholder=" ..."))
    notes = [f"{name}s: {', '.join(CHOICES[name])}" for option in options if (name := option.dest) in CHOICES]
    notes += [TRAINER_FLAGS * trains + "--help-all describes every option in full."]
    return "\n".join([*lines, "", *(textwrap.fill(note, width, break_on_hyphens=False) for note in notes)]) + "\n"
