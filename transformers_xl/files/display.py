"""Showing users' text, so that a terminal or a model card takes it for nothing but text."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence

_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control characters other than tab and newline, overrides of the writing direction, and bytes that are not UTF-8."""


def printable(text: str) -> str:
    r"""The text with each unsafe character spelled as an escape, such as `\x1b`."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(value: object) -> str:
    return printable(" ".join(str(value).split()))


def command_line(words: Sequence[str]) -> str:
    """A command to paste into this platform's shell. That of Windows does not know single quotes."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
