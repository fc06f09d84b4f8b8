"""The benchmarks' official metrics, as `evaluate.Metric`s that need no network."""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from typing import Any

import datasets
import evaluate
import numpy as np
from datasets import List, Value
from numpy.typing import NDArray

_NOT_COUNTED = re.compile(r"\b(a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class _LocalMetric(evaluate.Metric):  # type: ignore[misc]
    def __init__(self, config_name: str | None = None, **options: object) -> None:
        """Computes in memory.

        Args:
            config_name: The task, for a metric that serves several.
            options: Those of `evaluate.Metric`.
        """
        super().__init__(config_name, **{"keep_in_memory": True, **options})

    def _types(self) -> tuple[Any, Any]:
        """The features of a prediction and of a reference."""
        raise NotImplementedError

    def _info(self) -> Any:
        features = datasets.Features(dict(zip(("predictions", "references"), self._types(), strict=True)))
        return evaluate.MetricInfo(description=self.__doc__ or "", citation="", features=features)


class GlueMetric(_LocalMetric):
    """The metrics of the GLUE task `config_name`. Any other name gets accuracy, and `classification` macro F1 too.

    Args:
        config_name: A GLUE task, `classification` or `regression`.
        options: Those of `evaluate.Metric`.
    """

    def _types(self) -> tuple[Any, Any]:
        kind = "float64" if self.config_name in ("stsb", "regression") else "int64"
        return Value(kind), Value(kind)

    def _compute(self, predictions: Sequence[float], references: Sequence[float]) -> dict[str, float]:
        predicted, true = np.asarray(predictions), np.asarray(references)
        if self.config_name in ("stsb", "regression"):
            scores = {
                "pearson": _correlation(predicted, true),
                "spearmanr": _correlation(_ranks(predicted), _ranks(true)),
            }
            return scores if self.config_name == "stsb" else scores | {"mse": float(np.mean((predicted - true) ** 2))}
        scores = {"accuracy": float(np.mean(predicted == true))}
        if self.config_name == "cola":  # For two classes, Matthews' coefficient is Pearson's.
            return {"matthews_correlation": _correlation(predicted, true)} | scores
        if self.config_name in ("mrpc", "qqp"):
            return scores | {"f1": _class_f1(predicted == 1, true == 1)}
        if self.config_name == "classification":
            classes = np.union1d(predicted, true)
            return scores | {"macro_f1": float(np.mean([_class_f1(predicted == c, true == c) for c in classes]))}
        return scores


def _f1(shared: float, predicted: float, true: float) -> float:
    return float(2 * shared / (predicted + true)) if shared else 0.0


def _class_f1(predicted: NDArray[np.bool_], true: NDArray[np.bool_]) -> float:
    return _f1(int((predicted & true).sum()), int(predicted.sum()), int(true.sum()))


def _correlation(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Zero if either is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: NDArray[Any]) -> NDArray[Any]:
    """Equal values share their mean rank."""
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    ranks: NDArray[Any] = (sizes.cumsum() - (sizes - 1) / 2)[group]
    return ranks


def class_report(found: Set[tuple[Any, ...]], true: Set[tuple[Any, ...]], names: Sequence[str]) -> list[dict[str, Any]]:
    """Each class's scores. An item is its class's name, and then whatever says where it is."""
    right, predicted, support = (Counter(item[0] for item in items) for items in (found & true, found, true))
    return [
        {
            "label": name,
            "precision": right[name] / max(predicted[name], 1),
            "recall": right[name] / max(support[name], 1),
            "f1": _f1(right[name], predicted[name], support[name]),
            "support": support[name],
        }
        for name in names
    ]


def confusion_matrix(predicted: Sequence[int], true: Sequence[int], classes: int) -> list[list[int]]:
    """A row for each true class, and a column for each predicted one."""
    counts = Counter(zip(true, predicted, strict=True))
    return [[counts[row, column] for column in range(classes)] for row in range(classes)]


def multi_label_scores(
    predicted: Sequence[Sequence[str]], true: Sequence[Sequence[str]], names: Sequence[str]
) -> dict[str, Any]:
    """`accuracy` is the share of rows whose labels are all right."""
    found, wanted = ({(name, row) for row, own in enumerate(rows) for name in own} for rows in (predicted, true))
    report = class_report(found, wanted, names)
    return {
        "micro_f1": _f1(len(found & wanted), len(found), len(wanted)),
        "macro_f1": float(np.mean([row["f1"] for row in report])),
        "accuracy": 1 - len({row for _, row in found ^ wanted}) / len(true),
        "per_class": report,
    }


class EntityMetric(_LocalMetric):
    """Precision, recall and F1 of whole entities, counted from BIO tags as CoNLL's script counts them.

    Args:
        config_name: Not used.
        options: Those of `evaluate.Metric`.
    """

    def _types(self) -> tuple[Any, Any]:
        return List(Value("string")), List(Value("string"))

    def _compute(self, predictions: Sequence[list[str]], references: Sequence[list[str]]) -> dict[str, float]:
        found, true = (
            {(row, *entity) for row, tags in enumerate(rows) for entity in entities(tags)}
            for rows in (predictions, references)
        )
        right = len(found & true)
        matches = [a == b for pair in zip(predictions, references, strict=True) for a, b in zip(*pair, strict=True)]
        return {
            "f1": _f1(right, len(found), len(true)),
            "precision": right / max(len(found), 1),
            "recall": right / max(len(true), 1),
            "accuracy": float(np.mean(matches)),
        }


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """The type, first word and end of each entity. An `I-` tag that continues nothing begins one."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for position, tag in enumerate(tags):
        prefix, kind = tag.split("-", 1) if tag[1:2] == "-" else ("B", tag)
        if is_open and prefix in "IMEL" and found[-1][0] == kind:
            found[-1] = (kind, found[-1][1], position + 1)
        elif tag != "O":
            found.append((kind, position, position + 1))
        is_open = tag != "O" and prefix in "BIM"
    return found


class SquadMetric(_LocalMetric):
    """Exact match and F1 in percent, as SQuAD 2.0's official script gives them; it also serves for 1.1.

    A prediction has `id`, `prediction_text` and `no_answer_probability`, which may be any score that rises with the
    chance of "no answer". Above `no_answer_threshold` it counts as empty. If some questions have no answer, the best
    threshold is searched for as well.

    Args:
        config_name: Not used.
        options: Those of `evaluate.Metric`.
    """

    def _types(self) -> tuple[Any, Any]:
        prediction = {
            "id": Value("string"),
            "prediction_text": Value("string"),
            "no_answer_probability": Value("float64"),
        }
        return prediction, {
            "id": Value("string"),
            "answers": {"text": List(Value("string")), "answer_start": List(Value("int32"))},
        }

    def add_batch(self, *, predictions: Any = None, references: Any = None, **others: Any) -> None:
        """`no_answer_probability` may be left out, as in SQuAD 1.1's format.

        Args:
            predictions: Each with `id` and `prediction_text`.
            references: Each with `id` and `answers`.
            others: Passed on to `evaluate.Metric`.
        """
        complete = [{"no_answer_probability": 0.0, **prediction} for prediction in predictions]
        super().add_batch(predictions=complete, references=references, **others)

    def _compute(
        self,
        predictions: Sequence[Mapping[str, Any]],
        references: Sequence[Mapping[str, Any]],
        no_answer_threshold: float = 1.0,
    ) -> dict[str, float]:
        by_id = {prediction["id"]: prediction for prediction in predictions}
        ordered = [by_id[reference["id"]] for reference in references]
        golds = [reference["answers"]["text"] for reference in references]
        answerable = np.array([bool(texts) for texts in golds])
        doubt = np.array([prediction["no_answer_probability"] for prediction in ordered])
        answered = np.array(
            [answer_scores(p["prediction_text"], texts) for p, texts in zip(ordered, golds, strict=True)]
        )
        final = np.where((doubt > no_answer_threshold)[:, None], ~answerable[:, None], answered)

        scores: dict[str, float] = {}
        for prefix, chosen in (("", answerable | True), ("HasAns_", answerable), ("NoAns_", ~answerable)):
            if chosen.any():
                exact, f1 = (100 * final[chosen].mean(axis=0)).tolist()
                scores |= {f"{prefix}exact": exact, f"{prefix}f1": f1, f"{prefix}total": int(chosen.sum())}
        for name, column in zip(("exact", "f1"), answered.T, strict=True) if not answerable.all() else ():
            scores[f"best_{name}"], scores[f"best_{name}_thresh"] = _best_threshold(column, answerable, doubt)
        return scores


def _words(answer: str) -> list[str]:
    return _NOT_COUNTED.sub(" ", answer.lower().translate(_NO_PUNCTUATION)).split()


def answer_scores(prediction: str, golds: Sequence[str]) -> tuple[float, float]:
    """The best exact match and F1 of a prediction against any gold answer."""
    predicted, choices = _words(prediction), [words for words in map(_words, golds) if words]
    if not choices:
        return (float(not predicted),) * 2
    overlaps = [(Counter(predicted) & Counter(words)).total() for words in choices]
    f1 = max(_f1(shared, len(predicted), len(words)) for shared, words in zip(overlaps, choices, strict=True))
    return float(predicted in choices), f1


def _best_threshold(answered: NDArray[Any], answerable: NDArray[np.bool_], doubt: NDArray[Any]) -> tuple[float, float]:
    """Begin by answering nothing, and answer ever more doubtful questions. Equally doubtful ones go together."""
    levels, level_of = np.unique(doubt, return_inverse=True)
    gains = np.bincount(level_of, weights=answered - ~answerable)
    totals = (~answerable).sum() + np.concatenate([[0], gains.cumsum()])
    # Halfway to the next level, so that rounding on another machine moves no question across.
    thresholds = np.concatenate([[levels[0] - 1], (levels[:-1] + levels[1:]) / 2, [levels[-1] + 1]])
    best = int(totals.argmax())
    return float(100 * totals[best] / len(doubt)), float(thresholds[best])
