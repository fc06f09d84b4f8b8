"""Scores of how well a model ranks rows, whatever the threshold, and the threshold with the best F1."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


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
