"""Fitting a task to a job's options, and a model's config to a task."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from ..modeling.config import RecurrentConfig
from ..options.declaring import Options
from ..tokenization.base import NO_LENGTH_LIMIT
from ..tokenization.tokenization_xlnet import XLNetTokenizer
from .catalogue import TASKS, task_named
from .kinds.base import MAX_LABELS, Task
from .options import LengthOptions

KIND_OPTIONS = {name for task in TASKS.values() for name in task.options}
POOLINGS = ("max", "mean")
SMOOTH = "smooth"
"""How a run pools while it trains, if it is to choose one of the `POOLINGS`."""
REMEMBERED_COLUMNS = ("texts", "label_column", "flag_columns", "classes", "label_separator")


def remembered(config: PreTrainedConfig | None) -> Mapping[str, Any]:
    """The task and the input settings that `finetune` stored in a config."""
    return getattr(config, "finetuning", None) or {}


def has_task_head(config: PreTrainedConfig) -> bool:
    """False for a language model, and for a model without a head."""
    return any(task.head in (config.architectures or [""])[0] for task in TASKS.values())


def task_for(options: Options, name: str | None, config: Any = None) -> Task[Any]:
    """The task of this name, or else the model's. Options that it would ignore are refused.

    It reads files as the options say, else as the model was fine-tuned to, else in the usual way.
    """
    task, given = task_named(name) if name else _task_of(config), vars(options)
    options.refuse(f"on the task {task.name}", *KIND_OPTIONS.difference(task.options))
    stored = remembered(config) if remembered(config).get("task") == task.name else {}
    usual = [[*task.texts[0] * ("text_pair_column" not in task.options), "text"], ["text_pair"]]
    known = zip(stored.get("texts", task.texts), usual, strict=False)
    texts = [tuple(dict.fromkeys([*own, *more])) for own, more in known]
    for position, option in enumerate(("text_column", "text_pair_column")):
        if names := _column_names(given.get(option)):
            texts[position : position + 1] = [names]
    columns = _column_names(given.get("label_column"))
    labels = given.get("labels")
    separator = given.get("label_separator")
    task = replace(
        task,
        texts=tuple(texts),
        label_column=columns[0] if columns else stored.get("label_column", task.label_column),
        flag_columns=tuple(columns * (len(columns) > 1) if columns else stored.get("flag_columns", ())),
        classes=_listed_classes(task, labels) if labels else tuple(stored.get("classes", ())),
        label_separator=separator or stored.get("label_separator"),
    )
    if task.flag_columns and ("label_separator" not in task.options or separator or len(set(columns)) < len(columns)):
        raise ValueError("Several --label-column need --task multi-label, different names and no --label-separator.")
    if task.flag_columns and len(task.classes) not in (0, len(task.flag_columns)):
        raise ValueError("With several --label-column, --labels must give one name for each.")
    return task


def _task_of(config: PreTrainedConfig) -> Task[Any]:
    """The task that a model was fine-tuned on, or else the one that its head suits.

    Another program may have given the model a new head since, and left our note in its config.
    """
    architecture = (config.architectures or [""])[0]
    suited = TASKS[max(TASKS.values(), key=lambda task: (task.head in architecture, task.suits(config))).usual_task]
    stored = TASKS[remembered(config).get("task", suited.name)]
    return stored if type(stored) is type(suited) and len(stored.labels) in (0, config.num_labels) else suited


def _column_names(given: object) -> tuple[str, ...]:
    return tuple(
        str(name) for name in (given if isinstance(given, (list, tuple)) else [given]) if name not in (None, "")
    )


def _listed_classes(task: Task[Any], labels: Sequence[str]) -> tuple[str, ...]:
    """One word may list them all, with commas."""
    words = [labels] if isinstance(labels, str) else labels
    names = tuple(str(name).strip() for name in (words[0].split(",") if len(words) == 1 else words))
    if len(names) > MAX_LABELS:
        raise ValueError(f"--labels names {len(names):,} classes, and the limit is {MAX_LABELS:,}.")
    if len(set(names)) < max(len(names), 2) or not all(names):
        raise ValueError(f"--labels needs two or more different names, not {list(names)}.")
    if task.labels and set(names) != set(task.labels):
        raise ValueError(f"--labels must be those of the task {task.name}, in any order: {', '.join(task.labels)}.")
    return names


def saved_names(config: Any) -> list[str]:
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def _in_saved_order(task: Task[Any], names: list[str], config: PreTrainedConfig) -> list[str]:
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


def _set_labels(config: Any, task: Task[Any], names: Sequence[str]) -> None:
    config.problem_type = None
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in config.id2label.items()}
    config.problem_type = task.problem_type


def name_outputs(config: PreTrainedConfig, task: Task[Any]) -> None:
    """Give a trained model's outputs their own names, or else the user's, the benchmark's, or their ids."""
    names = saved_names(config)
    has_ids = all(name in (f"LABEL_{index}", str(index)) for index, name in enumerate(names))
    listed = task.classes if (has_ids and task.has_classes) or task.labels else ()
    expected = 1 if task.problem_type == "regression" else len(task.labels or listed)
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
        _set_labels(config, task, matched if is_sure or not listed else listed)
    elif task.has_classes:
        _set_labels(config, task, listed or [str(index) if has_ids else name for index, name in enumerate(names)])


def passage_len(config: PreTrainedConfig) -> int | None:
    """The length of its segments or windows, if the model reads whole documents."""
    return getattr(config, "segment_len", None) or getattr(config, "window_len", None)


def choose_reading(
    config: PreTrainedConfig, tokenizer: Any, task: Task[Any], options: LengthOptions, trains: bool
) -> int:
    """Set how a long text is read, and return the tokens in an input, a segment or a window.

    A model that reads whole documents goes on doing so, in the same way, unless told otherwise.
    """
    before = passage_len(config) if "long_documents" in task.options else None
    usual = before or (None if trains else remembered(config).get("max_length"))
    longest = remembered(config).get("longest_input", tokenizer.model_max_length)
    length: int = min(usual or task.max_length, longest) if options.max_length is None else options.max_length
    has_memory = vars(config).pop("window_len", None) is None and isinstance(config, RecurrentConfig)
    if isinstance(config, RecurrentConfig):
        config.segment_len = None
    if before if options.long_documents is None else options.long_documents:
        setattr(config, "segment_len" if has_memory else "window_len", length)
        if options.pooling or trains or not before:
            config.segment_pooling = _pooling(task, options.pooling, trains)
    else:
        options.refuse("without --long-documents", "pooling")
    if has_memory and config.model_type == "xlnet" and config.segment_len and not before:
        is_special = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        config.repeated_tokens = [is_special.index(0), is_special[::-1].index(0)] if is_special[0] else None
    return length


def _pooling(task: Task[Any], asked: str | None, trains: bool) -> str:
    """Fine-tuning may replace it by the better one."""
    if asked not in (None, *POOLINGS):
        raise ValueError(f"--pooling must be {' or '.join(POOLINGS)}, not {asked!r}.")
    is_about_presence = task.problem_type == "multi_label_classification"
    return asked or ("max" if is_about_presence or (trains and task.has_classes) else "mean")


def prepare_config(
    config: PreTrainedConfig, tokenizer: Any, task: Task[Any], names: list[str], options: Any, source: Any, share: float
) -> None:
    """Set up a new fine-tuning, and store how it reads its inputs in place of what an earlier one left.

    Plain transformers will then read a text as training did. `source` is the config that training starts from, if any.
    """
    if task.has_classes or task.problem_type:
        _set_labels(config, task, _in_saved_order(task, names, config) or [task.label_column])
    else:
        config.num_labels = 2
    length = choose_reading(config, tokenizer, task, options, trains=True)
    longest = remembered(source).get("longest_input")
    lengths = {"max_length": length, "doc_stride": options.doc_stride, "validation_split": share}
    config.finetuning = {"task": task.name, **lengths, **{name: getattr(task, name) for name in REMEMBERED_COLUMNS}}
    if passage_len(config):
        chooses = "pooling" in task.options and not options.pooling
        config.finetuning["training_pooling"] = SMOOTH if chooses else config.segment_pooling
    longest = config.finetuning["longest_input"] = longest or tokenizer.model_max_length
    tokenizer.model_max_length = NO_LENGTH_LIMIT if getattr(config, "segment_len", None) else min(length, longest)
    for other in TASKS.values():
        vars(config).pop(other.threshold_field, None)
    keeps_head = source is not None and any("For" in name for name in source.architectures or ())
    task.configure(config, tokenizer, source if keeps_head else None, options)
    if config.model_type != "xlnet":
        return
    config.use_mems_eval = False  # Its pipelines take `mems` for a batch, and crash on more rows than layers.
    if not keeps_head and isinstance(tokenizer, XLNetTokenizer):  # XLNet was pretrained with segment ids.
        tokenizer.model_input_names = list(XLNetTokenizer.model_input_names)
    if not keeps_head:
        config.uses_segment_ids = "token_type_ids" in tokenizer.model_input_names
    # transformers pools the last position, and its question-answering scripts read the order from the padding side.
    pads_right = config.question_first if "qa_head" in task.options else config.summary_type == "first"
    side = "right" if pads_right else "left"
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = side
