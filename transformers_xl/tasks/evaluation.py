"""The `evaluate` job for a fine-tuned model."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase

from ..reading.files import PathLike
from ..reading.labels import with_label_ids
from ..reading.objects import Table
from ..reading.task_data import TaskData
from ..runs.precision import with_bf16
from ..runs.supported import refuse_unused
from .catalogue import task_named
from .loaded_models import config_of, takes_loaded_model
from .models import model_labels, set_labels, task_of, trained_format, unused_options, with_columns
from .overview import say_what_was_labelled
from .runner import score_parts


@with_bf16
@takes_loaded_model
def evaluate_task(
    model: PathLike | nn.Module,
    task: str | None = None,
    *,
    tokenizer: PathLike | PreTrainedTokenizerBase | None = None,
    data_dir: PathLike | None = None,
    file: Table | None = None,
    dataset_name: str | None = None,
    dataset_config_name: str | None = None,
    split: str = "validation",
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    dialect: str | None = None,
    labels: list[str] | None = None,
    label_separator: str | None = None,
    max_length: int | None = None,
    doc_stride: int | None = None,
    long_documents: bool | None = None,
    max_eval_samples: int | None = None,
    batch_size: int = 16,
    int8: bool = False,
    bf16: bool = False,
) -> dict[str, Any]:
    """A fine-tuned model's official metrics on a task's split, or on a file.

    Columns and lengths that are not given are those that the model was fine-tuned with.

    Args:
        model: A model folder or Hub id. In Python also a loaded model, which stays as it is.
        task: By default the model's own.
        tokenizer: By default the one that is saved with the model.
        data_dir: A benchmark in its own layout, in place of the Hub's.
        file: The data to score. In Python also a DataFrame, a Dataset or a list of rows.
        dataset_name: A Hub data set, in place of a file.
        dataset_config_name: Its configuration.
        split: train, validation or test.
        text_column: The text's or words' column, by name or number from 1.
        text_pair_column: The column with a second text.
        label_column: The column with the label or the tags. For multi-label, repeat it to name a 0/1 column for
            each class.
        header: Whether there is a header, if the file leaves that open.
        encoding: The text files' encoding, such as cp1252. By default UTF-8.
        dialect: A table's form: comma, semicolon, bar, tab or unquoted-tab.
        labels: All classes, in the order of their ids. They name a file's or a model's ids.
        label_separator: What parts the labels in a cell. By default a comma, semicolon or bar.
        max_length: Tokens in an input, a window or a segment.
        doc_stride: Tokens that neighbouring windows share.
        long_documents: Read whole texts, in segments, with memory.
        max_eval_samples: Use only the first N examples.
        batch_size: Rows at a time, or fewer if they have more than 512 tokens.
        int8: Multiply in 8-bit integers on the CPU. That is faster, and changes the results slightly.
        bf16: Multiply in bfloat16, on a processor or GPU that has instructions for it.
    """
    options = dict(locals())
    if not isinstance(task, str | None):
        raise ValueError("The second argument is the task's name. Pass the data as file=.")
    config = config_of(model)
    job = task_named(task) if task else task_of(config)
    columns = (text_column, text_pair_column, label_column)
    job = with_columns(job, *columns, config, header=header, labels=labels, separator=label_separator)
    refuse_unused(f"on the task {job.name}", **unused_options(job, options))
    data = TaskData(job, data_dir, {split: file}, dataset_name, dataset_config_name, encoding, dialect, {split: "file"})
    if data.has_secret_labels(split):
        raise ValueError("GLUE's test labels are secret. `predict` writes the file to submit.")
    readings = data.read(split, max_eval_samples)
    form = trained_format(model, config, job, max_length, doc_stride, long_documents, int8, tokenizer)
    names = model_labels(config, job)
    if job.has_classes:
        set_labels(form.model.config, job, names)
    parts = {part: with_label_ids(job, reading, names) for part, reading in readings.items()}
    for part, examples in parts.items():
        say_what_was_labelled("Data", readings[part], examples, form)
    return score_parts(form, parts, batch_size) | {"skipped": sum(own.total("skipped") for own in readings.values())}
