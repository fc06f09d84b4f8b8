"""A task's splits: finding them in files, in a benchmark's folder or on the Hub, and holding out a part of one."""

import logging
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from ..options.declaring import Table
from ..options.shared import FileOptions
from ..tables.files import KINDS
from ..tables.reading import Source, load_dataset, refuse_unread_options, source_of
from ..tables.report import ReadReport
from ..training.overlap import normalised
from .kinds.base import Task, labels_of
from .kinds.formats import E
from .options import DataOptions

logger = logging.getLogger(__name__)
SPLITS = {"train": ("train",), "validation": ("validation", "valid", "val", "dev"), "test": ("test",)}
"""With the names that a file or a Hub data set may have for each."""
CONLL_SUFFIXES = (".annotated", ".conll", ".txt", ".conllu")
NAME_THE_FILES = "Name each file with --train-file, --validation-file or --file."


@dataclass
class Part:
    """The labelled examples of one file. A split has the part "", and MNLI's also have "mismatched"."""

    examples: list[Any]
    report: ReadReport


@dataclass(frozen=True)
class TaskData:
    task: Task[Any]
    options: DataOptions = field(default_factory=DataOptions)
    files: Mapping[str, Table | None] = field(default_factory=dict)
    """By split. They take the place of the folder's or the data set's."""
    name: str | None = None
    """What messages call a table that is no file. By default `train_file` and so on."""

    def __post_init__(self) -> None:
        if self.options.dataset_name and self.options.data_dir:
            raise ValueError("Pass either --dataset-name or --data-dir.")
        if not self.options.data_dir:
            refuse_unread_options(self.options, self.given.values())

    @cached_property
    def given(self) -> dict[str, Source]:
        """The user's own tables, by split. A DataFrame has no truth value, and an empty list is a table."""
        tables = {split: own for split, own in self.files.items() if own is not None and (type(own) is not str or own)}
        return {
            split: task_source(self.task, own, self.options, self.name or f"{split}_file")
            for split, own in tables.items()
        }

    @property
    def hub(self) -> Mapping[str, Any]:
        """The arguments of `load_dataset`: for the user's data set, or the benchmark's if no file is given."""
        if self.options.dataset_name:
            own = {"path": self.options.dataset_name, "name": self.options.dataset_config_name}
            return {**self.task.hub, **own} if own["path"] == self.task.hub.get("path") else own
        return {} if self.options.data_dir or self.given else self.task.hub

    def read(self, split: str, limit: int | None = None, required: bool = True) -> dict[str, Part]:
        """The first `limit` examples of each part of a split. They are labelled, except in GLUE's own test sets."""
        check_limit(limit)
        labelled, parts = not self.has_secret_labels(split), {}
        for name, source in self.sources(split, required).items():
            report = ReadReport(str(source))
            # A Hub split may be huge. How a file writes its labels may show only in its last rows.
            examples = list(
                islice(self.task.read(source, labelled, report), limit if self.hub and self.task.labels else None)
            )
            if labelled:
                examples = self.task.tidy(examples, report, for_training=split == "train")
                self.task.name_classes(examples, report)
            parts[name] = Part(examples[:limit], report)
            check_count(len(examples), report)
        return parts

    def has_secret_labels(self, split: str) -> bool:
        return split == "test" and self.task.layout == "glue" and split not in self.given

    def sources(self, split: str, required: bool = True) -> dict[str, Source]:
        """Where each part of a split is."""
        if split not in SPLITS:
            raise ValueError(f"The split must be one of {list(SPLITS)}, not {split!r}.")
        if split in self.given:
            return {"": self.given[split]}
        task, folder = self.task, self.options.data_dir
        found = self._on_hub(split) if self.hub else self._in_folder(Path(folder), split) if folder else {}
        if found or not required:
            return found
        if self.hub:
            raise ValueError(f"{self.hub['path']} has no {split} split. It has: {', '.join(self._dataset)}.")
        if not folder:
            advice = "Pass its file, --data-dir or --dataset-name."
            raise FileNotFoundError(f"The task {task.name} has no {split} data. {advice}")
        expected = task.files.get(split, [f"{split}.{'conll' if task.layout == 'conll' else 'csv'}"])[0]
        raise FileNotFoundError(f"{folder} has no {split} split for the task {task.name}: expected {expected}.")

    @cached_property
    def _dataset(self) -> Any:
        return load_dataset(**self.hub)

    def _on_hub(self, split: str) -> dict[str, Source]:
        is_imdb, found = self.task.layout == "imdb", dict[str, Source]()
        usual = self.task.files[split] if is_imdb else SPLITS[split]
        for part, names in {"": [*usual, f"{split}_matched"], "mismatched": [f"{split}_mismatched"]}.items():
            if name := next((name for name in names if name in self._dataset), None):
                rows = self._dataset[name].shuffle(seed=0) if is_imdb else self._dataset[name]  # It is sorted by label.
                found[part] = source_of(rows, self.options, f"{self.hub['path']} ({name})")
        return found

    def _in_folder(self, folder: Path, split: str) -> dict[str, Source]:
        if not folder.is_dir():
            raise FileNotFoundError(f"There is no folder {folder}.")
        folder = folder / self.task.folder if (folder / self.task.folder).is_dir() else folder
        found = {} if self.task.files else {"": _users_file(folder, split, self.task.layout == "conll")}
        for key, names in self.task.files.items():
            if key.startswith(split):
                part = key.removeprefix(split).lstrip("_")
                found[part] = next((folder / name for name in names if (folder / name).exists()), None)
                if found[""] and not found[part]:
                    logger.warning("%s has no %s, so that set is left out.", folder, names[0])
        return {part: source_of(path, self.options) for part, path in found.items() if path and found[""]}


def task_source(task: Task[Any], table: Table, options: FileOptions, name: str) -> Source:
    """A row of a list may be a pair of texts, or the words of a sentence."""
    unnamed = ("words",) if "words" in task.texts[0] else ("text", "text_pair") * ("text_pair" in task.texts[-1])
    return source_of(table, options, name, unnamed)


def check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise ValueError(f"The number of samples must be at least 1, not {limit}.")


def check_count(examples: int, report: ReadReport) -> None:
    if not examples:
        notes = "".join(f" It {action} {what}." for action, what in report.notes())
        raise ValueError(f"{report.source} has no rows of data, and so no examples.{notes}")


def _users_file(folder: Path, split: str, is_conll: bool) -> Path | None:
    """A table is named after its split. A CoNLL file has the split's word in its name."""
    suffixes = (KINDS.keys() - {".npy"}).union(CONLL_SUFFIXES * is_conll)
    files = [path for path in sorted(folder.glob("[!.~]*")) if path.suffix.lower() in suffixes]
    found = [
        path for path in files if (split in _splits_named(path) if is_conll else path.stem.lower() in SPLITS[split])
    ]
    found = [path for path in found if path.suffix == ".annotated"] or found  # WNUT's test set also comes without tags.
    for path in found:
        if len(splits := _splits_named(path)) > 1:
            raise ValueError(f"The name of {path} fits the splits {' and '.join(splits)}. {NAME_THE_FILES}")
    if len(found) > 1:
        listed = ", ".join(path.name for path in found)
        raise ValueError(f"{folder} has several files for the {split} split: {listed}. {NAME_THE_FILES}")
    return found[0] if found else None


def _splits_named(path: Path) -> list[str]:
    """The splits that are whole words of a file's name, as in `wnut17train` and `myDevSet`, but not in `devices`."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path.stem)]
    stems = {re.sub(r"(ing|elopment)?(set|data)?$", "", word) for word in words}
    return [split for split, names in SPLITS.items() if stems & set(names)]


def hold_out(task: Task[E], examples: Sequence[E], share: float, keeps_apart: bool = True) -> tuple[list[E], list[E]]:
    """The examples to train on and those to hold out, each in the file's order, and the same for any seed.

    Each class gives its share, and keeps at least one example. Examples with the same text or passage stay together,
    also if their spaces, letter case or Unicode forms differ. Without `keeps_apart`, texts are compared exactly, and
    are split if there is no other way.
    """
    if not 0 <= share < 1:
        raise ValueError(f"--validation-split must be at least 0 and below 1, not {share}.")

    def text_of(index: int) -> Hashable:
        texts = task.twin_texts(examples[index])
        return tuple(map(normalised, texts) if keeps_apart else texts)

    labels = [labels_of(example) if task.has_classes else [] for example in examples]
    counts = Counter(label for own in labels for label in own)
    rarest = [min(own, key=counts.__getitem__, default="") for own in labels]
    held = _drawn(rarest, text_of, share) or (set() if keeps_apart else _drawn(rarest, int, share))
    return [row for index, row in enumerate(examples) if index not in held], [examples[i] for i in sorted(held)]


def _drawn(classes: Sequence[str], group_of: Callable[[int], Hashable], share: float) -> set[int]:
    """Go through the groups class by class, in a random order, and take one whenever the share calls for it."""
    groups = defaultdict(list)
    for index in range(len(classes)):
        groups[group_of(index)].append(index)
    draw = random.Random(0)
    held: set[int] = set()
    seen, previous = 0, None
    for group in sorted(groups.values(), key=lambda group: (classes[group[0]], draw.random())):
        seen += len(group)
        if classes[group[0]] == previous and share * seen - len(held) >= len(group) / 2:
            held.update(group)
        previous = classes[group[0]]
    return held
