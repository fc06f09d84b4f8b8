"""Rows to predict for, and joining each to its prediction."""

from collections.abc import Collection, Iterator
from typing import Any

from tqdm.auto import tqdm

from ..inference.batching import chunks
from ..reading.findings import Example, Reading
from ..reading.readers import read_examples
from ..reading.tables import Source
from .catalogue import Task
from .formats.base import Prediction, TaskFormat, public
from .overview import say_what_was_read
from .runner import predict_examples, warn_if_cut

SHOWN_INPUTS = ("id", "text", "text_pair", "question", "words")
"""A row has these under their own names, whatever the file calls them."""


class Inputs:
    """Rows to predict for, of which only a chunk is ever in memory.

    They are read once at the start, so that a fault in the last row costs no time.
    """

    def __init__(self, task: Task, source: Source, known_labels: Collection[str]) -> None:
        self.task, self.source, self.known_labels = task, source, set(known_labels)
        self.reading, self.cut, self.blank = Reading(str(source)), 0, 0
        self.types: dict[str, Any] = {}
        """The Arrow types of the input's columns, under their names in the output."""
        self.count = sum(1 for _ in self.examples(self.reading))
        if not self.count:
            raise ValueError(f"{source} holds no examples.")

    def examples(self, reading: Reading | None = None) -> Iterator[Example]:
        return read_examples(self.task, self.source, False, reading or Reading(), self.known_labels)

    def report(self) -> dict[str, int]:
        return {"examples": self.count, "truncated": self.cut, "without_text": self.blank}

    def predicted(self, form: TaskFormat, batch_size: int, blanks: bool = True) -> Iterator[tuple[Example, Prediction]]:
        """With `blanks`, the model does not see a row without text."""
        say_what_was_read("Input", self.reading, self.count)
        with tqdm(total=self.count, desc="Rows", leave=False, disable=None) as bar:
            for chunk in chunks(self.examples(), form.size_of):
                empty = [form.blank(example) if blanks else None for example in chunk]
                readable = [example for example, blank in zip(chunk, empty, strict=True) if blank is None]
                predicted = predict_examples(form, readable, batch_size)
                self.cut, self.blank = self.cut + predicted.cut, self.blank + len(chunk) - len(readable)
                rows = (row | {"truncated": cut} for row, cut in zip(predicted.rows, predicted.truncated, strict=True))
                for example, blank in zip(chunk, empty, strict=True):
                    yield example, public(next(rows)) if blank is None else blank | {"truncated": False}
                bar.update(len(chunk))
        warn_if_cut(self.cut, self.count, form)

    def row(self, example: Example, prediction: Prediction) -> dict[str, Any]:
        """A row's columns and its prediction. A column whose name we need gets `input_` in front of it."""
        shown = [name for name in SHOWN_INPUTS if name in example and (name, self.task.kind) != ("text", "choice")]
        record = example.get("record", {})
        read = {"id", *self.reading.columns.values()}
        if "evidence" in prediction and self.task.layout == "imdb":  # Offsets count in the text without its markup.
            read.discard("text")
        own = {name: example[name] for name in shown if not (name in record and name in read)} | prediction
        names = {name: _free_name(name, own, record) for name in record}
        self.types.update((names[name], kind) for name, kind in self.reading.types.items())
        return {names[name]: value for name, value in record.items()} | own


def _free_name(name: str, own: Collection[str], record: Collection[str]) -> str:
    free = name
    while free in own or (free != name and free in record):
        free = f"input_{free}"
    return free
