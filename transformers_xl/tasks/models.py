"""Fitting a model and its config to a task."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..modeling.xlnet.qa_heads import XLNetForQuestionAnswering, XLNetForQuestionAnsweringSimple
from ..runs.loading import load_tokenizer, load_trained
from .answering import AnsweringFormat
from .catalogue import TASKS, Task
from .formats import ChoiceFormat, ClassificationFormat, TaggingFormat, TaskFormat

FORMATS: dict[str, type[TaskFormat]] = {
    "classification": ClassificationFormat,
    "regression": ClassificationFormat,
    "choice": ChoiceFormat,
    "tagging": TaggingFormat,
    "answering": AnsweringFormat,
}
QA_HEADS = {"beam": XLNetForQuestionAnswering, "simple": XLNetForQuestionAnsweringSimple}
TASK_BY_HEAD = {"QuestionAnswering": "squad", "MultipleChoice": "race", "TokenClassification": "token-classification"}
MIN_LENGTH = 8


def remember(config: Any, task: Task, max_length: int, doc_stride: int | None) -> None:
    """Store how a new fine-tuning reads its inputs, in place of what an earlier one left."""
    inputs = {"max_length": max_length, "doc_stride": doc_stride, "texts": task.texts}
    config.finetuning = {"task": task.name, **inputs, "label_column": task.label_column}
    vars(config).pop("no_answer_threshold", None)


def remembered(config: Any) -> Mapping[str, Any]:
    """The task and the input settings that `finetune` stored in a config."""
    return getattr(config, "finetuning", None) or {}


def task_of(config: Any) -> Task:
    """The task that a model was fine-tuned on, or else the one that its head suits."""
    architecture = (config.architectures or [""])[0]
    by_head = [name for part, name in TASK_BY_HEAD.items() if part in architecture]
    name = by_head[0] if by_head else "regression" if config.num_labels == 1 else "classification"
    return TASKS[remembered(config).get("task", name)]


def with_columns(task: Task, text: str | None, text_pair: str | None, label: str | None, config: Any = None) -> Task:
    """A task with the user's column names, else those that the model was fine-tuned with, else the usual ones."""
    stored = remembered(config) if remembered(config).get("task") == task.name else {}
    texts = [
        tuple(dict.fromkeys([*names, usual]))
        for names, usual in zip(stored.get("texts", task.texts), ("text", "text_pair"), strict=False)
    ]
    texts[0] = (text,) if text else texts[0]
    texts[1:] = [(text_pair,)] if text_pair else texts[1:]
    return replace(task, texts=tuple(texts), label_column=label or stored.get("label_column", task.label_column))


def in_saved_order(names: list[str], config: Any) -> list[str]:
    """If a saved head has these classes in any order, it is kept, and so must keep its meaning."""
    saved = [str(name).casefold() for _, name in sorted(config.id2label.items())]
    if sorted(saved) != sorted(name.casefold() for name in names):
        return names
    return sorted(names, key=lambda name: saved.index(name.casefold()))


def set_labels(config: Any, task: Task, names: Sequence[str]) -> None:
    if task.kind in ("choice", "answering"):
        config.num_labels = 2
        return
    config.problem_type = None
    config.id2label = dict(enumerate(names or [task.label_column]))
    config.label2id = {name: index for index, name in config.id2label.items()}
    config.problem_type = {"classification": "single_label_classification", "regression": "regression"}.get(task.kind)


def model_labels(config: Any, task: Task) -> list[str]:
    """The names of a trained model's outputs. A benchmark's are matched by name if they can be, else by position."""
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    expected = 1 if task.kind == "regression" else len(task.labels)
    if (expected and len(names) != expected) or (task.kind == "classification" and len(names) < 2):
        raise ValueError(
            f"The model has {len(names)} outputs, and the task {task.name} needs {expected or '2 or more'}."
        )
    if task.labels:
        folded = [name.casefold() for name in names]
        return folded if set(folded) == set(task.labels) else list(task.labels)
    return [str(index) if name == f"LABEL_{index}" else name for index, name in enumerate(names)]


def read_in_segments(config: Any, task: Task, length: int) -> None:
    if task.kind not in ("classification", "regression") or not hasattr(config, "segment_len"):
        raise ValueError("--long-documents is for classification and regression with XLNet or Transformer-XL.")
    config.segment_len = length


def new_head(task: Task, config: Any, model_name: str | Path | None, qa_head: str | None) -> Any:
    """A model to fine-tune. A saved head is kept if it has the right shape."""
    head = FORMATS[task.kind].auto_class
    if task.kind == "answering" and config.model_type == "xlnet":
        saved = [name for name, cls in QA_HEADS.items() if cls.__name__ in (config.architectures or ())]
        choice = qa_head or (saved or ["beam"])[0]
        if choice not in QA_HEADS:
            raise ValueError(f"--qa-head must be one of {list(QA_HEADS)}, not {choice!r}.")
        if not saved:
            config.soft_answer_start = True  # The true start would give away whether there is an answer.
        config.architectures = [QA_HEADS[choice].__name__]
    elif qa_head not in (None, "simple"):
        raise ValueError("--qa-head beam is for XLNet on question answering.")
    if type(config) not in head._model_mapping:
        raise ValueError(f"A {config.model_type} model has no head for the task {task.name}.")
    if model_name is None:
        return head.from_config(config)
    model, info = head.from_pretrained(
        str(model_name), config=config, ignore_mismatched_sizes=True, output_loading_info=True
    )
    for name, *_ in info["mismatched_keys"]:
        if name.startswith(model.base_model_prefix + "."):
            raise ValueError(f"The config does not fit the saved tensor {name}.")
    return model


def make_format(task: Task, model: Any, tokenizer: Any, max_length: int, doc_stride: int | None) -> TaskFormat:
    if max_length < MIN_LENGTH:
        raise ValueError(f"The maximum length must be at least {MIN_LENGTH}, not {max_length}.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token, model.config.pad_token_id = tokenizer.eos_token, tokenizer.eos_token_id
    options = {"doc_stride": doc_stride} if task.kind == "answering" and doc_stride is not None else {}
    return FORMATS[task.kind](task, model, tokenizer, min(max_length, tokenizer.model_max_length), **options)


def trained_format(
    name: str | Path,
    config: Any,
    task: Task,
    max_length: int | None,
    doc_stride: int | None,
    long_documents: bool | None,
) -> TaskFormat:
    """Load a fine-tuned model, to read its inputs as it did in training unless told otherwise."""
    stored = remembered(config)
    max_length = stored.get("max_length", task.max_length) if max_length is None else max_length
    if long_documents or (long_documents is None and getattr(config, "segment_len", None) and stored):
        read_in_segments(config, task, max_length)
    elif long_documents is False and hasattr(config, "segment_len"):
        config.segment_len = None
    model = load_trained(FORMATS[task.kind].auto_class, name, config)
    doc_stride = stored.get("doc_stride") if doc_stride is None else doc_stride
    return make_format(task, model, load_tokenizer(name), max_length, doc_stride)
