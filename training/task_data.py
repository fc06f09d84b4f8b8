"""Finding a task's splits, in files, in the benchmark's own folder or on the Hub, and turning labels into ids."""

import logging
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets

from .readers import READERS, TEXT_FIELDS, Example
from .tasks import Task

logger = logging.getLogger(__name__)
SPLITS = ("train", "validation", "test")
MAX_LABELS = 10_000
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
            where = f"{self.data_dir} has no {split} split" if self.data_dir else f"--{split}-file is missing"
            raise FileNotFoundError(
                f"{where} for the task {task.name}{_expected(task, split) if self.data_dir else ''}."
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


def _expected(task: Task, split: str) -> str:
    return f": expected {_patterns(task, split)[''][0]}"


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
    """Equal for two spellings of one label."""
    return unicodedata.normalize("NFKC", name).casefold()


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
        if _label_key(name) not in known:
            shown = ", ".join(map(repr, (names if known is ids else [*map(str.upper, known)])[:20]))
            raise ValueError(f"{place} has the label {name!r}, which was not seen in training. The labels are {shown}.")
        return known[_label_key(name)]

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
