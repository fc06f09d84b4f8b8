"""Finding a task's classes, and turning its examples' labels into ids or numbers."""

import math
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from ..tasks.catalogue import Task
from .findings import Example, Reading

MAX_LABELS = 10_000


def labels_of(task: Task, example: Example) -> list[str]:
    """An example's label, labels or tags, as text."""
    own = example["tags" if task.kind == "tagging" else "label"]
    labels = [str(label).strip() for label in (own if isinstance(own, list) else [own])]
    if not all(labels):
        raise ValueError(f"{example['place']} has an empty label.")
    return labels


def label_names(task: Task, reading: Reading) -> list[str]:
    """The classes that the user, the task or the file lists, or else those of the examples, sorted."""
    if not task.has_classes:
        return []
    if listed := task.classes or task.labels or reading.classes:
        if len(listed) > MAX_LABELS:
            raise ValueError(f"{reading.source} lists {len(listed):,} classes, and the limit is {MAX_LABELS:,}.")
        return list(listed)
    first_seen: dict[str, tuple[str, str]] = {}
    for example in reading.examples:
        for name in labels_of(task, example):
            known, place = first_seen.setdefault(_label_key(name), (name, example["place"]))
            if known != name and unicodedata.normalize("NFC", known) != unicodedata.normalize("NFC", name):
                if not re.fullmatch(r"-?\d+", _label_key(name)):
                    advice = "If they are two classes, list all with --labels."
                    raise ValueError(
                        f"{example['place']} has the label {name!r}, but {place} spells it {known!r}. {advice}"
                    )
                reading.note("mended", "with a whole number spelt another way, as 1.0 for 1", example["place"])
                first_seen[_label_key(name)] = (min(known, name, key=len), place)
    names = [name for name, _ in first_seen.values()]
    if not 2 <= len(names) <= MAX_LABELS:
        advice = "Is it the right column, or a regression?"
        raise ValueError(f"Classification needs 2 to {MAX_LABELS:,} labels, and the data has {len(names)}. {advice}")
    if all(re.fullmatch(r"-?\d+", name) for name in names):
        return sorted(names, key=int)
    return sorted(names, key=lambda name: (name != "O", name.casefold()))


@lru_cache(maxsize=MAX_LABELS)
def _label_key(name: str) -> str:
    """Equal for two spellings of one label. A full stop counts only where it ends no word, as in the tag `.`."""
    key = unicodedata.normalize("NFKC", name).casefold()
    if re.fullmatch(r"-?\d+\.\d+|-?\d+,0", key):
        key = key.replace(",", ".").rstrip("0")
    return re.sub(r"(?<=\w)\.$", "", key)


def with_label_ids(task: Task, reading: Reading, names: Sequence[str]) -> list[Example]:
    """Add `labels`: the class id, the ids of the tags or classes, the index of the right option, or the number."""
    if task.kind == "answering":
        return reading.examples
    numbers = [str(index) for index in range(len(reading.classes))]
    if numbers and set(names) == set(numbers) != set(reading.classes):  # The model knows the classes by their ids.
        names = [reading.classes[int(name)] for name in names]
    ids = {spelling: index for spell in (_label_key, str) for index, spelling in enumerate(map(spell, names))}
    ids |= {str(index): ids[name] for index, name in enumerate(task.labels)}  # Benchmark files hold numbers or names.

    def look_up(name: str, place: str) -> int:
        if (index := ids.get(name, ids.get(_label_key(name)))) is None:
            shown = ", ".join(map(repr, names[:20]))
            advice = " --labels gives class ids their names." * (name.isdecimal() != names[0].isdecimal())
            raise ValueError(
                f"{place} has the label {name!r}, which was not seen in training. The labels are {shown}.{advice}"
            )
        return index

    def converted(example: Example) -> float | list[int]:
        labels, place = labels_of(task, example), example["place"]
        if task.kind == "choice":
            return _option(labels[0], len(example["options"]), place)
        if task.kind == "regression":
            return _number(labels[0], place)
        found = [look_up(label, place) for label in labels]
        return found[0] if task.kind == "classification" else found

    return [{**example, "labels": converted(example)} for example in reading.examples]


def _option(label: str, count: int, place: str) -> int:
    letters = [chr(ord("A") + index) for index in range(count)]
    if label.upper() not in letters:
        raise ValueError(f"{place} has the answer {label!r}, but its options are {', '.join(letters)}.")
    return letters.index(label.upper())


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
