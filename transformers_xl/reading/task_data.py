"""Finding a task's splits, in files, in the benchmark's own folder or on the Hub."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets

from ..tasks.catalogue import Task
from .readers import READERS, TEXT_FIELDS, Example

logger = logging.getLogger(__name__)
SPLITS = ("train", "validation", "test")
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet")


@dataclass(frozen=True)
class TaskData:
    task: Task
    data_dir: Path | None = None
    files: dict[str, Path] = field(default_factory=dict)
    """By split. They take the place of the folder's."""

    @property
    def from_hub(self) -> bool:
        return self.data_dir is None and not self.files

    def parts(self, split: str, limit: int | None = None, required: bool = True) -> dict[str, list[Example]]:
        """The first `limit` examples of a split, under the name "", and MNLI's second set under "mismatched"."""
        task = self.task
        if split not in SPLITS:
            raise ValueError(f"The split must be one of {list(SPLITS)}, not {split!r}.")
        if limit is not None and limit < 1:
            raise ValueError(f"The number of samples must be at least 1, not {limit}.")
        labelled = split != "test" or task.layout != "glue"
        if self.from_hub:
            return {part: _from_hub(task, name, labelled, limit) for part, name in _hub_splits(task, split).items()}
        paths = {"": self.files[split]} if split in self.files else self._in_folder(split)
        if not paths and required:
            if self.data_dir is None:
                raise FileNotFoundError(f"--{split}-file is missing for the task {task.name}.")
            expected = _patterns(task, split)[""][0]
            raise FileNotFoundError(
                f"{self.data_dir} has no {split} split for the task {task.name}: expected {expected}."
            )
        parts = {part: READERS[task.layout](task, path, labelled)[:limit] for part, path in paths.items()}
        for part, examples in parts.items():
            if not examples:
                raise ValueError(f"{paths[part]} holds no examples.")
        return parts

    def _in_folder(self, split: str) -> dict[str, Path]:
        if self.data_dir is None:
            return {}
        if not self.data_dir.is_dir():
            raise FileNotFoundError(f"There is no folder {self.data_dir}.")
        inner = self.data_dir / self.task.folder
        folder, found = inner if inner.is_dir() else self.data_dir, {}
        for part, patterns in _patterns(self.task, split).items():
            paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
            if path := next(paths, None):
                found[part] = path
            elif found:
                logger.warning("%s has no %s, so that set is left out.", folder, patterns[0])
        return found if "" in found else {}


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
        "conll": [f"*{word}*{suffix}" for suffix in (".annotated", ".conll", ".txt") for word in words],
        "table": [f"{word}{suffix}" for word in words for suffix in TABLE_SUFFIXES],
    }
    return {"": patterns[task.layout]}


def _hub_splits(task: Task, split: str) -> dict[str, str]:
    if task.hub is None:
        raise ValueError(f"The task {task.name} needs your own files: pass --train-file or --validation-file.")
    if task.name == "mnli" and split != "train":
        return {"": f"{split}_matched", "mismatched": f"{split}_mismatched"}
    return {"": "test" if task.name == "imdb" and split == "validation" else split}


def _from_hub(task: Task, split: str, labelled: bool, limit: int | None) -> list[Example]:
    assert task.hub is not None
    # WNUT-17's main branch is a loading script, which datasets does not run.
    revision = "refs/convert/parquet" if task.name == "wnut17" else None
    try:
        rows = datasets.load_dataset(*task.hub, split=split, revision=revision)
    except Exception as error:  # Network and Hub errors come as many unrelated types.
        raise OSError(
            f"Could not load {task.hub[0]} from the Hub ({error}). Pass --data-dir to use a local copy."
        ) from error
    rows = rows.shuffle(seed=0) if task.name == "imdb" else rows  # It is sorted by label.
    rows = rows.select(range(min(limit or len(rows), len(rows))))
    return [
        {**_hub_example(task, row, rows.features, labelled), "place": f"{task.hub[0]} ({split}), row {number}"}
        for number, row in enumerate(rows, start=1)
    ]


def _hub_example(task: Task, row: dict[str, Any], features: Any, labelled: bool) -> Example:
    if task.kind == "answering":
        return {name: row[name] for name in ("id", "question", "context", "answers")}
    if task.kind == "choice":
        return {"text": row["article"], "question": row["question"], "options": row["options"], "label": row["answer"]}
    if task.kind == "tagging":
        return {"words": row["tokens"], "tags": features["ner_tags"].feature.int2str(row["ner_tags"])}
    texts = {name: row[columns[0]] for name, columns in zip(TEXT_FIELDS, task.texts, strict=False)}
    if task.name == "imdb":
        texts["text"] = texts["text"].replace("<br />", " ")
    return texts | ({"label": str(row["label"])} if labelled else {"index": str(row["idx"])})
