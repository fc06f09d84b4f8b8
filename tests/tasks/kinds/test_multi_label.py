"""Several labels in a row: how they are written, and the tuned threshold."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import run_cli, story
from short_runs import run
from sklearn import metrics
from task_files import fields, names_in, read
from transformers import AutoConfig

import transformers_xl as xl

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")
WORDS = ["coal", "flour", "town"]


@pytest.mark.parametrize(
    "name, content, options",
    [
        ("a.jsonl", [{"text": "x", "labels": own} for own in (["a", "b c"], [], ["b c"])], {}),
        ("a.csv", 'text,labels\nx,"a, b c"\nx,\nx,b c\n', {}),
        ("a.csv", "text,label\nx,a|b c\nx,\nx,b c\n", {}),
        ("a.csv", "text,tags\nx,\"['a', 'b c']\"\nx,[]\nx,['b c']\n", {}),
        ("a.csv", "text,labels\nx,a/b c\nx,\nx,b c\n", {"separator": "/"}),
        ("a.tsv", "text\tlabels\nx\t0,1\nx\t\nx\t1\n", {"labels": ["a,b c"]}),
        ("a.jsonl", [{"text": "x", "labels": own} for own in ([1, 1], [0, 0], [0, 1])], {"labels": ["a", "b c"]}),
    ],
)
def test_several_labels_in_a_row(name, content, options, saved):
    assert fields(read("multi-label", saved(name, content), **options), "labels") == [
        (["a", "b c"],),
        ([],),
        (["b c"],),
    ]


@pytest.mark.parametrize(
    "cells, options",
    [
        (["('a', 'b')", "()", "('b',)"], {}),
        (["{'b', 'a'}", "set()", "{'b'}"], {}),
        ([{"choices": ["a", "b"]}, {"choices": []}, "b"], {}),
        (['{"choices": ["a", "b"]}', "", "b"], {}),
        (["a#b", "", "b"], {"separator": "#"}),
        ([[True, True], [False, False], [False, True]], {"labels": ["a", "b"]}),
        (["[True, True]", "[False, False]", "False,True"], {"labels": ["a", "b"]}),
    ],
)
def test_labels_as_other_tools_write_them(cells, options, saved):
    path = saved("a.jsonl", [{"text": "x", "label": cell} for cell in cells])
    assert fields(read("multi-label", path, **options), "labels") == [(["a", "b"],), ([],), (["b"],)]


@pytest.mark.parametrize(
    "cells, message",
    [
        (["a#b", "b"], "'a#b'.*--label-separator"),
        (["a b", "a", "b"], "'a b'.*--label-separator"),
        ([True, False], "repeat --label-column"),
        ([[1, 0, 0], [0, 1]], "every row"),
        (['c("a", "b")'], "row 1 has the labels"),
        (["{'a': True}"], "row 1 has the labels"),
        ([{"a": True}], "row 1.*not a dict"),
    ],
)
def test_labels_that_would_become_wrong_classes(cells, message, saved):
    with pytest.raises(ValueError, match=message):
        read("multi-label", saved("a.jsonl", [{"text": "x", "label": cell} for cell in cells]))


def test_a_column_for_each_label(saved):
    path = saved("a.tsv", "ID\tText\tjoy\tanger\tfear\n1\tx\t1\t0\t0\n2\ty\t0\tTRUE\t1\n")
    reading = read("multi-label", path, label=["joy", "ANGER"])
    assert fields(reading, "labels") == [(["joy"],), (["anger"],)]
    assert names_in("multi-label", reading) == ["joy", "anger"]
    assert fields(read("multi-label", path, label=["3", "5"], labels=["up,down"]), "labels") == [(["up"],), (["down"],)]
    for task, names, message in [
        ("multi-label", ["joy", "ID"], "row 3: 'ID' is '2'"),
        ("multi-label", ["joy", "love"], "no column 'love'.*--label-column"),
        ("classification", ["joy", "fear"], "--task multi-label"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(task, path, label=names)


def tagged(lines, seed):
    texts = list(filter(None, story(lines, seed).splitlines()))
    return pd.DataFrame({"text": texts, "label": [[word for word in WORDS if word in text] for text in texts]})


def expected(true, scores):
    return {
        "roc_auc": metrics.roc_auc_score(true, scores),
        "average_precision": metrics.average_precision_score(true, scores),
    }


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


def test_a_column_for_each_label_in_another_encoding(capsys):
    Path("a.csv").write_text("text;café;tea\n" + "the café;1;0\nsome tea;0;1\n" * 3, encoding="cp1252")
    line = "--task multi-label --preset transfo-xl-tiny --config-overrides d_model=16 --max-steps 1 --output-dir out"
    flags = ["--label-column", "café", "--label-column", "tea", "--encoding", "cp1252"]
    run_cli(capsys, "finetune", *line.split(), "--train-file", "a.csv", *flags)
    scores = xl.evaluate_task("out", "multi-label", file="a.csv", encoding="cp1252")
    assert [(row["label"], row["support"]) for row in scores["per_class"]] == [("café", 3), ("tea", 3)]
    assert xl.predict("out", "a.csv", encoding="cp1252")["predictions"][0]["text"] == "the café"


@pytest.mark.parametrize("mark", ["\n", ",\n", "，", "、", " / ", "/", " ", " & "])
def test_labels_are_parted_or_the_flag_is_named(mark, saved):
    path = saved("a.jsonl", [{"text": "x", "label": cell} for cell in (f"food{mark}shop", "travel")])
    if mark[-1] not in "\n，、":
        with pytest.raises(ValueError, match="one label or several.*--label-separator"):
            read("multi-label", path)
    given = {} if mark[-1] in "\n，、" else {"separator": mark.strip() or mark}
    assert fields(read("multi-label", path, **given), "labels") == [(["food", "shop"],), (["travel"],)]


def test_a_name_may_have_a_space_or_a_slash(saved):
    path = saved("a.csv", "text,label\nx,food / drink\ny,credit card;shop\n")
    assert fields(read("multi-label", path), "labels") == [(["food / drink"],), (["credit card", "shop"],)]
    assert fields(read("multi-label", saved("b.csv", "text,label\nx,credit card\n"), "validation"), "label")
    with pytest.raises(ValueError, match="'food / shop'.*--label-separator"):
        read("multi-label", saved("c.csv", "text,label\nx,food / shop\ny,food;shop\n"))
