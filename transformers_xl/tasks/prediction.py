"""The `predict` job."""

from itertools import chain
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase

from ..reading.files import PathLike
from ..reading.objects import Table
from ..reading.task_data import TaskData, is_given
from ..reading.writing import check_target, plain
from ..runs.precision import with_bf16
from ..runs.supported import refuse_unused
from .catalogue import task_named
from .inputs import Inputs
from .loaded_models import config_of, takes_loaded_model
from .models import model_labels, set_labels, task_of, trained_format, unused_options, with_columns
from .prediction_files import check_ids, files_in_folder, write_rows, write_test_predictions


@with_bf16
@takes_loaded_model
def predict(
    model: PathLike | nn.Module,
    file: Table | None = None,
    *,
    task: str | None = None,
    tokenizer: PathLike | PreTrainedTokenizerBase | None = None,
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
        model: A model folder or Hub id. In Python also a loaded model, which stays as it is.
        file: The rows to predict for. In Python also a DataFrame, a Dataset, or a list of rows or of texts.
        task: By default the model's own.
        tokenizer: By default the one that is saved with the model.
        data_dir: A benchmark in its original layout, in place of a file.
        dataset_name: A Hub data set, in place of a file.
        dataset_config_name: Its configuration.
        split: train, validation or test, of a benchmark or a data set.
        output_file: A .csv, .tsv, .jsonl, .json or .parquet file to write. Without it, all rows are returned.
        output_dir: Write a file for each part of the split here, and GLUE's or SQuAD's official files.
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
    config = config_of(model)
    job = task_named(task) if task else task_of(config)
    job = with_columns(job, text_column, text_pair_column, None, config, header=header, labels=labels)
    has_own_rows = is_given(file) or bool(dataset_name)
    if not has_own_rows and (output_dir is None or not (task or data_dir)):
        raise ValueError("Pass --file, --dataset-name, or --task and --output-dir to predict a benchmark's test set.")
    if all_scores and job.kind in ("regression", "answering"):
        raise ValueError(f"--all-scores needs classes, and the task {job.name} has none.")
    if has_own_rows:
        refuse_unused("together with --output-file", output_dir=output_file and output_dir)
    else:
        refuse_unused("for a benchmark, whose files go to --output-dir", output_file=output_file)
    refuse_unused(f"on the task {job.name}", **unused_options(job, options))
    refuse_unused("on multiple choice, whose answers are letters", labels=labels if job.kind == "choice" else None)
    data = TaskData(job, data_dir, {split: file}, dataset_name, dataset_config_name, encoding, dialect, {split: "file"})
    sources, folder = data.sources(split), Path(output_dir) if output_dir else None
    for target in files_in_folder(job, sources, folder) if folder else filter(None, [output_file]):
        check_target(Path(target), overwrite)
    parts = {part: Inputs(job, source, config.id2label.values()) for part, source in sources.items()}
    if folder:
        check_ids(parts)
    form = trained_format(model, config, job, max_length, doc_stride, long_documents, int8, tokenizer)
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
        rows = [plain(inputs.row(*found)) for found in inputs.predicted(form, batch_size)]
        columns = dict.fromkeys(chain.from_iterable(rows))
        return inputs.report() | {"predictions": [columns | row for row in rows]}
    write_rows(inputs, form, batch_size, Path(output_file), is_submission)
    return inputs.report() | {"output_file": str(output_file)}
