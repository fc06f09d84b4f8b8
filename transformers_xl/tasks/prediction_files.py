"""Writing predictions: as a table, and in the forms that GLUE's server and SQuAD's scorer read."""

import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import starmap
from pathlib import Path
from typing import Any, cast

from accelerate import PartialState

from ..reading.writing import write_table
from ..saving import replacing
from .catalogue import Task
from .formats.answering import AnsweringFormat
from .formats.base import TaskFormat
from .inputs import Inputs

SUBMITTED_BY_NAME = ("mnli", "qnli", "rte")
STSB_RANGE = (0.0, 5.0)
ANSWERS, NULL_ODDS = "predictions.json", "null_odds.json"
SCORER_FILES = {"squad": (ANSWERS,), "squad_v2": (ANSWERS, NULL_ODDS)}
ODDS_WITHOUT_TEXT = 1e6


def files_in_folder(task: Task, parts: Iterable[str], folder: Path) -> list[Path]:
    """All that `write_test_predictions` writes."""
    names = [*(_table_name(task, part) for part in parts), *SCORER_FILES.get(task.name, ())]
    return [folder / name for name in names]


def _table_name(task: Task, part: str) -> str:
    """GLUE's files are named as its server wants them. Other tasks get JSON Lines."""
    if task.layout != "glue":
        return f"{task.name}{'-' * bool(part)}{part}.jsonl"
    return f"{task.folder}{('-mm' if part else '-m') * (task.name == 'mnli')}.tsv"


def check_ids(parts: Mapping[str, Inputs]) -> None:
    """The scorer's files hold one answer for each id."""
    seen = set()
    for example in (row for own in parts.values() if own.task.name in SCORER_FILES for row in own.examples()):
        if example["id"] in seen:
            raise ValueError(
                f"{example['place']} repeats the id {example['id']!r}, and {ANSWERS} has one answer for each id. "
                "Make the ids unique, or rename their column."
            )
        seen.add(example["id"])


def write_test_predictions(form: TaskFormat, parts: Mapping[str, Inputs], batch_size: int, folder: Path) -> list[str]:
    """Write a table for each part, and the scorer's files for questions. Returns their paths."""
    task = form.task
    files: dict[str, dict[str, Any]] = {ANSWERS: {}, NULL_ODDS: {}}
    for part, inputs in parts.items():
        path = folder / _table_name(task, part)
        if task.name in SCORER_FILES:
            _write(path, _noting_answers(inputs, cast(AnsweringFormat, form), batch_size, files), types=inputs.types)
        else:
            write_rows(inputs, form, batch_size, path, is_submission=task.layout == "glue")
    for name in SCORER_FILES.get(task.name, ()) if PartialState().is_main_process else ():
        with replacing(folder / name) as draft:  # In ASCII, since the scorer reads with the machine's own encoding.
            draft.write_text(json.dumps(files[name], indent=2) + "\n", encoding="ascii")
    return list(map(str, files_in_folder(task, parts, folder)))


def _noting_answers(
    inputs: Inputs, form: AnsweringFormat, batch_size: int, files: Mapping[str, dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    """The odds count from the model's threshold. Else the scorer's own threshold, 1, could take answers away."""
    for example, prediction in inputs.predicted(form, batch_size):
        doubt = prediction["no_answer_score"]
        files[ANSWERS][example["id"]] = prediction["answer"] or ""
        files[NULL_ODDS][example["id"]] = ODDS_WITHOUT_TEXT if doubt is None else doubt - form.threshold
        yield inputs.row(example, prediction)


def write_rows(inputs: Inputs, form: TaskFormat, batch_size: int, path: Path, is_submission: bool) -> None:
    if is_submission:
        _write(path, _submitted(inputs, form, batch_size), quoted=False)
    else:
        _write(path, starmap(inputs.row, inputs.predicted(form, batch_size)), types=inputs.types)


def _write(path: Path, rows: Iterable[dict[str, Any]], **options: Any) -> None:
    if PartialState().is_main_process:
        write_table(path, rows, **options)
    else:  # Its share of each chunk is needed.
        deque(rows, maxlen=0)


def _submitted(inputs: Inputs, form: TaskFormat, batch_size: int) -> Iterator[dict[str, Any]]:
    task = inputs.task
    for number, (example, prediction) in enumerate(inputs.predicted(form, batch_size, blanks=False)):
        index, label = str(example.get("index")), prediction["label"]
        if task.kind == "regression":
            label = f"{min(max(label, STSB_RANGE[0]), STSB_RANGE[1]):.3f}"
        elif task.name not in SUBMITTED_BY_NAME:
            label = task.labels.index(label)
        yield {"index": index if index.isdecimal() else number, "prediction": label}
