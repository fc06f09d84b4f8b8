"""Saying what was read, so that a misreading is plain before any time is spent on it."""

import logging
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from accelerate import PartialState

from ..display import printable
from ..reading.findings import Example, Reading
from .formats.base import TaskFormat
from .formats.tagging import are_bare_ids

logger = logging.getLogger(__name__)
MAX_LABELS_SHOWN = 40
MAX_LINE = 600


def say_what_was_read(title: str, reading: Reading, count: int, *more: tuple[str, str]) -> None:
    columns = ", ".join(f"{field} from {name!r}" for field, name in reading.columns.items())
    _say(f"{title}: {reading.source}", [("columns", columns), ("examples", f"{count:,}"), *more, *reading.notes()])


def say_what_was_labelled(title: str, reading: Reading, examples: Sequence[Example], form: TaskFormat) -> None:
    """`examples` have their label ids."""
    task, lines = form.task, []
    if task.kind == "regression":
        values = [example["labels"] for example in examples]
        lines.append(("labels", f"from {min(values):.7g} to {max(values):.7g}, with a mean of {fmean(values):.7g}"))
    elif task.has_classes:
        counts = class_counts(examples)
        ids = sorted(range(len(form.names)), key=lambda index: -counts[index])
        shown = ", ".join(f"{form.names[index]!r} {counts[index]:,}" for index in ids[:MAX_LABELS_SHOWN])
        lines.append((f"{len(ids):,} labels", shown + ", …" * (len(ids) > MAX_LABELS_SHOWN)))
        if task.kind == "tagging" and are_bare_ids(form.names):
            lines.append(("scores", "only accuracy, since the tags are bare ids. For F1, name them with --labels"))
    say_what_was_read(title, reading, len(examples), *lines)


def show_first_example(form: TaskFormat, examples: Sequence[Example]) -> None:
    for feature in form.encode(examples[:1])[0][:1]:
        tokens, target = form.show(feature)
        lines = [("tokens", _shortened(" ".join(tokens))), ("target", _shortened(target))]
        _say("The first example, as the model sees it:", lines)


def class_counts(examples: Sequence[Example]) -> Counter[int]:
    labels = (example["labels"] for example in examples)
    return Counter(label for own in labels for label in (own if isinstance(own, list) else [own]))


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_LINE else f"{text[: MAX_LINE // 2]} … {text[-MAX_LINE // 2 :]}"


def _say(title: str, lines: Iterable[tuple[str, str]]) -> None:
    if PartialState().is_main_process and logger.isEnabledFor(logging.WARNING):  # It is silenced as warnings are.
        for line in [title, *(f"  {name:12} {text}" for name, text in lines if text)]:
            print(printable(line.replace("\n", " ")), file=sys.stderr)
