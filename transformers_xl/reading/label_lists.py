"""The labels of a multi-label task: as a list, as a cell that spells one, or as a 0 or 1 for each class."""

import ast
import json
import re
from contextlib import suppress

from ..tasks.catalogue import Task
from .columns import as_list, as_text
from .findings import Reading

SEPARATORS = ",;|"
FLAGS = {"0": False, "1": True, "0.0": False, "1.0": True, "false": False, "true": True}
_UNREAD_LIST = re.compile(r"""[(\[{]\s*['"]|['"]\s*[)\]}]|^\(\d+$|^\{.*\}$""")
"""What is left in a label if its cell spelled a collection in a way that was not understood."""


def without_wrapping(cell: object) -> object:
    """Label Studio writes several labels as `{"choices": [...]}`, and in CSV as that text."""
    if isinstance(cell, str) and re.match(r"""\s*\{\s*["']choices["']""", cell):
        with suppress(ValueError):
            cell = json.loads(cell)
    return cell["choices"] if isinstance(cell, dict) and list(cell) == ["choices"] else cell


def as_flag(cell: object, place: str) -> str:
    """A cell of a class's own column."""
    text = as_text(cell, place).strip()
    if text.lower() not in FLAGS:
        raise ValueError(f"{place} is {text!r}, but a label's own column must hold 0 or 1 in every row.")
    return text


def split_labels(task: Task, reading: Reading) -> None:
    """Make each example's `label` a list of names or ids."""
    cells = [_listed(example["label"], example["place"]) for example in reading.examples]
    separator = task.label_separator or _separator([cell for cell in cells if isinstance(cell, str)], reading.source)
    parts = (cell.split(separator) if isinstance(cell, str) else cell for cell in cells)
    lists = [[label.strip() for label in labels if label.strip()] for labels in parts]
    if _are_flags(lists, reading.source):
        lists = [[str(index) for index, flag in enumerate(flags) if FLAGS[flag.lower()]] for flags in lists]
    for example, cell, labels in zip(reading.examples, cells, lists, strict=True):
        if isinstance(cell, str) and any(map(_UNREAD_LIST.search, set(labels) - set(task.classes))):
            raise ValueError(f'{example["place"]} has the labels {cell!r}. Write a list as ["a", "b"], or as a,b.')
        example["label"] = list(dict.fromkeys(labels))


def _listed(cell: object, place: str) -> list[str] | str:
    """The cell's items, or its text if separators part them."""
    cell = without_wrapping(cell)
    if isinstance(cell, str) and re.fullmatch(r"\s*(\(.*\)|\{.*\}|set\(\))\s*", cell, re.DOTALL):
        with suppress(ValueError, SyntaxError, TypeError):
            value = ast.literal_eval(cell.strip())
            if isinstance(value, (tuple, set)):
                cell = list(value) if isinstance(value, tuple) else sorted(value)
    listed = as_list(cell, place)
    return as_text(cell, f"{place}: the label") if listed is None else listed


def _separator(cells: list[str], source: str) -> str:
    used = [mark for mark in SEPARATORS if any(mark in cell for cell in cells)]
    if not used:  # Other marks may part labels, as in doccano's `a#b`, or belong to a name.
        names = {cell.strip() for cell in cells}
        parted = (
            name for name in sorted(names) if (parts := set(re.split("[ /+&]", name))) != {name} and parts <= names
        )
        if doubtful := next((name for name in sorted(names) if re.search(r"\S#\S", name)), None) or next(parted, None):
            raise ValueError(
                f"{source} has {doubtful!r}, which may be one label or several. Name the mark between them with "
                "--label-separator. If it is one label, pass --label-separator ','."
            )
    if len(used) > 1:
        marks = " and ".join(map(repr, used))
        raise ValueError(f"The labels of {source} have {marks}. Say with --label-separator which parts them.")
    return (used or [","])[0]


def _are_flags(lists: list[list[str]], source: str) -> bool:
    """Whether each row has a 0 or 1 for every class. In rows of different lengths, 0 and 1 are class ids."""
    values, lengths = {label.lower() for labels in lists for label in labels}, set(map(len, lists))
    if not values <= FLAGS.keys():
        return False
    if len(lengths) == 1 and min(lengths) > 1:
        return True
    if values & {"true", "false"} or any(len(set(labels)) < len(labels) for labels in lists):
        raise ValueError(
            f"The labels of {source} say yes or no, but not for two or more classes in every row. With a column for "
            "each class, repeat --label-column. With one class, use --task classification."
        )
    return False
