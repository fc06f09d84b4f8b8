"""The list of tasks: one for each kind, on the user's own data, and the benchmarks."""

import re
from typing import Any

from .kinds.answering import Answering
from .kinds.base import Task
from .kinds.choice import Choice
from .kinds.classification import Classification
from .kinds.multi_label import MultiLabel
from .kinds.regression import Regression
from .kinds.tagging import Tagging


def _recipe(batch: int, per_device: int, learning_rate: float, epochs: float, warmup: float = 0.1) -> dict[str, Any]:
    """The paper gives steps. As epochs of the whole data set, they also suit a part of it."""
    sizes = {"per_device_train_batch_size": per_device, "gradient_accumulation_steps": batch // per_device}
    schedule = {"learning_rate": learning_rate, "num_train_epochs": epochs, "warmup_steps": warmup}
    return sizes | schedule | {"adam_epsilon": 1e-6}


def _files(pattern: str) -> dict[str, list[str]]:
    return {split: [pattern.format(short)] for split, short in (("train",) * 2, ("validation", "dev"), ("test",) * 2)}


def _glue(name: str, folder: str, labels: tuple[str, ...], *texts: tuple[str, ...], **others: Any) -> Task[Any]:
    others = {"texts": texts or (("sentence",),), "training": _USUAL, "files": _files("{}.tsv"), **others}
    kind, hub = Classification if labels else Regression, {"path": "nyu-mll/glue", "name": name}
    return kind(name, layout="glue", hub=hub, folder=folder, labels=labels, max_length=128, **others)


def _squad(name: str, metric: str, version: str, **others: Any) -> Answering:
    files = _files(f"{{}}-v{version}.json")
    files["train"].append("train-v2.0.json")  # Version 1.1 is its answerable part.
    others |= {"layer_decay": 0.75, "training": _recipe(48, 8, 3e-5, 2.9, 0.125)}
    return Answering(name, metric, "squad", {"path": f"rajpurkar/{name}"}, files=files, **others)


_USUAL, _LARGE, _LONG = _recipe(32, 32, 2e-5, 3), _recipe(128, 32, 2e-5, 3.26), _recipe(32, 8, 2e-5, 3)
_PAIR, _ENTAILS = (("sentence1",), ("sentence2",)), ("entailment", "not_entailment")
_MNLI_FILES = _files("{}_matched.tsv") | {"train": ["train.tsv"]}
_MNLI_FILES |= {"validation_mismatched": ["dev_mismatched.tsv"], "test_mismatched": ["test_mismatched.tsv"]}
_WNUT = {"path": "leondz/wnut_17", "revision": "refs/convert/parquet"}
"""Its main branch is a loading script, which datasets does not run."""

_ALL: tuple[Task[Any], ...] = (
    Classification("classification", training=_LONG),
    MultiLabel("multi-label", "micro_f1", training=_LONG),
    Regression("regression", "pearson", training=_LONG),
    Tagging("token-classification", "f1", "conll", training=_USUAL),
    Choice("multiple-choice", training=_recipe(32, 2, 2e-5, 3)),
    _glue(
        *("cola", "CoLA", ("unacceptable", "acceptable")),
        metric="matthews_correlation",
        unnamed_columns=("source", "label", "the author's mark", "text"),
    ),
    _glue("sst2", "SST-2", ("negative", "positive")),
    _glue(
        *("mrpc", "MRPC", ("not_equivalent", "equivalent"), ("sentence1", "#1 String"), ("sentence2", "#2 String")),
        metric="f1",
        label_column="Quality",
    ),
    _glue("stsb", "STS-B", (), *_PAIR, metric="pearson", label_column="score", training=_recipe(32, 32, 5e-5, 6.68)),
    _glue(
        *("qqp", "QQP", ("not_duplicate", "duplicate"), ("question1",), ("question2",)),
        metric="f1",
        label_column="is_duplicate",
        training=_LARGE,
    ),
    _glue(
        *("mnli", "MNLI", ("entailment", "neutral", "contradiction")),
        *(("premise", "sentence1"), ("hypothesis", "sentence2")),
        label_column="gold_label",
        files=_MNLI_FILES,
        training=_LARGE,
    ),
    _glue("qnli", "QNLI", _ENTAILS, ("question",), ("sentence",)),
    _glue("rte", "RTE", _ENTAILS, *_PAIR),
    _glue("wnli", "WNLI", _ENTAILS[::-1], *_PAIR),
    _squad("squad", "f1", "1.1"),
    _squad("squad_v2", "best_f1", "2.0", may_abstain=True),
    Choice(
        "race",
        layout="race",
        hub={"path": "ehovy/race", "name": "all"},
        files=_files("{}"),
        training=_recipe(32, 2, 2e-5, 4.37),
    ),
    Tagging("wnut17", "f1", "conll", _WNUT, max_length=128, training=_USUAL),
    Classification(
        "imdb",
        layout="imdb",
        hub={"path": "stanfordnlp/imdb"},
        files={"train": ["train"], "validation": ["test"], "test": ["test"]},
        labels=("neg", "pos"),
        training=_recipe(32, 8, 2e-5, 5.12, 0.125),
    ),
)
TASKS = {task.name: task for task in _ALL}
ALIASES = {"squad1": "squad", "squad11": "squad", "squadv1": "squad", "squad2": "squad_v2", "squad20": "squad_v2"}
ALIASES |= {"wnut": "wnut17", "ner": "token-classification", "multilabelclassification": "multi-label"}


def task_named(name: str) -> Task[Any]:
    """Case and punctuation do not matter: `SST-2` is `sst2`."""

    def plain(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    known = {plain(name): name for name in TASKS} | ALIASES
    if plain(name) not in known:
        raise ValueError(f"There is no task {name!r}. Choose from: {', '.join(TASKS)}.")
    return TASKS[known[plain(name)]]
