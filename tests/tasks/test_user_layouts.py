"""Users' layouts through the whole of `finetune`, `evaluate` and `predict`."""

import datetime
import decimal
import json
from pathlib import Path

import pyarrow
import pytest
from helpers import REFERENCE, run_cli, saved_with_tokenizer, shared
from pyarrow import parquet
from short_runs import run

import transformers_xl as xl

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")
XLNET = {"preset": "xlnet-tiny", "tokenizer": REFERENCE / "spiece.model", "max_steps": 1}


def test_a_column_for_each_label_in_another_encoding(capsys):
    Path("a.csv").write_text("text;café;tea\n" + "the café;1;0\nsome tea;0;1\n" * 3, encoding="cp1252")
    line = "--task multi-label --preset transfo-xl-tiny --config-overrides d_model=16 --max-steps 1 --output-dir out"
    flags = ["--label-column", "café", "--label-column", "tea", "--encoding", "cp1252"]
    run_cli(capsys, "finetune", *line.split(), "--train-file", "a.csv", *flags)
    scores = xl.evaluate_task("out", "multi-label", file="a.csv", encoding="cp1252")
    assert [(row["label"], row["support"]) for row in scores["per_class"]] == [("café", 3), ("tea", 3)]
    assert xl.predict("out", "a.csv", encoding="cp1252")["predictions"][0]["text"] == "the café"


def test_multiple_choice_from_csv():
    Path("a.csv").write_text("question,A,B,C,answer\nwater is,wet,dry,hot,1\nsand is,wet,dry,hot,2\n")
    run("finetune", task="multiple-choice", train_file="a.csv", labels=["1,2,3"], **XLNET)
    rows = xl.predict("out", "a.csv")["predictions"]
    assert all(row["option"] == row[row["label"]] for row in rows)
    right = [row["label"] == "ABC"[int(row["answer"]) - 1] for row in rows]
    assert xl.evaluate_task("out", "multiple-choice", file="a.csv")["accuracy"] == sum(right) / 2


def test_race_s_two_parts_are_scored_apart():
    model, options = saved_with_tokenizer(xl.XLNetForMultipleChoice, "model"), {"max_length": 16, "batch_size": 64}
    scores = xl.evaluate_task(model, "race", data_dir=shared("RACE"), **options)
    for level in ("middle", "high"):
        alone = xl.evaluate_task(model, "race", file=shared(f"RACE/dev/{level}"), **options)
        assert scores[f"{level}_accuracy"] == alone["accuracy"]
    assert scores["middle_accuracy"] != scores["high_accuracy"]


def test_parquet_keeps_its_types_and_takes_any_json():
    run("finetune", max_steps=1)
    columns = {
        "text": pyarrow.array(["coal", "flour"], pyarrow.large_string()),
        "label": pyarrow.array([1, None], pyarrow.int8()),
        "weight": pyarrow.array([0.5, 1.5], pyarrow.float32()),
        "price": pyarrow.array([decimal.Decimal("1.5"), None], pyarrow.decimal128(12, 4)),
        "sent": pyarrow.array([datetime.datetime(2020, 1, 1)] * 2, pyarrow.timestamp("ms", "Europe/Paris")),
        "kind": pyarrow.array(["a", "a"]).dictionary_encode(),
        "extra": pyarrow.array([[("a", 1)], []], pyarrow.map_(pyarrow.string(), pyarrow.uint64())),
        "empty": pyarrow.array([None, None], pyarrow.int32()),
    }
    parquet.write_table(pyarrow.table(columns), "in.parquet")
    xl.predict("out", "in.parquet", output_file="out.parquet")
    written = parquet.read_table("out.parquet").select([name.replace("label", "input_label") for name in columns])
    assert written.rename_columns(list(columns)).equals(parquet.read_table("in.parquet"))

    Path("in.jsonl").write_text(json.dumps({"text": "coal", "meta": {}, "deep": [{"a": {}}]}))
    xl.predict("out", "in.jsonl", output_file="json.parquet")
    assert parquet.read_table("json.parquet", columns=["meta", "deep"]).to_pylist() == [
        {"meta": "{}", "deep": '[{"a": {}}]'}
    ]


def test_only_the_presets_of_enwik8_and_text8_look_for_spelled_out_text():
    Path("spelled.txt").write_text("99 111 97 108 32 " * 40)
    Path("raw.txt").write_text("coal " * 40)
    small = {"train_file": "spelled.txt", "mem_len": 8, "max_steps": 1, "per_device_train_batch_size": 2}
    for preset, options in (("enwik8-base", {}), ("tiny", {"tokenizer": "byte", "spelled_out": True})):
        run("train", preset, preset=preset, **small, **options)
        assert xl.evaluate_file(preset, "spelled.txt") == xl.evaluate_file(preset, "raw.txt")
    run("train", tokenizer="byte", **small)
    assert xl.evaluate_file("out", "spelled.txt")["tokens_in_file"] == Path("spelled.txt").stat().st_size + 1
