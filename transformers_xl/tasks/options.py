"""The options that the jobs on tasks share."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from torch import nn
from transformers import PreTrainedTokenizerBase

from ..options.declaring import Options, PathLike
from ..options.shared import BatchSize, DatasetOptions, FileOptions, PrecisionOptions

TaskName = Annotated[str | None, "By default the model's own."]


@dataclass(kw_only=True)
class ColumnOptions(FileOptions):
    text_column: Annotated[str | int | None, "The text's or words' column, by name or number from 1."] = None
    text_pair_column: Annotated[str | int | None, "The column with a second text."] = None


@dataclass(kw_only=True)
class LabelOptions(Options):
    label_column: Annotated[
        str | int | Sequence[str] | None,
        "The column with the label or the tags. For multi-label, repeat it to name a 0/1 column for each class.",
    ] = None
    label_separator: Annotated[str | None, "What parts the labels in a cell. By default , ; | or a line break."] = None
    max_eval_samples: Annotated[int | None, "Score only the first N examples."] = None


@dataclass(kw_only=True)
class LengthOptions(Options):
    max_length: Annotated[int | None, "Tokens in an input, a window or a segment."] = None
    doc_stride: Annotated[int | None, "Tokens that neighbouring windows share."] = None
    long_documents: Annotated[bool | None, "Read whole texts. By default, if the model was fine-tuned to."] = None
    pooling: Annotated[
        str | None,
        "For long documents, max or mean. Max suits one deciding sentence, and mean a label spread over the text. "
        "By default fine-tuning chooses, and the model keeps that choice.",
    ] = None


@dataclass(kw_only=True)
class DataOptions(ColumnOptions, DatasetOptions, LengthOptions):
    data_dir: Annotated[PathLike | None, "A benchmark in its own layout, in place of the Hub's."] = None
    labels: Annotated[
        list[str] | None, "All classes, in the order of their ids. They name a file's or model's ids."
    ] = None


@dataclass
class TrainedModelOptions(DataOptions, PrecisionOptions):
    model: Annotated[PathLike | nn.Module, "A model folder or Hub id. In Python also a loaded model, left as it is."]
    _: KW_ONLY
    tokenizer: Annotated[PathLike | PreTrainedTokenizerBase | None, "By default the one saved with the model."] = None
    batch_size: BatchSize = 16
