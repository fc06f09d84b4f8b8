"""Finding a task's splits, in files, in the benchmark's own folder or on the Hub."""

import logging
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from typing import Any

import datasets

from ..tasks.catalogue import Task
from .files import File
from .findings import Example, Reading
from .objects import Rows, Table
from .readers import read_examples
from .tables import HubSplit, Source, check_reading_options
from .tidying import tidy

logger = logging.getLogger(__name__)
SPLITS = {"train": ("train",), "validation": ("validation", "valid", "val", "dev"), "test": ("test",)}
"""With the names that a Hub data set may have for each."""
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet")
CONLL_SUFFIXES = (".annotated", ".conll", ".txt", ".conllu")
NAME_THE_FILES = "Name each file with --train-file, --validation-file or --file."


@dataclass(frozen=True)
class TaskData:
    task: Task
    data_dir: str | Path | None = None
    files: dict[str, Table | None] = field(default_factory=dict)
    """By split. They take the place of the folder's or the data set's."""
    dataset_name: str | None = None
    dataset_config_name: str | None = None
    encoding: str | None = None
    dialect: str | None = None
    names: dict[str, str] = field(default_factory=dict)
    """By split: what messages call a table that is no file. By default `train_file` and so on."""

    def __post_init__(self) -> None:
        if self.dataset_name and self.data_dir:
            raise ValueError("Pass either --dataset-name or --data-dir.")
        if self.dataset_config_name and not self.dataset_name:
            raise ValueError("--dataset-config-name needs --dataset-name.")
        if not self.data_dir:
            files = [source for source in self.given.values() if isinstance(source, File)]
            check_reading_options(files, self.encoding, self.dialect)

    @cached_property
    def given(self) -> dict[str, Source]:
        """The user's own tables, by split."""
        return {split: self._source(split, table) for split, table in self.files.items() if is_given(table)}

    def _source(self, split: str, table: Any) -> Source:
        if isinstance(table, (str, os.PathLike)):
            return self._file(Path(table))
        name = self.names.get(split, f"{split}_file")
        if isinstance(table, datasets.Dataset) and table.format["type"] != "custom":  # Arrow would skip a transform.
            return HubSplit(name, table)
        words = self.task.kind == "tagging" and "words" in self.task.texts[0]
        return Rows(name, table, has_pairs="text_pair" in self.task.texts[-1], has_words=words)

    def _file(self, path: str | Path) -> File:
        return File(Path(path), self.encoding, self.dialect)

    @property
    def hub(self) -> tuple[str, str | None] | None:
        """The name and configuration of the data set: the user's, or the benchmark's if no file is given."""
        if self.dataset_name:
            return self.dataset_name, self.dataset_config_name
        return None if self.data_dir or self.given else self.task.hub

    def parts(self, split: str, limit: int | None = None) -> dict[str, list[Example]]:
        """The examples of `read`."""
        return {part: reading.examples for part, reading in self.read(split, limit).items()}

    def read(self, split: str, limit: int | None = None, required: bool = True) -> dict[str, Reading]:
        """The first `limit` examples of each part of a split. They are labelled, except in GLUE's own test sets."""
        check_limit(limit)
        labelled, readings = not self.has_secret_labels(split), {}
        for part, source in self.sources(split, required).items():
            reading = readings[part] = Reading(str(source))
            examples = read_examples(self.task, source, labelled, reading)
            # A Hub split may be huge. How a file writes its labels may show only in its last rows.
            is_large = isinstance(source, HubSplit) and bool(self.task.labels)
            reading.examples = list(islice(examples, limit if is_large else None))
            if labelled:
                tidy(self.task, reading, for_training=split == "train")
            reading.examples = reading.examples[:limit]
            if not reading.examples:
                notes = "".join(f" It {action} {what}." for action, what in reading.notes())
                raise ValueError(f"{source} holds no examples.{notes}")
        return readings

    def has_secret_labels(self, split: str) -> bool:
        return split == "test" and self.task.layout == "glue" and split not in self.given

    def sources(self, split: str, required: bool = True) -> dict[str, Source]:
        """Where a split is, under the name "", and MNLI's second set under "mismatched"."""
        if split not in SPLITS:
            raise ValueError(f"The split must be one of {list(SPLITS)}, not {split!r}.")
        if split in self.given:
            return {"": self.given[split]}
        found = self._on_hub(split) if self.hub else self._in_folder(split)
        if found or not required:
            return found
        if self.hub:
            raise ValueError(f"{self.hub[0]} has no {split} split. It has: {', '.join(self._dataset)}.")
        if self.data_dir is None:
            raise FileNotFoundError(
                f"The task {self.task.name} has no {split} data. Pass its file, --data-dir or --dataset-name."
            )
        expected = _file_names(self.task, split)[""][0]
        raise FileNotFoundError(
            f"{self.data_dir} has no {split} split for the task {self.task.name}: expected {expected}."
        )

    @cached_property
    def _dataset(self) -> Any:
        assert self.hub is not None
        # WNUT-17's main branch is a loading script, which datasets does not run.
        revision = "refs/convert/parquet" if self.hub[0] == "leondz/wnut_17" else None
        try:
            return datasets.load_dataset(*self.hub, revision=revision)
        except Exception as error:  # Network and Hub errors come as many unrelated types.
            raise OSError(
                f"Could not load {self.hub[0]} from the Hub ({error}). Pass --data-dir to use a local copy."
            ) from error

    def _on_hub(self, split: str) -> dict[str, Source]:
        assert self.hub is not None
        is_imdb, found = self.task.name == "imdb", dict[str, Source]()
        usual = ["test"] if is_imdb and split == "validation" else SPLITS[split]
        for part, names in {"": [*usual, f"{split}_matched"], "mismatched": [f"{split}_mismatched"]}.items():
            if name := next((name for name in names if name in self._dataset), None):
                rows = self._dataset[name].shuffle(seed=0) if is_imdb else self._dataset[name]  # It is sorted by label.
                found[part] = HubSplit(f"{self.hub[0]} ({name})", rows)
        return found

    def _in_folder(self, split: str) -> dict[str, Source]:
        if self.data_dir is None:
            return {}
        if not Path(self.data_dir).is_dir():
            raise FileNotFoundError(f"There is no folder {self.data_dir}.")
        inner = Path(self.data_dir, self.task.folder)
        folder = inner if inner.is_dir() else Path(self.data_dir)
        found: dict[str, Source] = {}
        for part, names in _file_names(self.task, split).items():
            if paths := _matches(self.task, split, folder, names):
                found[part] = self._file(paths[0])
                if len(paths) > 1:
                    listed = ", ".join(path.name for path in paths)
                    raise ValueError(f"{folder} has several files for the {split} split: {listed}. {NAME_THE_FILES}")
            elif found:
                logger.warning("%s has no %s, so that set is left out.", folder, names[0])
        return found if "" in found else {}

    def check_splits_apart(self) -> None:
        """Refuse one table as both training and validation data."""
        training, validation = (self.sources(split, required=False).values() for split in ("train", "validation"))
        for first, second in product(training, validation):
            if _identity(first) == _identity(second):
                raise ValueError(f"{first} is both training and validation data. Use --validation-split instead.")


def is_given(table: Table | None) -> bool:
    """A DataFrame has no truth value, and an empty list is a table without rows."""
    return bool(table) if isinstance(table, str) else table is not None


def _identity(source: Source) -> object:
    return source.path.resolve() if isinstance(source, File) else id(source.rows)


def check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise ValueError(f"The number of samples must be at least 1, not {limit}.")


def _file_names(task: Task, split: str) -> dict[str, list[str]]:
    """The names of a split's files in the benchmark's own layout, best first. For CoNLL it is only an example."""
    short = "dev" if split == "validation" else split
    if task.name == "mnli" and split != "train":
        return {"": [f"{short}_matched.tsv"], "mismatched": [f"{short}_mismatched.tsv"]}
    versions = ["1.1", *["2.0"] * (split == "train")] if task.name == "squad" else ["2.0"]
    names = {
        "glue": [f"{short}.tsv"],
        "squad": [f"{short}-v{version}.json" for version in versions],
        "race": [short],
        "imdb": ["train" if split == "train" else "test"],
        "conll": [f"{short}.conll"],
        "table": [f"{short}.csv"],
    }
    return {"": names[task.layout]}


def _matches(task: Task, split: str, folder: Path, names: list[str]) -> list[Path]:
    """The files that may hold a split. A benchmark has fixed names. A user's file has the split's word in its name."""
    if task.layout not in ("conll", "table"):
        return [folder / name for name in names if (folder / name).exists()][:1]
    suffixes = TABLE_SUFFIXES + CONLL_SUFFIXES * (task.layout == "conll")
    files = [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() in suffixes]
    if task.layout == "table":
        return [path for path in files if path.stem.lower() in SPLITS[split]]
    found = [path for path in files if split in _splits_named(path)]
    if task.name == "wnut17":  # Its test set also comes without the tags.
        found = [path for path in found if path.suffix == ".annotated"] or found
    for path in found:
        if len(splits := _splits_named(path)) > 1:
            raise ValueError(f"The name of {path} fits the splits {' and '.join(splits)}. {NAME_THE_FILES}")
    return found


def _splits_named(path: Path) -> list[str]:
    """The splits that are whole words of a file's name, as in `wnut17train` and `myDevSet`, but not in `devices`."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path.stem)]
    stems = {re.sub(r"(ing|elopment)?(set|data)?$", "", word) for word in words}
    return [split for split, names in SPLITS.items() if stems & set(names)]
