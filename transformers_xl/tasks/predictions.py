"""Joining each row to its prediction, and writing them: as a table, or as GLUE's server and SQuAD's scorer want."""

import json
import logging
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from accelerate import PartialState
from tqdm.auto import tqdm

from ..files.saving import replacing
from ..tables.columns import as_text, by_name
from ..tables.reading import Source, arrow_batches
from ..tables.report import ReadReport
from ..tables.writing import write_table
from .kinds.base import Task
from .kinds.formats import Example, for_users
from .runner import TaskRunner, say_what_was_read
from .splits import check_count

logger = logging.getLogger(__name__)
SUBMITTED_BY_NAME = ("mnli", "qnli", "rte")
STSB_RANGE = (0.0, 5.0)
ANSWERS, NULL_ODDS = "predictions.json", "null_odds.json"
SCORER_FILES = {"squad": (ANSWERS,), "squad_v2": (ANSWERS, NULL_ODDS)}
ODDS_WITHOUT_TEXT = 1e6


class Inputs:
    """Rows to predict for, of which only a chunk is ever in memory.

    They are read once at the start, so that a fault in the last row costs no time.
    """

    def __init__(self, task: Task[Any], source: Source, known_labels: Collection[str]) -> None:
        self.task = task
        self.source = source
        self.known_labels = set(known_labels)
        self.report = ReadReport(str(source))
        self.count = sum(1 for _ in self.examples(self.report))
        self.totals = {"examples": self.count, "truncated": 0, "without_text": 0, "unknown_text": 0}
        check_count(self.count, self.report)

    def examples(self, report: ReadReport | None = None) -> Iterator[Any]:
        return self.task.read(self.source, False, report or ReadReport(), self.known_labels)

    def check_unknown(self, runner: TaskRunner) -> None:
        runner.check_unknown(self.examples(), self.count, str(self.source))

    def rows(self, runner: TaskRunner, batch_size: int, is_submission: bool = False) -> Iterator[dict[str, Any]]:
        """The model does not see a row without text, unless a submission needs a label for it."""
        say_what_was_read("Input", self.report, self.count)
        format, totals = runner.format, self.totals
        with tqdm(self.examples(), "Rows", self.count, leave=False, disable=None) as examples:
            done = 0
            for chunk in runner.chunks(examples):
                blanks = [None if is_submission else format.blank(example) for example in chunk]
                readable = [example for example, blank in zip(chunk, blanks, strict=True) if not blank]
                predictions = iter(runner.predict(readable, batch_size)[0])
                for example, blank, is_unknown in zip(chunk, blanks, format.are_unknown(chunk), strict=True):
                    own = for_users(blank or next(predictions), is_unknown)
                    totals["truncated"] += own["truncated"]
                    totals["without_text"] += bool(blank)
                    totals["unknown_text"] += is_unknown
                    yield self._submitted(example, own["label"], done) if is_submission else self._row(example, own)
                    done += 1
        runner.warn_if_cut(totals["truncated"], self.count)
        if unknown := totals["unknown_text"]:
            logger.warning("The tokenizer cannot read %d of %d rows. See unknown_text.", unknown, self.count)

    def _row(self, example: Example, prediction: dict[str, Any]) -> dict[str, Any]:
        """A row's columns and its prediction. A column whose name we need gets `input_` in front of it."""
        shown = {name: value for name, value in example.inputs.items() if name in self.task.shown}
        repeated = shown.keys() & example.record.keys() & {"id", *self.report.columns.values()}
        if "evidence" in prediction and self.task.layout == "imdb":  # Offsets count in the text without its markup.
            repeated.discard("text")
        own = {name: value for name, value in (shown | prediction).items() if name not in repeated}
        return {_free_name(name, own, example.record): value for name, value in example.record.items()} | own

    def _submitted(self, example: Example, label: Any, number: int) -> dict[str, Any]:
        found = by_name(list(example.record), {"index": ("index", "id", "idx")}).values()
        index = "".join(str(list(example.record.values())[position]) for position in found)
        if not self.task.labels:
            label = f"{min(max(label, STSB_RANGE[0]), STSB_RANGE[1]):.3f}"
        elif self.task.name not in SUBMITTED_BY_NAME:
            label = self.task.labels.index(label)
        return {"index": index if index.isdecimal() else number, "prediction": label}

    def write(self, path: Path, rows: Iterable[dict[str, Any]], is_submission: bool = False) -> None:
        if PartialState().is_main_process:
            write_table(path, rows, not is_submission, arrow_batches(self.source), spaced=("words", "tags"))
        else:  # Its share of each chunk is needed.
            deque(rows, maxlen=0)


def _free_name(name: str, own: Collection[str], record: Collection[str]) -> str:
    free = name
    while free in own or (free != name and free in record):
        free = f"input_{free}"
    return free


def files_in_folder(task: Task[Any], parts: Iterable[str], folder: Path) -> list[Path]:
    """A table for each part, and then the scorer's files. GLUE's are named as its server wants them."""
    if task.layout == "glue":
        return [folder / f"{task.folder}{('-mm' if part else '-m') * (task.name == 'mnli')}.tsv" for part in parts]
    tables = [f"{task.name}{'-' * bool(part)}{part}.jsonl" for part in parts]
    return [folder / name for name in (*tables, *SCORER_FILES.get(task.name, ()))]


def check_ids(parts: Mapping[str, Inputs]) -> None:
    """The scorer's files hold one answer for each id."""
    seen = set()
    for example in (row for own in parts.values() if own.task.name in SCORER_FILES for row in own.examples()):
        if example.id in seen:
            raise ValueError(
                f"{example.place} repeats the id {example.id!r}, and {ANSWERS} has one answer for each id. "
                "Make the ids unique, or rename their column."
            )
        seen.add(example.id)


def write_folder(runner: TaskRunner, parts: Mapping[str, Inputs], batch_size: int, folder: Path) -> list[str]:
    """Write all of `files_in_folder`, and return their paths."""
    task, paths = runner.task, files_in_folder(runner.task, parts, folder)
    files: dict[str, dict[str, Any]] = {ANSWERS: {}, NULL_ODDS: {}}
    threshold = getattr(runner.format, "threshold", None) or 0.0

    def noted(row: dict[str, Any]) -> dict[str, Any]:
        """The odds count from the model's threshold. Else the scorer's own threshold, 1, could take answers away."""
        key, doubt = as_text(row["id"], "An id"), row["no_answer_score"]
        files[ANSWERS][key] = row["answer"] or ""
        files[NULL_ODDS][key] = ODDS_WITHOUT_TEXT if doubt is None else doubt - threshold
        return row

    for inputs, path in zip(parts.values(), paths, strict=False):
        rows = inputs.rows(runner, batch_size, is_submission := task.layout == "glue")
        inputs.write(path, map(noted, rows) if task.name in SCORER_FILES else rows, is_submission)
    for path in paths[len(parts) :] if PartialState().is_main_process else ():
        with replacing(path) as draft:  # In ASCII, since the scorer reads with the machine's own encoding.
            draft.write_text(json.dumps(files[path.name], indent=2) + "\n", encoding="ascii")
    return list(map(str, paths))
