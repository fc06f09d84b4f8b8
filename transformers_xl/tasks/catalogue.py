"""One small description for each task."""

import re
from dataclasses import dataclass, field
from typing import Any

WHOLE_TEXT_KINDS = ("classification", "multi-label", "regression")


@dataclass(frozen=True)
class Task:
    name: str
    kind: str
    """classification, multi-label, regression, choice, tagging or answering: the head, and what an example is."""
    metric: str
    """The score that picks the best checkpoint."""
    layout: str = "table"
    """How `--data-dir` is laid out."""
    hub: tuple[str, str | None] | None = None
    folder: str = ""
    """Its folder in GLUE's download, and the name of its submission file."""
    texts: tuple[tuple[str, ...], ...] = (("text", "sentence"),)
    """The names that each text's column may have. The Hub's comes first."""
    label_column: str = "label"
    labels: tuple[str, ...] = ()
    """In the order of their ids on the Hub."""
    max_length: int = 128
    layer_decay: float = 1.0
    training: dict[str, Any] = field(default_factory=dict)
    classes: tuple[str, ...] = ()
    """The user's names for the class ids. This and the next three say how their files are written."""
    header: bool | None = None
    label_separator: str | None = None
    flag_columns: tuple[str, ...] = ()
    """In place of `label_column`: for each class, the column that holds 0 or 1."""

    @property
    def has_classes(self) -> bool:
        return self.kind in ("classification", "multi-label", "tagging")

    @property
    def label_columns(self) -> tuple[str, ...]:
        """The names that the label's column may have."""
        if self.layout == "glue":
            return self.label_column, "label"
        return _USUAL_LABELS.get(self.kind, ("label",)) if self.label_column == "label" else (self.label_column,)


_USUAL_LABELS = {
    "multi-label": ("label", "labels", "tags"),
    "tagging": ("label", "ner_tags", "tags", "labels", "tag", "entities", "spans"),
    "choice": ("answer", "label"),
}
_PASSAGE = (("article", "context", "passage", "paragraph", "story"),)
_WORDS = (("tokens", "text", "words", "sentence"),)


def _recipe(batch: int, per_device: int, learning_rate: float, epochs: float, warmup: float = 0.1) -> dict[str, Any]:
    """The paper gives steps. As epochs of the whole data set, they also suit a part of it."""
    sizes = {"per_device_train_batch_size": per_device, "gradient_accumulation_steps": batch // per_device}
    return sizes | {
        "learning_rate": learning_rate,
        "num_train_epochs": epochs,
        "warmup_steps": warmup,
        "adam_epsilon": 1e-6,
    }


_USUAL, _LARGE = _recipe(32, 32, 2e-5, 3), _recipe(128, 32, 2e-5, 3.26)
_PAIR = (("sentence1",), ("sentence2",))
_ENTAILS = ("entailment", "not_entailment")


def _glue(name: str, folder: str, labels: tuple[str, ...], metric: str = "accuracy", **others: Any) -> Task:
    others = {"texts": (("sentence",),), "training": _USUAL, **others}
    kind = "classification" if labels else "regression"
    return Task(name, kind, metric, "glue", ("nyu-mll/glue", name), folder, labels=labels, **others)


def _squad(name: str) -> Task:
    recipe = _recipe(48, 8, 3e-5, 2.9, 0.125)
    return Task(
        name,
        "answering",
        "f1" if name == "squad" else "best_f1",
        "squad",
        (f"rajpurkar/{name}", None),
        max_length=512,
        layer_decay=0.75,
        training=recipe,
    )


_ALL = (
    _glue("cola", "CoLA", ("unacceptable", "acceptable"), "matthews_correlation"),
    _glue("sst2", "SST-2", ("negative", "positive")),
    _glue(
        "mrpc",
        "MRPC",
        ("not_equivalent", "equivalent"),
        "f1",
        label_column="Quality",
        texts=(("sentence1", "#1 String"), ("sentence2", "#2 String")),
    ),
    _glue("stsb", "STS-B", (), "pearson", texts=_PAIR, label_column="score", training=_recipe(32, 32, 5e-5, 6.68)),
    _glue(
        "qqp",
        "QQP",
        ("not_duplicate", "duplicate"),
        "f1",
        texts=(("question1",), ("question2",)),
        label_column="is_duplicate",
        training=_LARGE,
    ),
    _glue(
        "mnli",
        "MNLI",
        ("entailment", "neutral", "contradiction"),
        label_column="gold_label",
        texts=(("premise", "sentence1"), ("hypothesis", "sentence2")),
        training=_LARGE,
    ),
    _glue("qnli", "QNLI", _ENTAILS, texts=(("question",), ("sentence",))),
    _glue("rte", "RTE", _ENTAILS, texts=_PAIR),
    _glue("wnli", "WNLI", _ENTAILS[::-1], texts=_PAIR),
    _squad("squad"),
    _squad("squad_v2"),
    Task(
        "race",
        "choice",
        "accuracy",
        "race",
        ("ehovy/race", "all"),
        texts=_PASSAGE,
        max_length=512,
        training=_recipe(32, 2, 2e-5, 4.37),
    ),
    Task("wnut17", "tagging", "f1", "conll", ("leondz/wnut_17", None), texts=_WORDS, training=_USUAL),
    Task(
        "imdb",
        "classification",
        "accuracy",
        "imdb",
        ("stanfordnlp/imdb", None),
        labels=("neg", "pos"),
        max_length=512,
        training=_recipe(32, 8, 2e-5, 5.12, 0.125),
    ),
    Task("classification", "classification", "accuracy", max_length=512, training=_recipe(32, 8, 2e-5, 3)),
    Task("multi-label", "multi-label", "micro_f1", max_length=512, training=_recipe(32, 8, 2e-5, 3)),
    Task("regression", "regression", "pearson", max_length=512, training=_recipe(32, 8, 2e-5, 3)),
    Task("multiple-choice", "choice", "accuracy", texts=_PASSAGE, max_length=512, training=_recipe(32, 2, 2e-5, 3)),
    Task("token-classification", "tagging", "f1", "conll", texts=_WORDS, max_length=512, training=_USUAL),
)
TASKS = {task.name: task for task in _ALL}
ALIASES = {"squad1": "squad", "squad11": "squad", "squadv1": "squad", "squad2": "squad_v2", "squad20": "squad_v2"}
ALIASES |= {"wnut": "wnut17", "ner": "token-classification", "multilabelclassification": "multi-label"}


def task_named(name: str) -> Task:
    """Case and punctuation do not matter: `SST-2` is `sst2`."""

    def plain(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    known = {plain(task.name): task.name for task in _ALL} | ALIASES
    if plain(name) not in known:
        raise ValueError(f"There is no task {name!r}. Choose from: {', '.join(TASKS)}.")
    return TASKS[known[plain(name)]]
