"""The jobs take DataFrames, Datasets, lists and loaded models, and give the answers that files give."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers
from helpers import close, saved_with_tokenizer, story, tiny
from short_runs import resume, run, weights
from sklearn import metrics
from task_files import fields, read
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

import transformers_xl as xl

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")
TEXTS = list(dict.fromkeys(filter(None, story(30).splitlines())))
KINDS = {
    "frame": pd.read_csv,
    "dataset": lambda file: datasets.Dataset.from_pandas(pd.read_csv(file)).with_format("torch"),
    "rows": lambda file: pd.read_csv(file).to_dict("records"),
}


def saved_model(cls=xl.XLNetForSequenceClassification, **options):
    return saved_with_tokenizer(cls, "model", n_layer=1, **options)


def predicted(*args, **options):
    return xl.predict(*args, **options)["predictions"]


@pytest.mark.parametrize("kind", KINDS)
def test_an_object_gives_the_results_of_its_file(kind):
    train, valid = map(KINDS[kind], ("rows.csv", "valid.csv"))
    expected = run("finetune", "file", validation_file="valid.csv", test_file="valid.csv")
    results = run("finetune", train_file=train, validation_file=valid, test_file=valid)
    close(weights("out"), weights("file"), 0)
    assert results["test_loss"] == results["loss"] == expected["loss"]
    assert xl.evaluate_task("out", file=valid) == xl.evaluate_task("out", "classification", file="valid.csv")
    assert xl.predict("out", valid) == xl.predict("out", "valid.csv")
    assert not any("miller sold" in path.read_text() for path in Path("out").rglob("*run.json"))


def test_cells_of_numpy_and_pandas():
    def examples(task, table):
        return fields(read(task, table), "text", "labels" if task == "multi-label" else "label")

    lists = pd.DataFrame({"text": ["a", "b", "c", "d"], "label": [np.array(["x", "y"]), ("x",), {"y", "x"}, pd.NA]})
    assert examples("multi-label", lists) == [("a", ["x", "y"]), ("b", ["x"]), ("c", ["x", "y"]), ("d", [])]
    for dtype in ("int64", "float32", "Int64", "category", "int64[pyarrow]"):
        frame = pd.DataFrame({"text": ["NA", 7], "label": pd.Series([1, 0], dtype=dtype)}).iloc[::-1]
        for table in (frame, list(frame.itertuples()), [row for _, row in frame.iterrows()]):
            assert examples("classification", table) == [("7", "0"), ("NA", "1")]
    named = datasets.Dataset.from_dict({"text": ["a", "b"], "label": ["y", "x"]}).class_encode_column("label")
    assert examples("classification", named.select([1, 0])) == [("b", "x"), ("a", "y")]
    loud = named.with_transform(lambda rows: rows | {"text": [text.upper() for text in rows["text"]]})
    assert [text for text, _ in examples("classification", loud)] == ["A", "B"]


def test_texts_in_any_sequence():
    model = saved_model()
    Path("new.txt").write_text("\n".join(TEXTS))
    column = datasets.Dataset.from_dict({"body": TEXTS})["body"]
    for texts in (TEXTS, tuple(TEXTS), np.array(TEXTS), pd.Series(TEXTS, index=TEXTS), column):
        assert predicted(model, texts) == predicted(model, "new.txt")
    gaps = predicted(model, ["coal", None, float("nan"), pd.NA, "", {}])
    assert [row["label"] is None for row in gaps] == [False, *[True] * 5]
    frame = pd.DataFrame({"key": [5, 3], "text": TEXTS[:2], "day": pd.to_datetime(["2024-03-01", None])})
    rows = predicted(model, frame.set_index("key"))
    assert [(row["key"], row["day"]) for row in rows] == [(5, "2024-03-01 00:00:00"), (3, None)]
    assert json.loads(json.dumps(rows)) == rows


def test_rows_without_names():
    model = saved_model()
    pairs = [{"sentence1": "the mill", "sentence2": "coal"}]
    ours, named = (predicted(model, rows, task="rte")[0] for rows in ([("the mill", "coal")], pairs))
    assert ours["score"] == named["score"]
    rows = [(text, "coal" in text) for text in TEXTS]
    run("finetune", train_file=rows, text_column=1, label_column=2)
    assert xl.evaluate_task("out", file=rows)["examples"] == len(predicted("out", TEXTS)) == len(TEXTS)
    tagger = saved_model(xl.XLNetForTokenClassification)
    assert [len(row["tags"]) for row in predicted(tagger, [["the mill", "coal"], "the mill, coal"])] == [2, 4]


@pytest.mark.parametrize(
    "table, message",
    [
        ([], "train_file has no rows"),
        (pd.DataFrame({"text": [], "label": []}), "train_file has no rows"),
        (TEXTS, "train_file, row 1 has no column 'label'"),
        ([("a", 1)], "no column 'text'.*number from 1"),
        ([Path("rows.csv")], "row 1 is a .*Path"),
        ({"text": TEXTS}, "is a dict.*DataFrame"),
        (datasets.DatasetDict(), "one split"),
        (iter(TEXTS), "must be a path, a DataFrame, a Dataset or a list"),
        (pd.DataFrame([["a", "b", 1]], columns=["text", "text", "label"]), "'text' twice"),
        (pd.DataFrame({"text": ["a", "b", "c"], "label": [1, 0, None]}), "train_file, row 3 has an empty label"),
    ],
)
def test_a_wrong_object_is_named(table, message):
    with pytest.raises(ValueError, match=message):
        run("finetune", train_file=table)
    assert not Path("out").exists()


def test_a_resumed_run_needs_the_same_rows_again():
    frame = pd.read_csv("rows.csv")
    with pytest.raises(ValueError, match="both training and validation"):
        run("finetune", train_file=frame, validation_file=frame)
    run("finetune", train_file=frame)
    with pytest.raises(ValueError, match="train_file was a Python object"):
        resume("finetune", max_steps=8)
    with pytest.raises(ValueError, match="training data has changed"):
        resume("finetune", train_file=frame.iloc[::-1], max_steps=8)
    assert resume("finetune", train_file=frame.copy(), max_steps=8)["steps"] == 8


@pytest.mark.parametrize(
    "options", [{}, {"long_documents": True, "max_length": 8, "labels": ["a", "b"]}, {"int8": True}]
)
def test_a_loaded_model_gives_its_folder_s_answers_and_stays_as_it_is(options):
    folder = saved_model(dropout=0.5)
    model = AutoModelForSequenceClassification.from_pretrained(folder).train()
    model.transformer.layer[0].eval()
    before = model.config.to_dict(), [module.training for module in model.modules()]
    assert predicted(model, TEXTS, **options) == predicted(folder, TEXTS, **options)
    rows = [{"text": text, "label": number % 2} for number, text in enumerate(TEXTS)]
    assert xl.evaluate_task(model=model, file=rows, **options) == xl.evaluate_task(folder, file=rows, **options)
    assert before == (model.config.to_dict(), [module.training for module in model.modules()])


def test_the_task_is_that_of_the_loaded_head():
    folder = saved_model(xl.XLNetLMHeadModel)
    assert "tags" in predicted(xl.XLNetForTokenClassification.from_pretrained(folder), ["coal"])[0]
    for model, message in (
        (xl.XLNetLMHeadModel.from_pretrained(folder), "XLNetLMHeadModel has no head"),
        (transformers.XLNetForSequenceClassification.from_pretrained(folder), "transformers' own"),
        (tiny(xl.XLNetForSequenceClassification), "pass its tokenizer"),
        (torch.nn.Linear(1, 1), "not a Linear"),
    ):
        with pytest.raises(ValueError, match=message):
            xl.predict(model, ["coal"])


def test_wrapped_models_and_threads():
    folder = saved_model()
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    def call(length):
        return predicted(model, TEXTS[:3], tokenizer=tokenizer, long_documents=length % 2 == 0, max_length=length)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(call, range(8, 24))) == list(map(call, range(8, 24)))
    plain = predicted(model, TEXTS)
    assert predicted(torch.compile(model, backend="eager"), TEXTS) == plain
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["layer_1"], init_lora_weights=False))
    found = [[row["score"] for row in rows] for rows in (plain, predicted(adapted, TEXTS))]
    merged = [row["score"] for row in predicted(adapted.merge_and_unload(), TEXTS)]
    assert found[1] == pytest.approx(merged, abs=1e-5) and found[0] != pytest.approx(merged, abs=1e-3)


class Prune(TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **_):
        raise LookupError(state.global_step, metrics["eval_cost"])


def cost(outputs):
    return {
        "cost": np.float32(metrics.log_loss(outputs.label_ids, torch.tensor(outputs.predictions).double().softmax(-1)))
    }


def test_a_callback_ends_a_trial_and_frees_its_folder():
    options = {"validation_file": "valid.csv", "eval_steps": 2, "compute_metrics": cost}
    with pytest.raises(LookupError, match="2, "):
        run("finetune", callbacks=[Prune], **options)
    results = run("finetune", metric_for_best_model="cost", greater_is_better=False, learning_rate=0.05, **options)
    history = json.loads(Path("out/checkpoint-6/trainer_state.json").read_text())["log_history"]
    costs = [entry["eval_cost"] for entry in history if "eval_cost" in entry]
    assert results["cost"] == min(costs) < max(costs) and results["cost"] == pytest.approx(results["loss"], abs=1e-5)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"metric_for_best_model": "price"}, "no metric 'price'.*cost"),
        ({"greater_is_better": False}, "A greater accuracy is better"),
        ({"compute_metrics": lambda _: 0.5}, "must return a dict"),
        (
            {"validation_file": None, "validation_split": 0, "eval_steps": None, "eval_strategy": "no"},
            "needs validation",
        ),
    ],
)
def test_wrong_metrics_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        run("finetune", **{"validation_file": "valid.csv", "eval_steps": 2, "compute_metrics": cost} | options)
    assert not list(Path().glob("out/checkpoint-*"))


def word_accuracy(logits, labels):
    return (logits.argmax(-1) == labels)[labels != -100].mean()


@pytest.mark.parametrize(
    "task, cells, name, compute",
    [
        ("regression", lambda text: {"label": 2000 + len(text)}, "mse", metrics.mean_squared_error),
        (
            "multi-label",
            lambda text: {"label": text.split()[:2]},
            "micro_f1",
            lambda logits, labels: metrics.f1_score(labels, logits > 0, average="micro"),
        ),
        (
            "token-classification",
            lambda text: {"tags": ["B-X" if "o" in word else "O" for word in text.split()]},
            "accuracy",
            word_accuracy,
        ),
        (
            "multiple-choice",
            lambda text: {"question": "_", "options": ["coal", "a", "b"], "answer": "AB"["coal" in text]},
            "accuracy",
            word_accuracy,
        ),
        (
            "squad",
            lambda text: {"question": "who", "context": text, "answers": {"text": [text[:3]], "answer_start": [0]}},
            "f1",
            lambda found, true: xl.SquadMetric().compute(predictions=found, references=true)["f1"],
        ),
    ],
)
def test_compute_metrics_gets_what_trainer_s_scripts_expect(task, cells, name, compute):
    frame = pd.DataFrame({"text": text, **cells(text)} for text in TEXTS)
    options = {"task": task, "preset": "xlnet-tiny", "train_file": frame, "validation_split": 0.4, "max_steps": 2}
    results = run("finetune", compute_metrics=lambda outputs: {"own": compute(*outputs)}, **options)
    assert results["own"] == pytest.approx(results[name])
