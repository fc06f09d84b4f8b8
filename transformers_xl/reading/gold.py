"""Telling whether test data has labels. Many test sets have a placeholder in their label column."""

from collections.abc import Collection, Iterable, Iterator

from ..tasks.catalogue import Task
from .columns import as_text, by_name_or_number
from .findings import Example


def has_labels(task: Task, examples: Iterable[Example], known_labels: Collection[str]) -> bool:
    """Whether examples that were read for prediction have labels: two different ones, or one of the model's classes."""
    values: set[str] = set()
    for example in examples:
        cells = _values(_gold(task, example, known_labels))
        values.update((tag for cell in cells for tag in cell.split()) if task.kind == "tagging" else cells)
        if len(values) > 1:
            return True
    return task.kind in ("classification", "multi-label") and any(value in known_labels for value in values)


def _gold(task: Task, example: Example, known_labels: Collection[str]) -> object:
    if "gold" in example and not task.flag_columns:
        return example["gold"]
    names, cells = list(example.get("record", ())), list(example.get("record", {}).values())
    if "tag_columns" in example:  # CoNLL's columns have no names, and may hold only parts of speech.
        return [tag for column in example["tag_columns"] for tag in column if tag in known_labels]
    wanted = [("answers",) if task.kind == "answering" else task.label_columns]
    wanted = [(name,) for name in task.flag_columns] or wanted
    return [cells[index] for own in wanted for index in by_name_or_number(names, {"label": own}).values()]


def _values(cell: object) -> Iterator[str]:
    if isinstance(cell, (list, dict)):
        for item in cell.values() if isinstance(cell, dict) else cell:
            yield from _values(item)
    elif text := as_text(cell, "A label").strip():
        yield text
