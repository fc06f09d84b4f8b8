"""Fitting a model and its config to a task."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from ..inference.quantization import quantize
from ..modeling.xlnet.qa_heads import XLNetForQuestionAnswering, XLNetForQuestionAnsweringSimple
from ..reading.labels import MAX_LABELS
from ..runs.loading import load_for_training, load_trained
from ..tokenization.base import NO_LENGTH_LIMIT
from ..tokenization.tokenization_xlnet import XLNetTokenizer
from .catalogue import TASKS, WHOLE_TEXT_KINDS, Task
from .formats.answering import AnsweringFormat, reads_question_first
from .formats.base import TaskFormat
from .formats.tagging import TaggingFormat
from .formats.texts import ChoiceFormat, ClassificationFormat, MultiLabelFormat, RegressionFormat
from .loaded_models import tokenizer_for

FORMATS: dict[str, type[TaskFormat]] = {
    "classification": ClassificationFormat,
    "multi-label": MultiLabelFormat,
    "regression": RegressionFormat,
    "choice": ChoiceFormat,
    "tagging": TaggingFormat,
    "answering": AnsweringFormat,
}
PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multi-label": "multi_label_classification",
    "regression": "regression",
}
QA_HEADS = {"beam": XLNetForQuestionAnswering, "simple": XLNetForQuestionAnsweringSimple}
TASK_BY_HEAD = {"QuestionAnswering": "squad", "MultipleChoice": "race", "TokenClassification": "token-classification"}
MIN_LENGTH = 8
KINDS_THAT_USE = {
    "text_column": (*WHOLE_TEXT_KINDS, "tagging", "choice"),
    "label_column": (*WHOLE_TEXT_KINDS, "tagging", "choice"),
    "text_pair_column": WHOLE_TEXT_KINDS,
    "label_separator": ("multi-label",),
    "doc_stride": ("tagging", "answering"),
    "qa_head": ("answering",),
    "tune_threshold": ("multi-label",),
}


def remember(config: PreTrainedConfig, task: Task, **settings: object) -> None:
    """Store how a new fine-tuning reads its inputs, in place of what an earlier one left."""
    names = ("texts", "label_column", "flag_columns", "classes", "label_separator")
    columns = {name: getattr(task, name) for name in names}
    config.finetuning = {"task": task.name, **settings, **columns}
    for name in ("no_answer_threshold", "multi_label_threshold"):
        vars(config).pop(name, None)


def remembered(config: PreTrainedConfig | None) -> Mapping[str, Any]:
    """The task and the input settings that `finetune` stored in a config."""
    return getattr(config, "finetuning", None) or {}


def has_task_head(config: PreTrainedConfig) -> bool:
    """False for a language model, and for a model without a head."""
    return any(head in (config.architectures or [""])[0] for head in (*TASK_BY_HEAD, "SequenceClassification"))


def task_of(config: PreTrainedConfig) -> Task:
    """The task that a model was fine-tuned on, or else the one that its head suits.

    Another program may have given the model a new head since, and left our note in its config.
    """
    architecture = (config.architectures or [""])[0]
    by_head = [name for part, name in TASK_BY_HEAD.items() if part in architecture]
    by_problem = "multi-label" if config.problem_type == PROBLEM_TYPES["multi-label"] else "classification"
    suited = TASKS[by_head[0] if by_head else "regression" if config.num_labels == 1 else by_problem]
    stored = TASKS[remembered(config).get("task", suited.name)]
    return stored if stored.kind == suited.kind and len(stored.labels) in (0, config.num_labels) else suited


def with_columns(
    task: Task,
    text: str | None,
    text_pair: str | None,
    label: str | Sequence[str] | None,
    config: Any = None,
    *,
    header: bool | None = None,
    labels: Sequence[str] | None = None,
    separator: str | None = None,
) -> Task:
    """A task that reads files as the user says, else as the model was fine-tuned to, else in the usual way."""
    stored = remembered(config) if remembered(config).get("task") == task.name else {}
    usual = [[*task.texts[0] * (task.kind in ("tagging", "choice")), "text"], ["text_pair"]]
    texts = [
        tuple(dict.fromkeys([*own, *more])) for own, more in zip(stored.get("texts", task.texts), usual, strict=False)
    ]
    texts[0] = (str(text),) if text not in (None, "") else texts[0]
    texts[1:] = [(str(text_pair),)] if text_pair not in (None, "") else texts[1:]
    given = [str(name) for name in (label if isinstance(label, (list, tuple)) else [label]) if name not in (None, "")]
    task = replace(
        task,
        texts=tuple(texts),
        label_column=given[0] if given else stored.get("label_column", task.label_column),
        flag_columns=tuple(given * (len(given) > 1) if given else stored.get("flag_columns", ())),
        classes=_listed_classes(task, labels) if labels else tuple(stored.get("classes", ())),
        header=header,
        label_separator=separator or stored.get("label_separator"),
    )
    if task.flag_columns:
        if task.kind != "multi-label" or separator or len(set(given)) < len(given):
            raise ValueError(
                "Several --label-column need --task multi-label, different names and no --label-separator."
            )
        if len(task.classes) not in (0, len(task.flag_columns)):
            raise ValueError("With several --label-column, --labels must give one name for each.")
    return task


def _listed_classes(task: Task, labels: Sequence[str]) -> tuple[str, ...]:
    """One word may list them all, with commas."""
    words = [labels] if isinstance(labels, str) else labels
    names = tuple(str(name).strip() for name in (words[0].split(",") if len(words) == 1 else words))
    if not task.has_classes and task.kind != "choice":
        raise ValueError(f"--labels names classes, and the task {task.name} has none.")
    if len(names) > MAX_LABELS:
        raise ValueError(f"--labels names {len(names):,} classes, and the limit is {MAX_LABELS:,}.")
    if len(set(names)) < max(len(names), 2) or not all(names):
        raise ValueError(f"--labels needs two or more different names, not {list(names)}.")
    if task.labels and set(names) != set(task.labels):
        raise ValueError(f"--labels must be those of the task {task.name}, in any order: {', '.join(task.labels)}.")
    return names


def saved_names(config: Any) -> list[str]:
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def in_saved_order(task: Task, names: list[str], config: PreTrainedConfig) -> list[str]:
    """If a saved head has these classes in any order, it is kept, and so must keep its meaning."""
    if config.num_labels == len(task.labels) and not task.classes:
        return _benchmark_names(saved_names(config), task.labels)[0]
    for spell in (str, str.casefold):
        saved, by_spelling = list(map(spell, saved_names(config))), {spell(name): name for name in names}
        if len(saved) == len(names) and sorted(saved) == sorted(by_spelling):
            return [by_spelling[name] for name in saved]
    return names


def _benchmark_names(saved: Sequence[str], labels: Sequence[str]) -> tuple[list[str], bool]:
    """The benchmark's label for each output, and whether names settle that. The others take the Hub's order."""

    def alike(*pair: str) -> bool:
        short, long = sorted((re.sub(r"[\W_]", "", name.casefold()) for name in pair), key=len)
        return len(short) >= 3 and long.startswith(short)

    found = [next((label for label in labels if alike(name, label)), None) for name in saved]
    found = [label if found.count(label) == 1 else None for label in found]
    others = (label for label in labels if label not in found)
    return [label or next(others) for label in found], found.count(None) <= 1


def set_labels(config: Any, task: Task, names: Sequence[str]) -> None:
    if task.kind in ("choice", "answering"):
        config.num_labels = 2
        return
    config.problem_type = None
    config.id2label = dict(enumerate(names or [task.label_column]))
    config.label2id = {name: index for index, name in config.id2label.items()}
    config.problem_type = PROBLEM_TYPES.get(task.kind)


def model_labels(config: PreTrainedConfig, task: Task) -> list[str]:
    """The names of a trained model's outputs: its own, or else the user's, the benchmark's, or their ids."""
    names = saved_names(config)
    has_ids = all(name in (f"LABEL_{index}", str(index)) for index, name in enumerate(names))
    listed = task.classes if (has_ids and task.has_classes) or task.labels else ()
    expected = 1 if task.kind == "regression" else len(task.labels or listed)
    if (expected and len(names) != expected) or (task.has_classes and len(names) < 2):
        asker = "--labels" if listed else f"the task {task.name}"
        raise ValueError(f"The model has {len(names)} outputs, and {asker} needs {expected or '2 or more'}.")
    if task.labels:
        matched, is_sure = _benchmark_names(names, task.labels)
        if not (is_sure or listed or (has_ids and task.name != "mnli")):  # Only MNLI's ids have two orders in use.
            authors = " XLNet's authors trained contradiction,entailment,neutral." * (task.name == "mnli")
            raise ValueError(
                f"The model's outputs ({', '.join(names)}) are not named after the labels of {task.name}. Give their "
                f"order with --labels. transformers' run_glue.py trains {','.join(task.labels)}.{authors}"
            )
        return matched if is_sure or not listed else list(listed)
    return list(listed) or [str(index) if has_ids else name for index, name in enumerate(names)]


def choose_length(config: PreTrainedConfig, task: Task, max_length: int | None, long_documents: bool | None) -> int:
    """The tokens in an input or a segment. A model that reads in segments goes on doing so, unless told otherwise."""
    segment_len = getattr(config, "segment_len", None) if task.kind in WHOLE_TEXT_KINDS else None
    length: int = (segment_len or task.max_length) if max_length is None else max_length
    if long_documents or (long_documents is None and segment_len):
        if task.kind not in WHOLE_TEXT_KINDS or not hasattr(config, "segment_len"):
            raise ValueError("--long-documents is for classification and regression with XLNet or Transformer-XL.")
        config.segment_len = length
    elif hasattr(config, "segment_len"):
        config.segment_len = None
    return length


def new_head(task: Task, config: PreTrainedConfig, model_name: str | Path | None, qa_head: str | None) -> Any:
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
    return load_for_training(head, model_name, config, new_head=True)


def unused_options(task: Task, options: Mapping[str, object]) -> dict[str, object]:
    """Those of a job's `options` that mean nothing for this task."""
    return {name: options.get(name) for name, kinds in KINDS_THAT_USE.items() if task.kind not in kinds}


def check_max_length(form: TaskFormat, asked: int | None) -> None:
    if asked is not None and asked > form.max_length:
        raise ValueError(f"--max-length is {asked}, but this model reads at most {form.max_length} tokens.")


def make_format(task: Task, model: Any, tokenizer: Any, max_length: int, doc_stride: int | None) -> TaskFormat:
    if max_length < MIN_LENGTH:
        raise ValueError(f"The maximum length must be at least {MIN_LENGTH}, not {max_length}.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token, model.config.pad_token_id = tokenizer.eos_token, tokenizer.eos_token_id
    stride = TaskFormat.doc_stride if doc_stride is None else doc_stride
    if stride < 0:
        raise ValueError(f"doc_stride must be at least 0, not {stride}.")
    if hasattr(model.config, "summary_skips_padding") and task.kind not in ("tagging", "answering"):
        model.config.summary_skips_padding = True  # Each row gets the answer that it would get alone.
    limit = remembered(model.config).get("longest_input", tokenizer.model_max_length)
    return FORMATS[task.kind](task, model, tokenizer, min(max_length, limit), stride)


def fit_to_plain_transformers(
    task: Task, config: PreTrainedConfig, tokenizer: Any, source: PreTrainedConfig | None
) -> None:
    """Set up a new fine-tuning, so that plain transformers will read a text as training did.

    Args:
        source: The config of the model that training starts from, if any.
    """
    stored = config.finetuning
    stored["longest_input"] = remembered(source).get("longest_input", tokenizer.model_max_length)
    is_cut = getattr(config, "segment_len", None) is None
    tokenizer.model_max_length = min(stored["max_length"] if is_cut else NO_LENGTH_LIMIT, stored["longest_input"])
    if config.model_type != "xlnet":
        return
    config.use_mems_eval = False  # Its pipelines take `mems` for a batch, and crash on more rows than layers.
    keeps_head = source is not None and any("For" in name for name in source.architectures or ())
    if not keeps_head and isinstance(tokenizer, XLNetTokenizer):  # XLNet was pretrained with segment ids.
        tokenizer.model_input_names = list(XLNetTokenizer.model_input_names)
    if task.kind == "answering":
        config.question_first = keeps_head and reads_question_first(source, tokenizer)
    # transformers pools the last position, and its question-answering scripts read the order from the padding side.
    side = "right" if task.kind == "answering" and config.question_first else "left"
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = side


def trained_format(
    model: Any,
    config: PreTrainedConfig,
    task: Task,
    max_length: int | None,
    doc_stride: int | None,
    long_documents: bool | None,
    int8: bool,
    tokenizer: Any = None,
) -> TaskFormat:
    """A fine-tuned model, by its name or loaded, which reads its inputs as it did in training unless told otherwise."""
    stored, asked = remembered(config), max_length
    if asked is None and not getattr(config, "segment_len", None):
        max_length = stored.get("max_length")
    max_length = choose_length(config, task, max_length, long_documents)
    auto_class = FORMATS[task.kind].auto_class
    if not isinstance(model, PreTrainedModel):
        loaded = load_trained(auto_class, model, config, int8=int8)
    elif auto_class.__name__.removeprefix("AutoModel") in (config.architectures or [""])[0]:
        loaded = quantize(model) if int8 else model
    else:
        raise ValueError(f"A {type(model).__name__} has no head for the task {task.name}.")
    tokenizer = tokenizer_for(model, tokenizer)
    doc_stride = stored.get("doc_stride") if doc_stride is None else doc_stride
    form = make_format(task, loaded, tokenizer, max_length, doc_stride)
    check_max_length(form, asked)
    return form
