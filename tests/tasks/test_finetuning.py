"""What `finetune` offers for one's own data."""

import json
import re
import shutil
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
import transformers
from helpers import close, run_cli, saved_with_tokenizer, story
from safetensors.torch import load_file
from short_runs import resume, run, weights
from sklearn import metrics
from task_files import CASES
from torch.testing import assert_close

import transformers_xl as xl

TEXTS = list(dict.fromkeys(filter(None, story(90).splitlines())))[:60]
GOODS = ["flour", "wheel", "coal", "book"]
SMALL = {"d_model": 32, "d_inner": 32, "n_layer": 1, "dropout": 0.0}
QUICK = {"learning_rate": 5e-3, "eval_strategy": "no", "save_strategy": "no", "per_device_train_batch_size": 64}
pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


def good(text):
    return next(name for name in GOODS if name in text)


def written(folder, label_of):
    rows = (json.dumps({"text": text, "label": label_of(text)}) for text in TEXTS)
    (folder / "train.jsonl").write_text("\n".join(rows))
    return folder / "train.jsonl"


def train(task, file, preset="xlnet-tiny", name="model", **options):
    start = {} if "model" in options else {"preset": preset, "config_overrides": SMALL}
    return xl.finetune(task=task, train_file=file, output_dir=file.parent / name, **start | QUICK | options)


def learnt(task, file, *preset, **options):
    """The scores on the training data, to see whether it can be learnt at all."""
    return xl.evaluate_task(train(task, file, *preset, validation_split=0, **options)["output_dir"], file=file)


def test_what_was_read_is_said_and_a_part_is_held_out(tmp_path, capsys):
    report = train("classification", written(tmp_path, good), max_steps=3)
    said = capsys.readouterr().err
    assert "text from 'text', label from 'label'" in said and re.search(r"examples +54\n", said)
    assert re.search(r"4 labels +'\w+' \d+, ", said) and re.search(r"tokens .*<sep> <cls>\n +target +\w+\n", said)
    assert (report["train_examples"], report["examples"]) == (54, 6)

    scores = xl.evaluate_task(tmp_path / "model", "classification", file=tmp_path / "train.jsonl")
    rows = xl.predict(tmp_path / "model", tmp_path / "train.jsonl")["predictions"]
    pair = [row["input_label"] for row in rows], [row["label"] for row in rows]
    assert scores["confusion_matrix"] == metrics.confusion_matrix(*pair).tolist()
    theirs = metrics.precision_recall_fscore_support(*pair, zero_division=0)
    for name, values in zip(("precision", "recall", "f1", "support"), theirs, strict=True):
        assert [row[name] for row in scores["per_class"]] == pytest.approx(values)


def test_multi_label(tmp_path):
    file = written(tmp_path, lambda text: [word for word in ("miller", "sold", "coal") if word in text])
    for steps, name in ((12, "early"), (200, "late")):
        report = learnt(
            "multi-label",
            file,
            name=name,
            max_steps=steps,
            class_weights=True,
            config_overrides=SMALL | {"initializer_range": 0.1},
        )
        rows = xl.predict(tmp_path / name, file, all_scores=True)["predictions"]
        pair = [[[word in row[key] for word in row["scores"]] for row in rows] for key in ("label", "labels")]
        for average in ("micro", "macro"):
            assert report[f"{average}_f1"] == pytest.approx(metrics.f1_score(*pair, average=average))
    assert report["macro_f1"] > 0.9
    theirs = transformers.pipeline("text-classification", str(tmp_path / "late"), top_k=None)(TEXTS[:1])[0]
    assert rows[0]["scores"] == pytest.approx({found["label"]: found["score"] for found in theirs}, abs=1e-5)


@pytest.mark.parametrize(
    "preset, norm",
    [("xlnet-tiny", {}), ("transfo-xl-tiny", {"pre_lnorm": True}), ("transfo-xl-tiny", {"pre_lnorm": False})],
)
def test_regression_learns_any_scale_and_the_saved_head_gives_real_values(preset, norm, tmp_path):
    file = written(tmp_path, lambda text: 250_000 + 2000 * ("miller" in text))
    report = learnt("regression", file, preset, max_steps=60, config_overrides=SMALL | norm)
    assert report["mse"] < 400**2 and report["loss"] == pytest.approx(report["mse"], rel=0.2)
    cls = transformers.XLNetForSequenceClassification if "xlnet" in preset else xl.TransfoXLForSequenceClassification
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")(TEXTS[0], return_tensors="pt")
    value = cls.from_pretrained(tmp_path / "model")(**inputs).logits.item()
    assert xl.predict(tmp_path / "model", file)["predictions"][0]["label"] == pytest.approx(value, rel=1e-5)

    again = learnt(
        "regression",
        file,
        name="again",
        model=tmp_path / "model",
        max_steps=1,
        learning_rate=0,
    )
    assert again["mse"] == pytest.approx(report["mse"], rel=0.01)
    file = written(tmp_path, lambda text: len(text) / 1000)
    other = learnt("regression", file, name="other", model=tmp_path / "model", max_steps=1)
    assert other["mse"] < 1e-3


def test_class_weights_lift_a_rare_class(tmp_path):
    """The texts tell nothing, so the best guess is each class's share of the weight."""
    (tmp_path / "a.csv").write_text("text,label\n" + "flour,common\n" * 9 + "flour,rare\n")
    for weighted, share in ((False, 0.1), (True, 0.5)):
        train("classification", tmp_path / "a.csv", name=str(weighted), max_steps=40, class_weights=weighted)
        row = xl.predict(tmp_path / str(weighted), tmp_path / "a.csv", all_scores=True)["predictions"][0]
        assert row["scores"]["rare"] == pytest.approx(share, abs=0.05)


def test_early_stopping_counts_on_through_a_resume(tmp_path):
    options = {"learning_rate": 0, "eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    options |= {"max_steps": 9, "early_stopping_patience": 2, "save_total_limit": 9}
    file = written(tmp_path, good)
    assert train("classification", file, **options)["steps"] == 3
    assert train("classification", file, **options, resume_from_checkpoint=True)["steps"] == 3
    for step in (1, 2):
        shutil.copytree(tmp_path / f"model/checkpoint-{step}", tmp_path / f"resumed/checkpoint-{step}")
    assert train("classification", file, name="resumed", **options, resume_from_checkpoint=True)["steps"] == 3


@pytest.mark.parametrize(
    "cls, task, extra",
    [
        (xl.XLNetLMHeadModel, "classification", ["--lora", "--class-weights"]),
        (xl.TransfoXLLMHeadModel, "regression", ["--lora"]),
        (xl.XLNetLMHeadModel, "regression", []),
    ],
)
def test_the_options_survive_a_resume(cls, task, extra, tmp_path, capsys):
    base = saved_with_tokenizer(cls, tmp_path / "base", n_layer=1)
    file = written(tmp_path, lambda text: 5000 + 100 * GOODS.index(good(text)))
    command = ["finetune", "--task", task, "--model", base, "--train-file", file, "--max-steps", 4, "--save-steps", 2]
    whole = run_cli(capsys, *command, *extra, "--validation-split", 0.2, "--output-dir", tmp_path / "whole")
    shutil.copytree(tmp_path / "whole/checkpoint-2", tmp_path / "resumed/checkpoint-2")
    resumed = run_cli(capsys, *command, "--resume-from-checkpoint", "--output-dir", tmp_path / "resumed")
    before, after, again = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "whole", "resumed"))
    close(again, after, 0)
    assert resumed["examples"] == 12 and resumed["loss"] == whole["loss"]
    changed = {name for name in before.keys() & after.keys() if not torch.equal(before[name], after[name])}
    assert any("attn" in name for name in changed) and any("word_emb" in name for name in changed) != bool(extra)
    assert not any("lora" in name for name in after)


@pytest.mark.parametrize("preset", ["xlnet-tiny", "transfo-xl-tiny"])
def test_both_models_learn_tags(preset, tmp_path):
    file = shutil.copyfile(CASES / "tags.jsonl", tmp_path / "tags.jsonl")
    report = learnt(
        "token-classification",
        file,
        preset,
        max_steps=120,
        max_length=16,
        learning_rate=2e-2,
    )
    assert report["f1"] == 1 and [row["label"] for row in report["per_class"]] == ["LOC", "ORG"]
    row = xl.predict(tmp_path / "model", file)["predictions"][0]
    assert row["tags"] == row["ner_tags"] and [entity["text"] for entity in row["entities"]] == ["Acme Flour", "Leeds"]


def test_a_data_set_by_name(tmp_path):
    rows = datasets.Dataset.from_dict({"body": TEXTS, "label": [-1] + [GOODS.index(good(text)) for text in TEXTS[1:]]})
    for split in ("train", "test"):
        rows.cast_column("label", datasets.ClassLabel(names=GOODS)).to_parquet(tmp_path / f"goods/{split}.parquet")
    named, model = {"dataset_name": str(tmp_path / "goods")}, tmp_path / "model"
    options = {"preset": "xlnet-tiny", "config_overrides": SMALL, "max_steps": 1, **QUICK}
    report = xl.finetune(task="classification", text_column="body", output_dir=model, **named, **options)
    assert [row["label"] for row in report["per_class"]] == GOODS and report["train_skipped"] == 1
    assert xl.evaluate_task(model, "classification", split="test", **named)["examples"] == 59
    assert [row["body"] for row in xl.predict(model, **named)["predictions"]] == TEXTS
    with pytest.raises(ValueError, match="has no validation split. It has: train, test"):
        xl.evaluate_task(model, "classification", **named)


def test_of_checkpoints_with_the_same_score_the_lowest_loss_is_kept():
    options = {"compute_metrics": lambda _: {"same": 1.0}, "metric_for_best_model": "same", "learning_rate": 1e-4}
    results = run("finetune", validation_file="valid.csv", eval_steps=2, save_total_limit=9, **options)
    history = json.loads(Path("out/checkpoint-6/trainer_state.json").read_text())["log_history"]
    loss, step = min((entry["eval_loss"], entry["step"]) for entry in history if "eval_loss" in entry)
    assert step > 2 and results["loss"] == pytest.approx(loss)
    assert_close(weights(), weights(f"out/checkpoint-{step}"))


def test_a_ranking_score_may_pick_the_checkpoint():
    assert "roc_auc" in run("finetune", validation_file="valid.csv", eval_steps=2, metric_for_best_model="roc_auc")


def test_a_test_file_is_scored_if_it_has_labels():
    frame = pd.read_csv("valid.csv")
    results = run("finetune", test_file=frame)
    del results["test_seen_in_training"]
    assert {name[5:]: results[name] for name in results if name.startswith("test_")} | {"skipped": 0} == (
        xl.evaluate_task("out", file=frame)
    )
    assert resume("finetune", test_file=frame[:9])["test_examples"] == 9
    unlabelled = resume("finetune", test_file=frame.text[:7])
    assert "test_accuracy" not in unlabelled and len(Path(unlabelled["predictions"][0]).read_text().splitlines()) == 7
    with pytest.raises(ValueError, match="test_file, row .* 'iron', which was not seen in training"):
        run("finetune", "other", test_file=frame.replace({"label": {"coal": "iron"}}))
    assert not Path("other").exists()
