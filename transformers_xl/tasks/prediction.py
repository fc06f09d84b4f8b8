"""The `predict` job, and GLUE's submission files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from accelerate import PartialState

from ..reading.files import format_of
from ..reading.readers import READERS, Example, read_plain_lines, read_rows
from ..reading.tables import write_table
from ..reading.task_data import TaskData
from ..runs.loading import load_config
from .catalogue import Task, task_named
from .formats import TaskFormat
from .models import model_labels, task_of, trained_format, with_columns
from .runner import predict_examples, warn_if_cut

SHOWN_INPUTS = ("id", "text", "text_pair", "question", "words")
SUBMITTED_BY_NAME = ("mnli", "qnli", "rte")
STSB_RANGE = (0.0, 5.0)


def predict(
    model: str | Path,
    file: str | Path | None = None,
    *,
    task: str | None = None,
    data_dir: str | Path | None = None,
    output_file: str | Path | None = None,
    output_dir: str | Path | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    max_length: int | None = None,
    doc_stride: int | None = None,
    long_documents: bool | None = None,
    batch_size: int = 16,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Predict for each row of a file, or for a task's test set, whose files then go to `output_dir`."""
    config = load_config(model)
    job = with_columns(task_named(task) if task else task_of(config), text_column, text_pair_column, None, config)
    if file is None and (output_dir is None or not (task or data_dir)):
        raise ValueError("Pass --file, or --task and --output-dir to predict a benchmark's test set.")
    if file is None:
        parts = TaskData(job, Path(data_dir) if data_dir else None).parts("test")
    else:
        parts = {"": _read(job, Path(file))}
    to_folder = file is None or (output_dir and not output_file)
    targets = [_test_file(job, part, Path(str(output_dir))) for part in parts] if to_folder else [output_file]
    for target in targets:
        if target and Path(target).exists() and not overwrite:
            raise FileExistsError(f"{target} exists. Pass --overwrite to replace it.")
    form = trained_format(model, config, job, max_length, doc_stride, long_documents)
    if to_folder:
        written = write_test_predictions(form, parts, batch_size, Path(str(output_dir)))
        return {"examples": sum(map(len, parts.values())), "files": written}

    rows, cut = _predictions(form, parts[""], batch_size)
    report = {"examples": len(rows), "truncated": cut}
    if output_file is None:
        return report | {"predictions": rows}
    if PartialState().is_main_process:
        if task and job.layout == "glue" and Path(output_file).suffix == ".tsv":
            _write_submission(form, parts[""], rows, Path(output_file))
        else:
            write_table(Path(output_file), rows)
    return report | {"output_file": str(output_file)}


def _read(task: Task, path: Path) -> list[Example]:
    kind = format_of(path)
    if task.kind == "tagging" and kind in (".txt", ".csv", ".jsonl", ".json", ".parquet"):
        rows = read_plain_lines(path) if kind == ".txt" else read_rows(task, path, labelled=False)
        examples = [{"words": row["text"].split()} for row in rows]
    elif kind == ".txt" and task.kind in ("classification", "regression") and len(task.texts) == 1:
        examples = read_plain_lines(path)
    else:
        examples = READERS[task.layout](task, path, labelled=False)
    if not examples:
        raise ValueError(f"{path} holds no examples.")
    return examples


def _predictions(form: TaskFormat, examples: Sequence[Example], batch_size: int) -> tuple[list[dict[str, Any]], int]:
    """Each example's inputs with its prediction, and the number of examples that were cut."""
    unlabelled = [{name: value for name, value in example.items() if name != "answers"} for example in examples]
    predicted = predict_examples(form, unlabelled, batch_size)
    warn_if_cut(predicted.cut, len(examples), form)
    shown = [name for name in SHOWN_INPUTS if name in examples[0] and (name, form.task.kind) != ("text", "choice")]
    rows = [
        {name: example[name] for name in shown} | {name: value for name, value in row.items() if name != "best_span"}
        for example, row in zip(examples, predicted.rows, strict=True)
    ]
    return rows, predicted.cut


def write_test_predictions(
    form: TaskFormat, parts: Mapping[str, Sequence[Example]], batch_size: int, folder: Path
) -> list[str]:
    """Write a file for each part, and return their paths."""
    task, paths = form.task, []
    for part, examples in parts.items():
        rows, _ = _predictions(form, examples, batch_size)
        paths.append(_test_file(task, part, folder))
        if not PartialState().is_main_process:
            continue
        if task.layout == "glue":
            _write_submission(form, examples, rows, paths[-1])
        else:
            write_table(paths[-1], rows)
    return list(map(str, paths))


def _test_file(task: Task, part: str, folder: Path) -> Path:
    """GLUE's files are named as its server wants them. Other tasks get JSON Lines."""
    suffix = ("-mm" if part else "-m") if task.name == "mnli" else ""
    return folder / (f"{task.folder}{suffix}.tsv" if task.layout == "glue" else f"{task.name}.jsonl")


def _write_submission(
    form: TaskFormat, examples: Sequence[Example], rows: Sequence[Mapping[str, Any]], path: Path
) -> None:
    task, config = form.task, form.model.config
    official = dict(zip((name for _, name in sorted(config.id2label.items())), model_labels(config, task), strict=True))

    def submitted(label: Any) -> str:
        if task.kind == "regression":
            return f"{min(max(label, STSB_RANGE[0]), STSB_RANGE[1]):.3f}"
        return official[label] if task.name in SUBMITTED_BY_NAME else str(task.labels.index(official[label]))

    lines = ["index\tprediction"]
    for number, (example, row) in enumerate(zip(examples, rows, strict=True)):
        index = example.get("index", "")
        lines.append(f"{index if index.isdecimal() else number}\t{submitted(row['label'])}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
