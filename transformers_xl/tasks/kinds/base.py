"""What a task is, and what every kind of task does with its labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar, Generic

import numpy as np

from ...tables.columns import Columns, as_text
from ...tables.reading import Source
from ...tables.report import ReadReport
from .formats import CHARACTERS_PER_TOKEN, E, Example, Feature, Format

MAX_LABELS = 10_000
MAX_LABELS_SHOWN = 40
HoldOut = Callable[[float], tuple[list[E], list[E]]]
"""Splits the training examples into those to keep and this share of them."""


@dataclass(frozen=True)
class Task(Generic[E]):
    """A subclass is a kind of task, and an instance is a benchmark or the user's own task."""

    name: str
    metric: str = "accuracy"
    """The score that picks the best checkpoint."""
    layout: str = "table"
    """How `--data-dir` is laid out: table, conll, or a benchmark's own way."""
    hub: Mapping[str, str] = field(default_factory=dict)
    """The arguments of `load_dataset`."""
    folder: str = ""
    """Its folder in GLUE's download, and the name of its submission file."""
    files: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The names of each split's file in the benchmark's own layout, best first."""
    texts: tuple[tuple[str, ...], ...] = (("text", "sentence"),)
    """The names that each text's column may have. The Hub's comes first."""
    label_column: str = "label"
    labels: tuple[str, ...] = ()
    """In the order of their ids on the Hub."""
    max_length: int = 512
    layer_decay: float = 1.0
    training: Mapping[str, Any] = field(default_factory=dict)
    classes: tuple[str, ...] = ()
    """The user's names for the class ids. This and the next two say how their files are written."""
    label_separator: str | None = None
    flag_columns: tuple[str, ...] = ()
    """In place of `label_column`: for each class, the column that holds 0 or 1."""

    head: ClassVar[str]
    """As in the name of its Auto class."""
    problem_type: ClassVar[str | None] = None
    options: ClassVar[Collection[str]]
    """Those that it uses, of the options that only some kinds use."""
    usual_task: ClassVar[str]
    """The task of a model that has this head, and was not fine-tuned here."""
    usual_labels: ClassVar[tuple[str, ...]] = ("label",)
    has_classes: ClassVar[bool] = False
    shown: ClassVar[Collection[str]] = ("text", "text_pair")
    """The `inputs` that a predicted row repeats, whatever the file calls them."""
    threshold_field: ClassVar[str] = ""
    """The config's field for a threshold that is tuned after training."""

    def read(self, source: Source, labelled: bool, report: ReadReport, known: Collection[str] = ()) -> Iterator[E]:
        """A table's examples. `known` are the model's classes."""
        raise NotImplementedError

    def tidy(self, examples: list[E], report: ReadReport, for_training: bool) -> list[E]:
        """Settle what only a whole labelled file shows: rows that are no examples, and how its labels are written."""
        raise NotImplementedError

    def format_for(self, config: Any, tokenizer: Any, **shared: Any) -> Format[E, Any]:
        """How this model reads its inputs. `shared` are the fields of every format."""
        raise NotImplementedError

    def target(self, example: E, ids: list[int]) -> object:
        """`ids` are those of its labels, if the task has classes."""
        return ids

    def training_inputs(self, format: Any, example: E, feature: Feature) -> dict[str, Any]:
        """The arguments from which the model computes a feature's loss."""
        return {"labels": example.target}

    def show_target(self, format: Any, example: E, inputs: Mapping[str, Any], tokens: list[str]) -> str:
        """What a training feature teaches, for a person to read."""
        return ", ".join(example.labels)

    def score(self, format: Any, examples: Sequence[E], predictions: Sequence[Any]) -> dict[str, Any]:
        raise NotImplementedError

    def for_metrics(self, format: Any, examples: Sequence[E], predictions: Sequence[Any]) -> tuple[Any, Any]:
        """What Trainer would give `compute_metrics`: the logits and the labels."""
        return np.stack([row["for_scoring"] for row in predictions]), np.array([row.target for row in examples])

    def collate_labels(self, rows: Sequence[Any], config: Any) -> Sequence[Any]:
        """The `labels` of a batch's features, as the model takes them."""
        return rows

    def suits(self, config: Any) -> bool:
        """Whether a model is for this kind, and not for another with the same head."""
        return True

    def configure(self, config: Any, tokenizer: Any, trained: Any, options: Any) -> None:
        """Set up a new fine-tuning. `trained` is the config that the model had, if its head is kept."""

    def for_threshold(self, examples: list[E], hold_out: HoldOut[E]) -> tuple[list[E], list[E]]:
        """The examples to train on, and those to tune the threshold on. Validation data would flatter its score."""
        raise NotImplementedError

    def best_threshold(self, format: Any, examples: Sequence[E], predictions: Sequence[Any]) -> float:
        raise NotImplementedError

    def best_metric(self, names: Sequence[str]) -> str:
        return self.metric

    def twin_texts(self, example: E) -> list[str]:
        """Examples in which these are the same stay on one side of a split."""
        return example.texts

    def content(self, example: E) -> dict[str, Any]:
        """What the fingerprint of a run's data covers. Stored runs fix these keys and their order."""
        return example.inputs | {"label": example.labels[0], "place": None}

    def size_of(self, example: E, outputs: int) -> int:
        """A measure of the RAM that an example takes on its way through the model: its characters and its outputs."""
        return sum(map(len, example.texts)) + outputs // CHARACTERS_PER_TOKEN

    def describe_labels(self, examples: Sequence[E], names: Sequence[str]) -> list[tuple[str, str]]:
        if not self.has_classes:
            return []
        counts = class_counts(examples)
        ids = sorted(range(len(names)), key=lambda index: -counts[index])
        shown = ", ".join(f"{names[index]!r} {counts[index]:,}" for index in ids[:MAX_LABELS_SHOWN])
        return [(f"{len(ids):,} labels", shown + ", …" * (len(ids) > MAX_LABELS_SHOWN))]

    def wanted(self, columns: Columns, labelled: bool, **optional: Sequence[str]) -> tuple[Columns, Columns]:
        """The columns that a table must have, and those that it may have. The labels' are among one or the other."""
        names = self.usual_labels if self.label_column == "label" else (self.label_column,)
        labels: Columns = {f"label {number}": (name,) for number, name in enumerate(self.flag_columns, start=1)}
        labels = labels or {"label": (*names, *["label"] * (self.layout == "glue"))}
        return ({**columns, **labels}, optional) if labelled else (columns, {**optional, **labels})

    def has_labels(self, examples: Iterable[E], known: Collection[str]) -> bool:
        """Whether test data has labels, and not a placeholder: two different ones, or one of the model's classes."""
        values: set[str] = set()
        for example in examples:
            values.update(_values(example.gold))
            if len(values) > 1:
                return True
        return self.has_classes and any(value in known for value in values)

    def name_classes(self, examples: Iterable[E], report: ReadReport) -> None:
        """Turn class ids into the names that the file stores or, where a label is none of them, that the user gave."""
        names = {str(index): name for index, name in enumerate(report.classes or self.classes)}
        if self.has_classes and (report.classes or not (self.labels or any(name in names for name in self.classes))):
            for example in examples if names else ():
                example.labels = [names.get(label, label) for label in example.labels]

    def label_names(self, examples: Iterable[E], report: ReadReport) -> list[str]:
        """The classes that the user, the task or the file lists, or else those of the examples, sorted."""
        if not self.has_classes:
            return []
        if listed := self.classes or self.labels or report.classes:
            if len(listed) > MAX_LABELS:
                raise ValueError(f"{report.source} lists {len(listed):,} classes, and the limit is {MAX_LABELS:,}.")
            return list(listed)
        names = _distinct_labels(examples, report)
        if not 2 <= len(names) <= MAX_LABELS:
            advice = "Is it the right column, or a regression?"
            raise ValueError(
                f"Classification needs 2 to {MAX_LABELS:,} labels, and the data has {len(names)}. {advice}"
            )
        if all(re.fullmatch(r"-?\d+", name) for name in names):
            return sorted(names, key=int)
        return sorted(names, key=lambda name: (name != "O", name.casefold()))

    def with_targets(self, examples: Iterable[E], names: Sequence[str], stored: Sequence[str] = ()) -> list[E]:
        """`names` are the model's classes, and `stored` those that the examples' file lists."""
        numbers = [str(index) for index in range(len(stored))]
        if numbers and set(names) == set(numbers) != set(stored):  # The model knows the classes by their ids.
            names = [stored[int(name)] for name in names]
        ids = {spelling: index for spell in (_label_key, str) for index, spelling in enumerate(map(spell, names))}
        ids |= {str(index): ids[name] for index, name in enumerate(self.labels)}  # Benchmarks hold numbers or names.

        def look_up(example: E) -> Iterator[int]:
            for name in labels_of(example) if self.has_classes else ():
                if (index := ids.get(name, ids.get(_label_key(name)))) is None:
                    advice = " --labels gives class ids their names." * (name.isdecimal() != names[0].isdecimal())
                    raise ValueError(
                        f"{example.place} has the label {name!r}, which was not seen in training. "
                        f"The labels are {', '.join(map(repr, names[:20]))}.{advice}"
                    )
                yield index

        return [replace(example, target=self.target(example, list(look_up(example)))) for example in examples]


def labels_of(example: Example) -> list[str]:
    labels = [label.strip() for label in example.labels]
    if not all(labels):
        raise ValueError(f"{example.place} has an empty label.")
    return labels


def class_counts(examples: Iterable[Example]) -> Counter[int]:
    return Counter(index for example in examples for index in np.ravel(example.target).tolist())


def skipping(examples: list[E], report: ReadReport, what: str, is_skipped: Callable[[E], bool]) -> list[E]:
    for example in filter(is_skipped, examples):
        report.note("skipped", what, example.place)
    return [example for example in examples if not is_skipped(example)]


@contextmanager
def expecting(layout: str, place: object) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, IndexError, AttributeError) as error:
        raise ValueError(f"{place} is not in {layout}'s layout ({type(error).__name__}: {error}).") from None


def _distinct_labels(examples: Iterable[Example], report: ReadReport) -> list[str]:
    first_seen: dict[str, tuple[str, str]] = {}
    for example in examples:
        for name in labels_of(example):
            known, place = first_seen.setdefault(_label_key(name), (name, example.place))
            if known != name and unicodedata.normalize("NFC", known) != unicodedata.normalize("NFC", name):
                if not re.fullmatch(r"-?\d+", _label_key(name)):
                    advice = "If they are two classes, list all with --labels."
                    raise ValueError(
                        f"{example.place} has the label {name!r}, but {place} spells it {known!r}. {advice}"
                    )
                report.note("repaired", "with a whole number spelt another way, as 1.0 for 1", example.place)
                first_seen[_label_key(name)] = (min(known, name, key=len), place)
    return [name for name, _ in first_seen.values()]


@lru_cache(maxsize=MAX_LABELS)
def _label_key(name: str) -> str:
    """Equal for two spellings of one label. A full stop counts only where it ends no word, as in the tag `.`."""
    key = unicodedata.normalize("NFKC", name).casefold()
    if re.fullmatch(r"-?\d+\.\d+|-?\d+,0", key):
        key = key.replace(",", ".").rstrip("0")
    return re.sub(r"(?<=\w)\.$", "", key)


def _values(cell: object) -> Iterator[str]:
    if isinstance(cell, (list, dict)):
        for item in cell.values() if isinstance(cell, dict) else cell:
            yield from _values(item)
    elif text := as_text(cell, "A label").strip():
        yield text
