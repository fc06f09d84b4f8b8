"""Finding a task's splits, in files, in the benchmark's own folder or on the Hub."""

import logging
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import datasets

from ..tasks.catalogue import Task
from .findings import Example, Reading
from .readers import read_examples
from .tables import HubSplit, Source
from .tidying import tidy

logger = logging.getLogger(__name__)
SPLITS = {"train": ("train",), "validation": ("validation", "valid", "val", "dev"), "test": ("test",)}
"""With the names that a Hub data set may have for each."""
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet")
CONLL_SUFFIXES = (".annotated", ".conll", ".txt", ".conllu")


@dataclass(frozen=True)
class TaskData:
    task: Task
    data_dir: str | Path | None = None
    files: dict[str, str | Path | None] = field(default_factory=dict)
    """By split. They take the place of the folder's or the data set's."""
    dataset_name: str | None = None
    dataset_config_name: str | None = None

    def __post_init__(self) -> None:
        if self.dataset_name and self.data_dir:
            raise ValueError("Pass either --dataset-name or --data-dir.")
        if self.dataset_config_name and not self.dataset_name:
            raise ValueError("--dataset-config-name needs --dataset-name.")

    @property
    def hub(self) -> tuple[str, str | None] | None:
        """The name and configuration of the data set: the user's, or the benchmark's if no file is given."""
        if self.dataset_name:
            return self.dataset_name, self.dataset_config_name
        return None if self.data_dir or any(self.files.values()) else self.task.hub

    def parts(self, split: str, limit: int | None = None) -> dict[str, list[Example]]:
        """The examples of `read`."""
        return {part: reading.examples for part, reading in self.read(split, limit).items()}

    def read(self, split: str, limit: int | None = None, required: bool = True) -> dict[str, Reading]:
        """The first `limit` examples of each part of a split. They are labelled, except in GLUE's test sets."""
        check_limit(limit)
        labelled, readings = split != "test" or self.task.layout != "glue", {}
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

    def sources(self, split: str, required: bool = True) -> dict[str, Source]:
        """Where a split is, under the name "", and MNLI's second set under "mismatched"."""
        if split not in SPLITS:
            raise ValueError(f"The split must be one of {list(SPLITS)}, not {split!r}.")
        if file := self.files.get(split):
            return {"": Path(file)}
        found = self._on_hub(split) if self.hub else self._in_folder(split)
        if found or not required:
            return found
        if self.hub:
            raise ValueError(f"{self.hub[0]} has no {split} split. It has: {', '.join(self._dataset)}.")
        if self.data_dir is None:
            raise FileNotFoundError(
                f"The task {self.task.name} has no {split} data. Pass its file, --data-dir or --dataset-name."
            )
        expected = _patterns(self.task, split)[""][0]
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
        for part, patterns in _patterns(self.task, split).items():
            paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
            if path := next(paths, None):
                found[part] = path
            elif found:
                logger.warning("%s has no %s, so that set is left out.", folder, patterns[0])
        return found if "" in found else {}


def check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise ValueError(f"The number of samples must be at least 1, not {limit}.")


def _patterns(task: Task, split: str) -> dict[str, list[str]]:
    """The names of a split's files in the benchmark's own layout."""
    short = "dev" if split == "validation" else split
    if task.name == "mnli" and split != "train":
        return {"": [f"{short}_matched.tsv"], "mismatched": [f"{short}_mismatched.tsv"]}
    versions = ["1.1", *["2.0"] * (split == "train")] if task.name == "squad" else ["2.0"]
    words = dict.fromkeys([short, split, split[:5]])
    patterns = {
        "glue": [f"{short}.tsv"],
        "squad": [f"{short}-v{version}.json" for version in versions],
        "race": [short],
        "imdb": ["train" if split == "train" else "test"],
        "conll": [f"*{word}*{suffix}" for suffix in (*CONLL_SUFFIXES, *TABLE_SUFFIXES) for word in words],
        "table": [f"{word}{suffix}" for word in words for suffix in TABLE_SUFFIXES],
    }
    return {"": patterns[task.layout]}
