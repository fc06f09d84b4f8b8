"""The metrics against the official scripts, scikit-learn and SciPy."""

import json

import numpy as np
import pytest
from helpers import shared
from scipy import stats
from sklearn import metrics
from task_files import data_of

import transformers_xl as xl

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


@pytest.mark.parametrize("name", ["v1.1-bert-ensemble", "v2.0-bert-single", "v2.0-bidaf-elmo"])
def test_squad_scores_are_the_official_ones(name):
    examples = data_of("squad" if "1.1" in name else "squad_v2", shared("squad")).read("validation")[""].examples
    predictions, official = (
        json.loads(shared(f"squad/predictions/{name}{end}.json").read_text()) for end in ("", ".scores")
    )
    scores = xl.SquadMetric().compute(
        predictions=[{"id": key, "prediction_text": text} for key, text in predictions.items()],
        references=[
            {"id": example.id, "answers": {"text": example.labels, "answer_start": example.starts}}
            for example in examples
        ],
    )
    assert {key: scores[key] for key in official} == pytest.approx(official, abs=1e-9)


def test_the_threshold_search_finds_the_best_that_any_threshold_gives():
    random = np.random.default_rng(0)
    golds = [[["red wheel"], []][choice] for choice in random.integers(2, size=40)]
    given = {
        "references": [
            {"id": str(i), "answers": {"text": gold, "answer_start": [0] * len(gold)}} for i, gold in enumerate(golds)
        ],
        "predictions": [
            {
                "id": str(i),
                "prediction_text": random.choice(["red", "red wheel", "x"]),
                "no_answer_probability": float(random.integers(6) - 2 * len(gold)),
            }
            for i, gold in enumerate(golds)
        ],
    }
    found = xl.SquadMetric().compute(**given)
    by_threshold = [
        xl.SquadMetric().compute(**given, no_answer_threshold=t)["f1"] for t in (found["best_f1_thresh"], *range(-3, 7))
    ]
    assert found["best_f1"] == pytest.approx(by_threshold[0]) == pytest.approx(max(by_threshold))


@pytest.mark.parametrize("seed", range(3))
def test_glue_metrics_agree_with_scikit_learn_and_scipy(seed):
    random = np.random.default_rng(seed)
    predicted, true = random.integers(2, size=(2, 50))
    predicted *= bool(seed)  # A model that always gives one class.
    graded, target = random.integers(9, size=(2, 50)) / 2

    def ours(task, predictions=predicted, references=true):
        return xl.GlueMetric(task).compute(predictions=predictions, references=references)

    assert ours("cola")["matthews_correlation"] == pytest.approx(metrics.matthews_corrcoef(true, predicted))
    assert ours("mrpc") == pytest.approx(
        {"accuracy": metrics.accuracy_score(true, predicted), "f1": metrics.f1_score(true, predicted)}
    )
    assert ours("classification")["macro_f1"] == pytest.approx(metrics.f1_score(true, predicted, average="macro"))
    expected = {"pearson": stats.pearsonr(graded, target)[0], "spearmanr": stats.spearmanr(graded, target)[0]}
    assert ours("stsb", graded, target) == pytest.approx(expected)


def test_entities_count_only_when_whole():
    true = [["B-person", "I-person", "O", "B-creative-work"], ["B-group", "B-group"]]
    predicted = [["B-person", "O", "O", "I-creative-work"], ["B-group", "I-group"]]
    scores = xl.EntityMetric().compute(predictions=predicted, references=true)
    assert scores == pytest.approx({"precision": 1 / 3, "recall": 1 / 4, "f1": 2 / 7, "accuracy": 1 / 2})


def test_the_entity_metric_knows_those_spellings():
    assert xl.EntityMetric().compute(predictions=[["o", "o", "o"]], references=[["o", "o", "B-PER"]])["f1"] == 0
    with pytest.raises(ValueError, match="Call it O"):
        xl.EntityMetric().compute(predictions=[["x", "y"]], references=[["x", "B-PER"]])
