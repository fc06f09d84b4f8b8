"""The scores that several kinds of task share. The `evaluate.Metric`s need no network."""

from collections import Counter
from collections.abc import Sequence, Set
from typing import Any

import datasets
import evaluate
import numpy as np
from datasets import Value
from numpy.typing import NDArray


class LocalMetric(evaluate.Metric):  # type: ignore[misc]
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


class GlueMetric(LocalMetric):
    """The metrics of the GLUE task `config_name`. Any other name gets accuracy, and `classification` macro F1 too."""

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


def f1_score(shared: float, predicted: float, true: float) -> float:
    return float(2 * shared / (predicted + true)) if shared else 0.0


def _class_f1(predicted: NDArray[np.bool_], true: NDArray[np.bool_]) -> float:
    return f1_score(int((predicted & true).sum()), int(predicted.sum()), int(true.sum()))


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
            "f1": f1_score(right[name], predicted[name], support[name]),
            "support": support[name],
        }
        for name in names
    ]


def ranking_scores(logits: NDArray[Any], is_true: NDArray[np.bool_]) -> dict[str, float]:
    """`roc_auc` and `average_precision`, each as the mean over the classes. Both inputs are [rows, classes].

    A class that is true in all rows or in none has no such scores, and is left out.
    """
    ranked = np.flatnonzero(is_true.any(axis=0) & ~is_true.all(axis=0))
    areas, precisions = [], []
    for column in ranked:
        _, right, chosen = _counts_by_threshold(logits[:, column], is_true[:, column])
        recall, false_rate = (np.append(0, counts / counts[-1]) for counts in (right, chosen - right))
        areas.append(np.diff(false_rate) @ (recall[1:] + recall[:-1]) / 2)
        precisions.append(np.diff(recall) @ (right / chosen))
    return {"roc_auc": float(np.mean(areas)), "average_precision": float(np.mean(precisions))} if areas else {}


def best_f1_threshold(logits: NDArray[Any], is_true: NDArray[np.bool_]) -> float:
    """The one logit threshold for all classes that gives the best micro F1."""
    levels, right, chosen = _counts_by_threshold(logits.ravel(), is_true.ravel())
    best = int((right / (chosen + right[-1])).argmax())
    # Halfway to the next level, so that rounding on another machine moves no row across.
    return (float(levels[best]) + float(levels[best + 1] if best + 1 < len(levels) else levels[best] - 1)) / 2


def _counts_by_threshold(scores: NDArray[Any], is_true: NDArray[np.bool_]) -> tuple[NDArray[Any], ...]:
    """Each distinct score from the highest down, and how many true rows and how many rows in all reach it."""
    levels, level_of, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    return -levels, np.bincount(level_of, weights=is_true).cumsum(), sizes.cumsum()
