"""Finding a task's classes, and turning its examples' labels into ids or numbers."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from ..tasks.catalogue import Task
from .readers import Example

MAX_LABELS = 10_000


def label_names(task: Task, examples: Sequence[Example]) -> list[str]:
    """The task's classes, or those of the training examples: numbers by value, and names alphabetically."""
    if task.labels or task.kind not in ("classification", "tagging"):
        return list(task.labels)
    first_seen: dict[str, tuple[str, str]] = {}
    for example in examples:
        for name in example["tags"] if task.kind == "tagging" else [_label_text(example)]:
            known, place = first_seen.setdefault(_label_key(name), (name, example["place"]))
            if known != name:
                raise ValueError(f"{example['place']} has the label {name!r}, but {place} spells it {known!r}.")
    names = [name for name, _ in first_seen.values()]
    if not 2 <= len(names) <= MAX_LABELS:
        advice = "Is it the right column, or a regression?"
        raise ValueError(f"Classification needs 2 to {MAX_LABELS:,} labels, and the data has {len(names)}. {advice}")
    if all(re.fullmatch(r"-?\d+", name) for name in names):
        return sorted(names, key=int)
    return sorted(names, key=lambda name: (name != "O", name.casefold()))


def _label_key(name: str) -> str:
    """Equal for two spellings of one label. A full stop counts only where it ends no word, as in the tag `.`."""
    return re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", name).casefold())


def _label_text(example: Example) -> str:
    label = str(example["label"]).strip()
    if not label:
        raise ValueError(f"{example['place']} has an empty label.")
    return label


def with_label_ids(task: Task, examples: Sequence[Example], names: Sequence[str]) -> list[Example]:
    """Add `labels`: the class id, the ids of the tags, the index of the right option, or the number to predict."""
    ids = {_label_key(name): index for index, name in enumerate(names)}
    if task.labels:  # Benchmark files hold numbers or names.
        ids |= {str(index): ids[name] for index, name in enumerate(task.labels)}

    def look_up(name: str, place: str, known: dict[str, int] = ids) -> int:
        key = _label_key(name)
        if key not in known:
            shown = ", ".join(map(repr, (names if known is ids else [*map(str.upper, known)])[:20]))
            raise ValueError(f"{place} has the label {name!r}, which was not seen in training. The labels are {shown}.")
        return known[key]

    def labels(example: Example) -> Any:
        if task.kind == "tagging":
            return [look_up(tag, example["place"]) for tag in example["tags"]]
        if task.kind == "choice":
            letters = {chr(ord("a") + index): index for index in range(len(example["options"]))}
            return look_up(_label_text(example), example["place"], letters)
        if task.layout == "table" and not example["text"].strip():
            raise ValueError(f"{example['place']} has a label but no text.")
        convert = _number if task.kind == "regression" else look_up
        return convert(_label_text(example), example["place"])

    if task.kind == "answering":
        return list(examples)
    return [{**example, "labels": labels(example)} for example in examples]


def _number(text: str, place: str) -> float:
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(
            f"{place} has the label {text!r}, whose comma may mark decimals or thousands. Use a point or nothing."
        )
    try:
        number = float(text.replace("−", "-").replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{place} has the label {text!r}, but a regression needs a plain number.")
    return number
