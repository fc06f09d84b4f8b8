"""Ranking scores, and the class that they are for."""

import numpy as np
import pandas as pd
import pytest
from helpers import cli_error, run_cli, saved_with_tokenizer
from sklearn import metrics

import transformers_xl as xl
from transformers_xl.tasks.kinds.metrics import best_f1_threshold, ranking_scores

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


def expected(true, scores):
    return {
        "roc_auc": metrics.roc_auc_score(true, scores),
        "average_precision": metrics.average_precision_score(true, scores),
    }


@pytest.mark.parametrize("levels", [1, 3, 1000])
def test_ranking_agrees_with_scikit_learn_also_with_ties(levels):
    random = np.random.default_rng(levels)
    true = random.random((60, 4)) < 0.3
    scores = (random.integers(levels, size=true.shape) + true * (levels // 3)).astype(np.float32)
    assert ranking_scores(scores, true) == pytest.approx(expected(true, scores))
    best = max(
        metrics.f1_score(true, scores >= level, average="micro") for level in np.unique(scores)[:: levels // 99 + 1]
    )
    assert metrics.f1_score(true, scores > best_f1_threshold(scores, true), average="micro") >= best
    true[:, 0], true[:, 1] = True, False
    assert ranking_scores(scores, true) == pytest.approx(expected(true[:, 2:], scores[:, 2:]))
    assert ranking_scores(scores[:, :2], true[:, :2]) == {}


@pytest.mark.parametrize("names", [["negative", "positive"], ["positive", "negative"]])
def test_two_classes_are_ranked_by_the_rarer_one_or_the_benchmark_s(names, capsys):
    model = saved_with_tokenizer(xl.XLNetForSequenceClassification, "model", id2label=dict(enumerate(names)))
    frame = pd.read_csv("valid.csv").replace({"label": {"coal": "negative", "other": "positive"}})
    frame.to_csv("a.csv")
    scores = pd.DataFrame(row["scores"] for row in xl.predict(model, frame, all_scores=True)["predictions"])
    for task, positive in (([], "negative"), (["--task", "sst2"], "positive")):
        results = run_cli(capsys, "evaluate", "--model", model, "--file", "a.csv", *task)
        wanted = expected(frame.label == positive, scores[positive])
        assert {name: results[name] for name in wanted} == pytest.approx(wanted)
    assert "roc_auc" not in xl.evaluate_task(model, file=frame[frame.label == "positive"])
    assert "not go with a fine-tuned model" in cli_error(capsys, "evaluate", "--model", model, "--mem-len", 4)
