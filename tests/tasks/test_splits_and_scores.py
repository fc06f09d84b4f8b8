"""A task's splits stay apart, and its scores say only what was measured."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import saved_with_tokenizer, story
from short_runs import SMALL, run
from transformers import AutoConfig, AutoTokenizer, pipeline

import transformers_xl as xl
from transformers_xl.reading.task_data import TaskData
from transformers_xl.tasks.catalogue import TASKS
from transformers_xl.tasks.holding_out import hold_out

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


def found(*names, task="token-classification"):
    Path("data").mkdir()
    for name in names:
        Path("data", name).touch()
    data = TaskData(TASKS[task], "data")
    return [data.sources(split)[""].path.name for split in ("train", "validation", "test")]


@pytest.mark.parametrize(
    "names",
    [
        ["devices_train.conll", "devices_valid.conll", "devices_test.conll"],
        ["wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated"],
        ["contestTraining.txt", "contestDevSet.TXT", "CONTEST-TEST.txt"],
    ],
)
def test_whole_words_name_the_splits(names):
    assert found(*names, "restraint.txt") == names


@pytest.mark.parametrize(
    "task, names, message",
    [
        ("token-classification", ["train1.conll", "train2.conll"], "several files.*train1.conll, train2.conll"),
        ("token-classification", ["train_dev.conll"], "fits the splits train and validation"),
        ("classification", ["train.csv", "dev.csv", "valid.jsonl"], "several files.*dev.csv, valid.jsonl"),
    ],
)
def test_an_ambiguous_folder_is_refused(task, names, message):
    with pytest.raises(ValueError, match=message):
        found(*names, task=task)


def test_twins_stay_on_one_side():
    spellings = ("café no {}", "café no {} ", " Café  no {}", "cafe\u0301\u00a0no {}")
    rows = [{"text": text.format(n), "label": n % 2, "n": n, "place": ""} for text in spellings for n in range(40)]
    kept, held = hold_out(TASKS["classification"], rows, 0.25)
    assert len(held) >= 32 and not {row["n"] for row in kept} & {row["n"] for row in held}
    assert hold_out(TASKS["classification"], rows[::40], 0.25)[1] == []


def test_bare_tag_ids_get_no_f1():
    rows = [
        {"tokens": line.split(), "tags": [int("o" in word) for word in line.split()]} for line in story(8).split("\n")
    ]
    for name in ("a.jsonl", "b.jsonl"):
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    options = {"task": "token-classification", "train_file": "a.jsonl", "validation_file": "b.jsonl", "eval_steps": 2}
    results = run("finetune", **options)
    assert "accuracy" in results and not {"f1", "precision", "recall", "per_class"} & set(results)
    assert "f1" not in Path("out/README.md").read_text()
    named = [
        xl.evaluate_task("out", options["task"], file="b.jsonl", labels=["O", "B-X"], batch_size=n) for n in (1, 5)
    ]
    assert named[0]["accuracy"] == results["accuracy"] and "f1" in named[0]
    assert named[0]["loss"] == pytest.approx(named[1]["loss"], abs=1e-5)


def test_the_order_of_unnamed_mnli_outputs_is_not_guessed():
    folder = saved_with_tokenizer(xl.XLNetForSequenceClassification, "model", num_labels=3)
    Path("mnli.tsv").write_text("sentence1\tsentence2\tgold_label\nthe mill\ta mill\tentailment\n")
    with pytest.raises(ValueError, match="--labels.*contradiction,entailment,neutral"):
        xl.evaluate_task(folder, "mnli", file="mnli.tsv")
    orders = (
        "entailment,neutral,contradiction",
        "neutral,contradiction,entailment",
        "contradiction,entailment,neutral",
    )
    assert sum(xl.evaluate_task(folder, "mnli", file="mnli.tsv", labels=[order])["accuracy"] for order in orders) == 1


def write_questions(name, count, seed):
    lines = filter(None, story(2 * count, seed).splitlines())
    rows = [
        {"id": str(n), "question": "who", "context": f"{line} {n}"}
        for n, line in zip(range(count), lines, strict=False)
    ]
    answers = ({"text": [], "answer_start": []}, {"text": ["the"], "answer_start": [0]})
    Path(name).write_text(
        "\n".join(json.dumps(row | {"answers": answers[row["context"].startswith("the")]}) for row in rows)
    )
    return name


def test_the_no_answer_threshold_has_not_seen_the_validation_questions():
    options = {"task": "squad_v2", "preset": "xlnet-tiny", "train_file": write_questions("train.jsonl", 1200, 0)}
    options |= {"config_overrides": SMALL, "eval_strategy": "no", "save_strategy": "no", "max_steps": 2}
    thresholds = set()
    for seed in (1, 2):
        file = write_questions(f"{seed}.jsonl", 30, seed)
        results = xl.finetune(output_dir=f"out{seed}", validation_file=file, **options)
        assert results["train_examples"] == 1140
        assert results["f1"] == xl.evaluate_task(f"out{seed}", "squad_v2", file=file)["f1"] <= results["best_f1"]
        thresholds.add(AutoConfig.from_pretrained(f"out{seed}").no_answer_threshold)
    assert len(thresholds) == 1 and thresholds != {0}


def test_each_predicted_row_says_whether_it_was_cut():
    run("finetune", max_length=8)
    Path("new.txt").write_text("coal\n" + "coal " * 9 + "\n")
    assert [row["truncated"] for row in xl.predict("out", "new.txt")["predictions"]] == [False, True]
    for options in ({"doc_stride": 3}, {"output_file": "a.csv", "output_dir": "b"}, {"labels": ["a", "b"]}):
        with pytest.raises(ValueError, match=list(options)[-1].replace("_", "-")):
            xl.predict("out", "new.txt", **options)


def test_threads_get_the_answers_of_one():
    folder = saved_with_tokenizer(xl.XLNetForQuestionAnswering, "model", n_layer=1)
    answer, tokenizer = pipeline("question-answering", folder), AutoTokenizer.from_pretrained(folder)

    def call(n):
        text = story(3 + n % 5, n)
        ids = tokenizer(text, truncation=True, max_length=8 + n % 7).input_ids
        return answer(question="who sold it", context=text, max_seq_len=32 + n % 3 * 16), ids

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(call, range(96))) == list(map(call, range(96)))


@pytest.mark.parametrize("cls", [xl.TransfoXLModel, xl.XLNetModel])
def test_the_tokenizers_refuse_add_eos(cls):
    with pytest.raises(TypeError, match="add_eos"):
        AutoTokenizer.from_pretrained(saved_with_tokenizer(cls, "model"))("the miller", add_eos=True)
