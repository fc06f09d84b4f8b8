"""The `predict` job, and GLUE's submission files."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from accelerate import PartialState
from tqdm.auto import tqdm

from ..inference.batching import chunks
from ..reading.files import PathLike
from ..reading.findings import Example, Reading
from ..reading.readers import read_examples
from ..reading.tables import Source
from ..reading.task_data import TaskData
from ..reading.writing import check_target, plain, write_table
from ..runs.loading import load_config
from ..runs.precision import with_bf16
from ..runs.supported import refuse_unused
from .catalogue import Task, task_named
from .formats.base import Prediction, TaskFormat
from .models import model_labels, set_labels, task_of, trained_format, unused_options, with_columns
from .overview import say_what_was_read
from .runner import predict_examples, warn_if_cut

SHOWN_INPUTS = ("id", "text", "text_pair", "question", "words")
"""A row has these under their own names, whatever the file calls them."""
SUBMITTED_BY_NAME = ("mnli", "qnli", "rte")
STSB_RANGE = (0.0, 5.0)


@with_bf16
def predict(
    model: PathLike,
    file: PathLike | None = None,
    *,
    task: str | None = None,
    data_dir: PathLike | None = None,
    dataset_name: str | None = None,
    dataset_config_name: str | None = None,
    split: str = "test",
    output_file: PathLike | None = None,
    output_dir: PathLike | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    dialect: str | None = None,
    labels: list[str] | None = None,
    all_scores: bool = False,
    max_length: int | None = None,
    doc_stride: int | None = None,
    long_documents: bool | None = None,
    batch_size: int = 16,
    int8: bool = False,
    bf16: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Predict for each row of a file or a data set. Every row comes back, in order, with its columns.

    Columns and lengths that are not given are those that the model was fine-tuned with.

    Args:
        model: A model folder or Hub id.
        file: The rows to predict for.
        task: By default the model's own.
        data_dir: A benchmark in its original layout, in place of a file.
        dataset_name: A Hub data set, in place of a file.
        dataset_config_name: Its configuration.
        split: train, validation or test, of a benchmark or a data set.
        output_file: A .csv, .tsv, .jsonl, .json or .parquet file to write. Without it, all rows are returned.
        output_dir: Write a file for each part of the split here. GLUE's are ready to submit.
        text_column: The text's or words' column, by name or number from 1.
        text_pair_column: The column with a second text.
        header: Whether there is a header, if the file leaves that open.
        encoding: The text files' encoding, such as cp1252. By default UTF-8.
        dialect: A table's form: comma, semicolon, bar, tab or unquoted-tab.
        labels: The names of the model's outputs in order, if it has only ids.
        all_scores: Add `scores`, with the probability of every class.
        max_length: Tokens in an input, a window or a segment.
        doc_stride: Tokens that neighbouring windows share.
        long_documents: Read whole texts, in segments, with memory.
        batch_size: Rows at a time, or fewer if they have more than 512 tokens.
        int8: Multiply in 8-bit integers on the CPU. That is faster, and changes the results slightly.
        bf16: Multiply in bfloat16, on a processor or GPU that has instructions for it.
        overwrite: Replace an output file that exists.
    """
    options = dict(locals())
    config = load_config(model)
    job = task_named(task) if task else task_of(config)
    job = with_columns(job, text_column, text_pair_column, None, config, header=header, labels=labels)
    if not (file or dataset_name) and (output_dir is None or not (task or data_dir)):
        raise ValueError("Pass --file, --dataset-name, or --task and --output-dir to predict a benchmark's test set.")
    if all_scores and job.kind in ("regression", "answering"):
        raise ValueError(f"--all-scores needs classes, and the task {job.name} has none.")
    if file or dataset_name:
        refuse_unused("together with --output-file", output_dir=output_file and output_dir)
    else:
        refuse_unused("for a benchmark, whose files go to --output-dir", output_file=output_file)
    refuse_unused(f"on the task {job.name}", **unused_options(job, options))
    refuse_unused("on multiple choice, whose answers are letters", labels=labels if job.kind == "choice" else None)
    sources = TaskData(job, data_dir, {split: file}, dataset_name, dataset_config_name, encoding, dialect).sources(
        split
    )
    folder = Path(output_dir) if output_dir else None
    for target in [_test_file(job, part, folder) for part in sources] if folder else filter(None, [output_file]):
        check_target(Path(target), overwrite)
    parts = {part: Inputs(job, source, config.id2label.values()) for part, source in sources.items()}
    form = trained_format(model, config, job, max_length, doc_stride, long_documents, int8)
    form.all_scores = all_scores
    is_submission = job.layout == "glue" and bool(folder or (task and Path(output_file or "").suffix == ".tsv"))
    if job.has_classes and (labels or is_submission or (job.labels and config.id2label[0] == "LABEL_0")):
        set_labels(form.model.config, job, model_labels(config, job))
        if labels and list(job.classes) != form.names:
            raise ValueError(f"--labels cannot rename outputs that have names already: {', '.join(form.names)}.")
    if folder:
        written = write_test_predictions(form, parts, batch_size, folder)
        return {"examples": sum(inputs.count for inputs in parts.values()), "files": written}

    inputs = parts[""]
    if output_file is None:
        rows = list(map(plain, inputs.rows(form, batch_size)))
        columns = dict.fromkeys(chain.from_iterable(rows))
        return inputs.report() | {"predictions": [columns | row for row in rows]}
    inputs.write(form, batch_size, Path(output_file), is_submission)
    return inputs.report() | {"output_file": str(output_file)}


class Inputs:
    """Rows to predict for, of which only a chunk is ever in memory.

    They are read once at the start, so that a fault in the last row costs no time.
    """

    def __init__(self, task: Task, source: Source, known_labels: Collection[str]) -> None:
        self.task, self.source, self.known_labels = task, source, set(known_labels)
        self.reading, self.cut, self.blank = Reading(str(source)), 0, 0
        self.types: dict[str, Any] = {}
        """The Arrow types of the input's columns, under their names in the output."""
        self.count = sum(1 for _ in self._examples(self.reading))
        if not self.count:
            raise ValueError(f"{source} holds no examples.")

    def _examples(self, reading: Reading) -> Iterator[Example]:
        return read_examples(self.task, self.source, False, reading, self.known_labels)

    def report(self) -> dict[str, int]:
        return {"examples": self.count, "truncated": self.cut, "without_text": self.blank}

    def _predicted(self, form: TaskFormat, batch_size: int, blanks: bool) -> Iterator[tuple[Example, Prediction]]:
        say_what_was_read("Input", self.reading, self.count)
        examples = self._examples(Reading())
        with tqdm(total=self.count, desc="Rows", leave=False, disable=None) as bar:
            for chunk in chunks(examples, form.size_of):
                empty = [form.blank(example) if blanks else None for example in chunk]
                readable = [example for example, blank in zip(chunk, empty, strict=True) if blank is None]
                predicted = predict_examples(form, readable, batch_size)
                self.cut, self.blank = self.cut + predicted.cut, self.blank + len(chunk) - len(readable)
                rows = (row | {"truncated": cut} for row, cut in zip(predicted.rows, predicted.truncated, strict=True))
                for example, blank in zip(chunk, empty, strict=True):
                    yield example, next(rows) if blank is None else blank | {"truncated": False}
                bar.update(len(chunk))
        warn_if_cut(self.cut, self.count, form)

    def rows(self, form: TaskFormat, batch_size: int) -> Iterator[dict[str, Any]]:
        """Each row's columns and its prediction. A column whose name we need gets `input_` in front of it."""
        shown = [name for name in SHOWN_INPUTS if (name, self.task.kind) != ("text", "choice")]
        read = {"id", *self.reading.columns.values()}
        for example, prediction in self._predicted(form, batch_size, blanks=True):
            record = example.get("record", {})
            own = {name: example[name] for name in shown if name in example and not (name in record and name in read)}
            own |= {name: value for name, value in prediction.items() if name != "best_span"}
            names = {name: _free_name(name, own, record) for name in record}
            self.types.update((names[name], kind) for name, kind in self.reading.types.items())
            yield {names[name]: value for name, value in record.items()} | own

    def write(self, form: TaskFormat, batch_size: int, path: Path, is_submission: bool) -> None:
        rows = self._submitted(form, batch_size) if is_submission else self.rows(form, batch_size)
        if PartialState().is_main_process:
            write_table(path, rows, quoted=not is_submission, types=self.types)
        else:  # Its share of each chunk is needed.
            deque(rows, maxlen=0)

    def _submitted(self, form: TaskFormat, batch_size: int) -> Iterator[dict[str, Any]]:
        for number, (example, prediction) in enumerate(self._predicted(form, batch_size, blanks=False)):
            index, label = str(example.get("index")), prediction["label"]
            if self.task.kind == "regression":
                label = f"{min(max(label, STSB_RANGE[0]), STSB_RANGE[1]):.3f}"
            elif self.task.name not in SUBMITTED_BY_NAME:
                label = self.task.labels.index(label)
            yield {"index": index if index.isdecimal() else number, "prediction": label}


def _free_name(name: str, own: Collection[str], record: Collection[str]) -> str:
    free = name
    while free in own or (free != name and free in record):
        free = f"input_{free}"
    return free


def write_test_predictions(form: TaskFormat, parts: Mapping[str, Inputs], batch_size: int, folder: Path) -> list[str]:
    """Write a file for each part, and return their paths."""
    paths = [_test_file(form.task, part, folder) for part in parts]
    for inputs, path in zip(parts.values(), paths, strict=True):
        inputs.write(form, batch_size, path, is_submission=form.task.layout == "glue")
    return list(map(str, paths))


def _test_file(task: Task, part: str, folder: Path) -> Path:
    """GLUE's files are named as its server wants them. Other tasks get JSON Lines."""
    if task.layout != "glue":
        return folder / f"{task.name}{'-' * bool(part)}{part}.jsonl"
    return folder / f"{task.folder}{('-mm' if part else '-m') * (task.name == 'mnli')}.tsv"
