"""The `evaluate` and `predict` jobs, for a fine-tuned model."""

from dataclasses import KW_ONLY, dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated

from ..loading.loaded_models import config_of, takes_loaded_model
from ..loading.precision import with_bf16
from ..options.declaring import PathLike, Results, Table, job
from ..options.shared import Split
from ..tables.writing import check_target, plain
from .configuring import name_outputs, saved_names, task_for
from .options import LabelOptions, TaskName, TrainedModelOptions
from .predictions import Inputs, check_ids, files_in_folder, write_folder
from .runner import trained_runner
from .splits import TaskData

File = Annotated[Table | None, "The rows. In Python also a DataFrame, a Dataset, or a list of rows or of texts."]


@dataclass
class EvaluateOptions(TrainedModelOptions, LabelOptions):
    task: TaskName = None
    _: KW_ONLY
    file: File = None
    split: Split = "validation"


@job(EvaluateOptions)
@with_bf16
@takes_loaded_model
def evaluate_task(options: EvaluateOptions) -> Results:
    """A fine-tuned model's official metrics on a task's split, or on a file.

    Columns and lengths that are not given are those that the model was fine-tuned with.
    """
    if not isinstance(options.task, str | None):
        raise ValueError("The second argument is the task's name. Pass the data as file=.")
    config = config_of(options.model)
    task = task_for(options, options.task, config)
    data = TaskData(task, options, {options.split: options.file}, "file")
    if data.has_secret_labels(options.split):
        raise ValueError("GLUE's test labels are secret. `predict` writes the file to submit.")
    parts = data.read(options.split, options.max_eval_samples)
    runner = trained_runner(options.model, config, task, options, options.int8, options.tokenizer)
    name_outputs(runner.model.config, task)
    scores = runner.score({name: runner.introduce("Data", part) for name, part in parts.items()}, options.batch_size)
    return scores | {"skipped": sum(part.report.total("skipped") for part in parts.values())}


@dataclass
class PredictOptions(TrainedModelOptions):
    file: File = None
    _: KW_ONLY
    task: TaskName = None
    split: Split = "test"
    output_file: Annotated[
        PathLike | None, "A .csv, .tsv, .jsonl, .json or .parquet file to write. Without it, all rows are returned."
    ] = None
    output_dir: Annotated[PathLike | None, "Write each part of the split here, and GLUE's or SQuAD's own files."] = None
    all_scores: Annotated[bool, "Add `scores`, with the probability of every class."] = False
    overwrite: Annotated[bool, "Replace an output file that exists."] = False


@job(PredictOptions)
@with_bf16
@takes_loaded_model
def predict(options: PredictOptions) -> Results:
    """Predict for each row of a file or a data set. Every row comes back, in order, with its columns.

    Columns and lengths that are not given are those that the model was fine-tuned with.
    """
    config, batch_size = config_of(options.model), options.batch_size
    task = task_for(options, options.task, config)
    data = TaskData(task, options, {options.split: options.file}, "file")
    folder, file = (Path(path) if path else None for path in (options.output_dir, options.output_file))
    if not (data.given or options.dataset_name):
        if folder is None or not (options.task or options.data_dir):
            raise ValueError("Pass --file, --dataset-name, or --task and --output-dir for a benchmark's test set.")
        options.refuse("for a benchmark, whose files go to --output-dir", "output_file")
    if file:
        options.refuse("together with --output-file", "output_dir")
    if not task.has_classes:
        options.refuse(f"on predictions for the task {task.name}", "labels")
    sources = data.sources(options.split)
    for target in files_in_folder(task, sources, folder) if folder else filter(None, [file]):
        check_target(target, options.overwrite)
    parts = {name: Inputs(task, source, saved_names(config)) for name, source in sources.items()}
    if folder:
        check_ids(parts)
    runner = trained_runner(options.model, config, task, options, options.int8, options.tokenizer)
    runner.all_scores = options.all_scores
    for inputs in parts.values():
        inputs.check_unknown(runner)
    is_submission = task.layout == "glue" and bool(folder or (options.task and file and file.suffix == ".tsv"))
    if task.has_classes and (options.labels or is_submission or (task.labels and config.id2label[0] == "LABEL_0")):
        name_outputs(runner.model.config, task)
        if options.labels and list(task.classes) != (names := saved_names(runner.model.config)):
            raise ValueError(f"--labels cannot rename outputs that have names already: {', '.join(names)}.")

    if folder:
        written = write_folder(runner, parts, batch_size, folder)
        return {"examples": sum(inputs.count for inputs in parts.values()), "files": written}
    if file:
        parts[""].write(file, parts[""].rows(runner, batch_size, is_submission), is_submission)
        return parts[""].totals | {"output_file": str(options.output_file)}
    rows = list(map(plain, parts[""].rows(runner, batch_size)))
    columns = dict.fromkeys(chain.from_iterable(rows))
    return parts[""].totals | {"predictions": [columns | row for row in rows]}
