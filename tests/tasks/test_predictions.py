"""Predictions that can be joined to their input."""

import csv
import datetime
import decimal
import json
from pathlib import Path

import pyarrow
import pytest
import torch
from helpers import REFERENCE, hub_model, saved_with_tokenizer, shared, tiny
from pyarrow import parquet
from short_runs import run
from task_files import CASES, data_of
from transformers import AutoModelForTokenClassification, AutoTokenizer, pipeline

import transformers_xl as xl
from transformers_xl.inference import batching
from transformers_xl.tables import writing
from transformers_xl.tasks.catalogue import TASKS
from transformers_xl.tasks.kinds.tagging import Sentence
from transformers_xl.tasks.kinds.texts import Text
from transformers_xl.tasks.runner import TaskRunner

TICKETS = CASES / "tickets.csv"
pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


def with_labels(cls, folder, names):
    return saved_with_tokenizer(cls, folder, n_layer=1, id2label=dict(enumerate(names)))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return with_labels(xl.XLNetForSequenceClassification, tmp_path_factory.mktemp("classifier"), ["-1", "-2"])


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    return with_labels(xl.XLNetForTokenClassification, tmp_path_factory.mktemp("tagger"), ["O", "B-ORG", "I-ORG"])


def test_every_row_comes_back_with_its_columns_in_every_format(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "CHUNK_ROWS", 1)
    monkeypatch.setattr(writing, "CHUNK", 1)
    report = xl.predict(classifier, TICKETS, all_scores=True)
    rows = report["predictions"]
    assert [row["id"] for row in rows] == ["101", "102", "103"] and report["without_text"] == 1
    assert (
        list(rows[0]) == ["id", "opened", "text", "label", "score", "scores", "truncated", "unknown_text"]
        and rows[1]["label"] is None
    )
    assert rows[2]["scores"][rows[2]["label"]] == rows[2]["score"] and sum(rows[2]["scores"].values()) == pytest.approx(
        1
    )
    for name in ("p.csv", "p.json", "p.jsonl", "p.parquet"):
        xl.predict(classifier, TICKETS, all_scores=True, output_file=tmp_path / name)
    assert (
        parquet.read_table(tmp_path / "p.parquet").to_pylist() == json.loads((tmp_path / "p.json").read_text()) == rows
    )
    assert list(map(json.loads, (tmp_path / "p.jsonl").read_text().splitlines())) == rows
    cells = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
    assert [row["label"] for row in cells] == [row["label"] or "" for row in rows]
    assert float(cells[0]["scores.-1"]) == rows[0]["scores"]["-1"] and len(list(tmp_path.glob("[.p]*"))) == 4
    with pytest.raises(ValueError, match="p.xlsx cannot be written.*parquet"):
        xl.predict(classifier, TICKETS, output_file=tmp_path / "p.xlsx")


def test_no_column_is_lost(classifier, tmp_path):
    records = [{"id": 1, "body": "flour", "label": "gold", "text": "other"}, {"id": "b", "=late": [1]}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    xl.predict(classifier, tmp_path / "a.jsonl", text_column="body", output_file=tmp_path / "p.parquet")
    first, second = parquet.read_table(tmp_path / "p.parquet").to_pylist()
    assert (first["input_label"], first["input_text"], first["text"], first["body"]) == (
        "gold",
        "other",
        *["flour"] * 2,
    )
    assert (second["id"], second["=late"], second["label"]) == ("b", [1], None)
    xl.predict(classifier, tmp_path / "a.jsonl", text_column="body", output_file=tmp_path / "p.csv")
    assert '"\'=late"' in (tmp_path / "p.csv").read_text()
    parquet.write_table(pyarrow.table({"day": [datetime.date(2024, 3, 1)], "text": ["coal"]}), tmp_path / "a.parquet")
    assert xl.predict(classifier, tmp_path / "a.parquet")["predictions"][0]["day"] == "2024-03-01"


def test_int8_changes_the_scores_slightly(classifier):
    exact, rough = (xl.predict(classifier, TICKETS, int8=on)["predictions"][0]["score"] for on in (False, True))
    assert exact != rough == pytest.approx(exact, abs=0.05)


@pytest.mark.parametrize(
    "task, names, labels, expected",
    [
        ("rte", ["LABEL_0", "LABEL_1"], None, ["entailment", "not_entailment"]),
        (
            "mnli",
            ["LABEL_0", "LABEL_1", "LABEL_2"],
            ["neutral,contradiction,entailment"],
            ["neutral", "contradiction", "entailment"],
        ),
        ("mnli", ["CONTRADICTION", "NEUTRAL", "ENTAILMENT"], None, ["contradiction", "neutral", "entailment"]),
        ("rte", ["not entailment", "entailment"], None, ["not_entailment", "entailment"]),
        ("qnli", ["other", "entailment"], None, ["not_entailment", "entailment"]),
        ("imdb", ["POSITIVE", "NEGATIVE"], None, ["pos", "neg"]),
    ],
)
def test_a_benchmark_s_labels_go_by_name_or_else_in_the_hub_s_order(task, names, labels, expected, tmp_path):
    folder = with_labels(xl.XLNetForSequenceClassification, tmp_path, names)
    texts = {columns[0]: "the miller sold flour" for columns in TASKS[task].texts}
    output = pipeline("text-classification", folder)(dict(zip(("text", "text_pair"), texts.values(), strict=False)))
    right = expected[names.index((output[0] if isinstance(output, list) else output)["label"])]
    (tmp_path / "a.jsonl").write_text(json.dumps({**texts, "label": right}))
    assert xl.evaluate_task(folder, task, file=tmp_path / "a.jsonl", labels=labels)["accuracy"] == 1


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [16, 17])
@pytest.mark.parametrize("name", ["distilbert/distilbert-base-cased-distilled-squad", None])
def test_a_long_pair_is_cut_as_the_tokenizer_would_cut_it(name, length, side, classifier):
    tokenizer = AutoTokenizer.from_pretrained(hub_model(name) if name else classifier, truncation_side=side)
    texts = [" ".join(map(str, range(start, stop))) for start, stop in ((0, 300), (500, 700))]
    for pair in (texts, texts[::-1], texts[:1] * 2, (texts[0], "a"), ("a", texts[0])):
        ((feature,),) = TaskRunner(TASKS["rte"], tiny(xl.XLNetForSequenceClassification), tokenizer, length).features(
            [Text(*pair)]
        )
        assert feature.inputs["input_ids"].tolist() == tokenizer(*pair, truncation=True, max_length=length).input_ids
        assert feature.is_cut


@pytest.mark.parametrize("length", [8, 13, 40])
def test_every_word_of_a_long_text_is_trained_on_and_tagged_once(tagger, length):
    model, tokenizer = AutoModelForTokenClassification.from_pretrained(tagger), AutoTokenizer.from_pretrained(tagger)
    runner = TaskRunner(TASKS["token-classification"], model, tokenizer, length)
    words = ["the", "unaccountably" * 9, "miller", "sold", "flour"] * 12
    example = Sentence(words, target=[index % 3 for index in range(len(words))])
    (windows,) = runner.features([example])
    assert max(len(window.inputs["input_ids"]) for window in windows) <= length
    assert [label for window in windows for label in window.inputs["labels"] if label >= 0] == example.target
    outputs = [{"logits": torch.eye(3)[torch.tensor(own.inputs["labels"]).clamp(min=0)].numpy()} for own in windows]
    assert runner.format.decode(example, windows, outputs)["tags"] == [runner.format.names[n] for n in example.target]


@pytest.mark.parametrize(
    "text, expected",
    [("😀 Acme Flour.", "😀 Acme Flour"), (" ,Acme, Inc., ", "Acme, Inc"), ("the U.S.,", "the U.S."), ("", None)],
)
def test_a_stop_that_touches_a_name_is_no_part_of_it(text, expected, tagger, tmp_path):
    model = AutoModelForTokenClassification.from_pretrained(tagger)
    model.classifier.bias.data[2] = 100  # Every word continues one name.
    model.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(tagger).save_pretrained(tmp_path)
    (tmp_path / "a.txt").write_text(text + "\nThe end is here\n", encoding="utf-8")
    row, _ = xl.predict(tmp_path, tmp_path / "a.txt")["predictions"]
    found = [(entity["label"], entity["text"], text[entity["start"] : entity["end"]]) for entity in row["entities"]]
    assert found == [("ORG", expected, expected)] * bool(expected)


@pytest.mark.parametrize("tags", ["B-X I-X", "B_X I_X", "X-B X-I", "B I", "X X", "B-X E-X"])
def test_every_tagging_scheme_spells_the_same_entity(tags):
    names = ["O", *dict.fromkeys(tags.split())]
    model = tiny(xl.XLNetForTokenClassification, id2label=dict(enumerate(names)))
    runner = TaskRunner(TASKS["wnut17"], model, xl.XLNetTokenizer(REFERENCE / "spiece.model"))
    example = Sentence(["a", "b", "c"], target=[0, *map(names.index, tags.split())])
    scores = runner.task.score(runner.format, [example], [{"tags": ["O", *tags.split()]}])
    assert [(row["support"], row["f1"]) for row in scores["per_class"]] == [(1, 1)]


def test_a_trained_tagger_finds_the_entities_that_transformers_pipeline_finds(tmp_path):
    folder = hub_model("dslim/bert-base-NER")
    texts = [" ".join(row.text) for row in data_of("wnut17", shared("wnut17")).read("test", 12)[""].examples]
    texts.append("Angela Merkel, who left Berlin, met Tony Blair in Paris.")
    (tmp_path / "a.txt").write_text("\n".join(texts), encoding="utf-8")
    ours = [row["entities"] for row in xl.predict(folder, tmp_path / "a.txt")["predictions"]]
    theirs = pipeline("token-classification", folder, aggregation_strategy="first")(texts)
    assert [[(e["label"], e["start"], e["end"], e["score"]) for e in row] for row in ours] == [
        [(e["entity_group"], e["start"], e["end"], pytest.approx(e["score"], abs=1e-4)) for e in row] for row in theirs
    ]
    assert [entity["text"] for entity in ours[-1]] == ["Angela Merkel", "Berlin", "Tony Blair", "Paris"]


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


def test_each_predicted_row_says_whether_it_was_cut():
    run("finetune", max_length=8)
    Path("new.txt").write_text("coal\n" + "coal " * 9 + "\n")
    assert [row["truncated"] for row in xl.predict("out", "new.txt")["predictions"]] == [False, True]
    for options in ({"doc_stride": 3}, {"output_file": "a.csv", "output_dir": "b"}, {"labels": ["a", "b"]}):
        with pytest.raises(ValueError, match=list(options)[-1].replace("_", "-")):
            xl.predict("out", "new.txt", **options)


def test_parquet_s_columns_stay_arrow_arrays(classifier, monkeypatch):
    monkeypatch.setattr("transformers_xl.tables.reading.ARROW_BATCH", 2)
    levels = pyarrow.DictionaryArray.from_arrays([1, 0, 1], ["low", "high", "unused"], ordered=True)
    columns = {
        "text": ["coal", "", "flour"],
        "level": levels,
        "tensor": pyarrow.FixedShapeTensorArray.from_numpy_ndarray(torch.arange(12.0).view(3, 2, 2).numpy()),
        "until": pyarrow.array([0, 3_000_000, None], pyarrow.date32()),
    }
    parquet.write_table(pyarrow.table(columns), "in.parquet")
    xl.predict(classifier, "in.parquet", output_file="out.parquet")
    before, after = parquet.read_table("in.parquet"), parquet.read_table("out.parquet", columns=list(columns))
    assert after.equals(before) and after["level"].to_pandas().cat.categories.tolist() == ["low", "high", "unused"]
    assert xl.predict(classifier, "in.parquet")["predictions"][1]["until"] == "10183-09-21"
