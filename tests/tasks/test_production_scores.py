"""Ranking scores, the tuned threshold, labelled test data, and `evaluate` without a task."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import cli_error, run_cli, saved_with_tokenizer, story
from short_runs import resume, run
from sklearn import metrics
from transformers import AutoConfig

import transformers_xl as xl
from transformers_xl.reading.gold import has_labels
from transformers_xl.reading.task_data import TaskData
from transformers_xl.tasks.catalogue import TASKS
from transformers_xl.tasks.inputs import Inputs
from transformers_xl.tasks.ranking import best_f1_threshold, ranking_scores

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")
WORDS = ["coal", "flour", "town"]


def tagged(lines, seed):
    texts = list(filter(None, story(lines, seed).splitlines()))
    return pd.DataFrame({"text": texts, "label": [[word for word in WORDS if word in text] for text in texts]})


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
def test_two_classes_are_ranked_by_the_second(names, capsys):
    model = saved_with_tokenizer(xl.XLNetForSequenceClassification, "model", id2label=dict(enumerate(names)))
    frame = pd.read_csv("valid.csv").replace({"label": {"coal": "positive", "other": "negative"}})
    frame.to_csv("a.csv")
    scores = pd.DataFrame(row["scores"] for row in xl.predict(model, frame, all_scores=True)["predictions"])
    for task, positive in (([], names[1]), (["--task", "sst2"], "positive")):
        results = run_cli(capsys, "evaluate", "--model", model, "--file", "a.csv", *task)
        wanted = expected(frame.label == positive, scores[positive])
        assert {name: results[name] for name in wanted} == pytest.approx(wanted)
    assert "roc_auc" not in xl.evaluate_task(model, file=frame[frame.label == "positive"])
    assert "not go with a fine-tuned model" in cli_error(capsys, "evaluate", "--model", model, "--mem-len", 4)


def test_a_ranking_score_may_pick_the_checkpoint():
    assert "roc_auc" in run("finetune", validation_file="valid.csv", eval_steps=2, metric_for_best_model="roc_auc")


def test_the_tuned_threshold_is_stored_used_and_has_not_seen_the_validation_data():
    options = {"task": "multi-label", "train_file": tagged(300, 0), "tune_threshold": True, "eval_steps": 2}
    first = run("finetune", "first", validation_file=tagged(40, 1), load_best_model_at_end=False, **options)
    valid = tagged(90, 2)
    results = run("finetune", validation_file=valid, load_best_model_at_end=False, **options)
    threshold = AutoConfig.from_pretrained("out").multi_label_threshold
    assert first["threshold"] == results["threshold"] == threshold != 0.5
    rows = xl.predict("out", valid, all_scores=True)["predictions"]
    assert all(row["labels"] == [name for name in WORDS if row["scores"][name] > threshold] for row in rows)
    scores = np.array([list(row["scores"].values()) for row in rows])
    true = np.array([[word in own for word in WORDS] for own in valid.label])
    wanted = expected(true, scores) | {"micro_f1": metrics.f1_score(true, scores > threshold, average="micro")}
    for found in (results, xl.evaluate_task("out", file=valid)):
        assert {name: found[name] for name in wanted} == pytest.approx(wanted)
    assert results["micro_f1"] > metrics.f1_score(true, scores > 0.5, average="micro")
    again = run("finetune", "again", task="multi-label", train_file=valid, model="out", preset=None)
    assert "threshold" not in again and not hasattr(AutoConfig.from_pretrained("again"), "multi_label_threshold")


def test_a_threshold_needs_several_labels_and_enough_rows():
    with pytest.raises(ValueError, match="--tune-threshold has no effect on the task classification"):
        run("finetune", tune_threshold=True)
    with pytest.raises(ValueError, match="too few"):
        run("finetune", task="multi-label", train_file=tagged(20, 0), tune_threshold=True)


def test_a_test_file_is_scored_if_it_has_labels():
    frame = pd.read_csv("valid.csv")
    results = run("finetune", test_file=frame)
    assert {name[5:]: results[name] for name in results if name.startswith("test_")} | {"skipped": 0} == (
        xl.evaluate_task("out", file=frame)
    )
    assert resume("finetune", test_file=frame[:9])["test_examples"] == 9
    unlabelled = resume("finetune", test_file=frame.text[:7])
    assert "test_accuracy" not in unlabelled and len(Path(unlabelled["predictions"][0]).read_text().splitlines()) == 7
    with pytest.raises(ValueError, match="test_file, row .* 'iron', which was not seen in training"):
        run("finetune", "other", test_file=frame.replace({"label": {"coal": "iron"}}))
    assert not Path("other").exists()


SQUAD = '{"data": [{"paragraphs": [{"context": "a b", "qas": [{"id": "1", "question": "q"%s}]}]}]}'
RACE = '{"article": "a", "questions": ["q", "r"], "options": [["x", "y"], ["x", "y"]]%s}'


@pytest.mark.parametrize(
    "task, name, content, is_labelled",
    [
        ("classification", "a.csv", "text,label\na,pos\nb,pos\n", True),
        ("classification", "a.csv", "text,label\na,\nb,\n", False),
        ("classification", "a.csv", "text,label\na,?\nb,?\n", False),
        ("classification", "a.jsonl", '{"text": "a", "label": -1}\n{"text": "b", "label": -1}', False),
        ("classification", "a.csv", "id,text\n1,a\n2,b\n", False),
        ("classification", "a.txt", "a, b\nc, d\n", False),
        ("regression", "a.csv", "text,label\na,0\nb,0\n", False),
        ("regression", "a.csv", "text,label\na,0\nb,1.5\n", True),
        ("cola", "a.tsv", "x\t1\t\ta\ny\t0\t*\tb\n", True),
        ("cola", "a.tsv", "index\tsentence\n0\ta\n1\tb\n", False),
        ("wnut17", "a.conll", "a O\nb B-X\n\nc O\n", True),
        ("wnut17", "a.conll", "a O\nb O\n\nc O\n", False),
        ("wnut17", "a.conll", "a DT\nb NN\n\nc NN\n", False),
        ("wnut17", "a.jsonl", '{"tokens": ["a", "b"], "ner_tags": ["O", "B-X"]}', True),
        ("wnut17", "a.csv", "tokens,tags\na b,O B-X\n", True),
        ("wnut17", "a.csv", "tokens,tags\na b,O O\nc,O\n", False),
        ("squad_v2", "a.json", SQUAD % ', "answers": [{"text": "a", "answer_start": 0}]', True),
        ("squad_v2", "a.json", SQUAD % ', "answers": []', False),
        ("race", "a.json", RACE % ', "answers": ["A", "B"]', True),
        ("race", "a.json", RACE % "", False),
    ],
)
def test_placeholders_are_no_labels(task, name, content, is_labelled):
    Path(name).write_text(content)
    inputs = Inputs(TASKS[task], TaskData(TASKS[task], files={"test": name}).sources("test")[""], ["pos", "O", "B-X"])
    assert has_labels(TASKS[task], inputs.examples(), inputs.known_labels) == is_labelled
