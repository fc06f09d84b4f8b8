"""A long-document prediction names the passage that decided it."""

import csv
import random

import pytest
import torch
from helpers import saved_with_tokenizer, story
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import transformers_xl as xl

CLASSES = [xl.XLNetForSequenceClassification, xl.TransfoXLForSequenceClassification]
TEXTS = ["  Café 😀 " + story(3 + number, number).replace("\n", " ") for number in range(6)]


def reading_in_segments(cls, folder, **options):
    return saved_with_tokenizer(cls, folder, n_layer=1, segment_len=12, **options)


def by_segment(folder, *texts):
    """Each segment's logits and its tokens' characters, from calling the model on one segment after another."""
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    encoded = AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    closing = 2 if model.config.model_type == "xlnet" else 0
    length, mems, logits, spans = encoded.input_ids.shape[1], None, [], []
    for start in range(0, length - closing, 12 - closing):
        own = range(start, min(start + 12 - closing, length - closing))
        inputs = {name: rows[:, [*own, *range(length - closing, length)]] for name, rows in encoded.items()}
        with torch.no_grad():
            output = model(**inputs, mems=mems, use_cache=True)
        mems = output.mems
        logits.append(output.logits[0])
        spans.append([span for token in own if (span := encoded.token_to_chars(token))])
    return torch.stack(logits), spans


def passage(text, spans):
    return text[spans[0].start : spans[-1].end].strip()


@pytest.mark.parametrize("cls", CLASSES)
def test_a_class_s_evidence_is_the_segment_with_its_highest_logit(cls, tmp_path):
    folder = reading_in_segments(cls, tmp_path, num_labels=3)
    *rows, short, blank = xl.predict(folder, [*TEXTS, " coal ", ""])["predictions"]
    for text, row in zip(TEXTS, rows, strict=True):
        logits, spans = by_segment(folder, text)
        found = row["evidence"]
        assert found["text"] == text[found["start"] : found["end"]] == passage(text, spans[logits.amax(1).argmax()])
    assert len({row["evidence"]["start"] for row in rows}) > 1
    assert (
        short["evidence"]
        == {"start": 1, "end": 5, "text": "coal"}
        == xl.predict(folder, [" coal "])["predictions"][0]["evidence"]
    )
    assert blank["evidence"] == {"start": None, "end": None, "text": None}
    xl.predict(folder, TEXTS, output_file=tmp_path / "a.csv")
    cells = csv.DictReader((tmp_path / "a.csv").read_text(encoding="utf-8").splitlines())
    assert [row["evidence.text"] for row in cells] == [row["evidence"]["text"] for row in rows]
    assert "evidence" not in xl.predict(folder, TEXTS, long_documents=False)["predictions"][0]


def test_each_of_several_labels_has_its_own(tmp_path):
    folder = reading_in_segments(CLASSES[0], tmp_path, num_labels=12, problem_type="multi_label_classification")
    row = xl.predict(folder, TEXTS[-1:])["predictions"][0]
    logits, spans = by_segment(folder, TEXTS[-1])
    wanted = {f"LABEL_{n}": passage(TEXTS[-1], spans[own.argmax()]) for n, own in enumerate(logits.T) if own.max() > 0}
    assert {own["label"]: own["text"] for own in row["evidence_by_label"]} == wanted and len(wanted) > 1
    assert row["evidence"]["text"] == wanted[f"LABEL_{logits.amax(0).argmax()}"]


def test_a_regression_s_is_the_segment_that_moves_the_mean_most(tmp_path):
    folder = reading_in_segments(CLASSES[0], tmp_path, num_labels=1)
    for text, row in zip(TEXTS, xl.predict(folder, TEXTS)["predictions"], strict=True):
        logits, spans = by_segment(folder, text)
        by_token = [[float(value)] * len(own) for value, own in zip(logits, spans, strict=True)]
        without = [torch.tensor(sum(by_token[:n] + by_token[n + 1 :], [])).mean() for n in range(len(spans))]
        assert row["evidence"]["text"] == passage(text, spans[(torch.stack(without) - row["label"]).abs().argmax()])


@pytest.mark.parametrize("cls", CLASSES)
def test_evidence_in_a_pair_names_its_text(cls, tmp_path):
    pairs = [{"sentence1": first, "sentence2": second} for first in TEXTS[:3] for second in ("", *TEXTS[3:])]
    rows = xl.predict(reading_in_segments(cls, tmp_path), pairs, task="rte")["predictions"]
    for row, found in ((row, row["evidence"]) for row in rows):
        assert row[found["field"]][found["start"] : found["end"]] == found["text"] != ""
    assert {row["evidence"]["field"] for row in rows} == {"text", "text_pair"}


def test_a_trained_model_points_at_the_word_that_decides(tmp_path):
    draw, rows = random.Random(0), []
    for number in range(300):
        words = story(3, number).split()
        words.insert(draw.randrange(len(words)), "fire" if number % 2 else "the")
        rows.append({"text": " ".join(words), "label": number % 2})
    # Without a memory, no later segment can know of the word.
    sizes = {"d_model": 32, "d_inner": 32, "n_layer": 1, "dropout": 0.0, "mem_len": 0}
    options = {"config_overrides": sizes, "learning_rate": 5e-3}
    options |= {"long_documents": True, "max_length": 8, "num_train_epochs": 8, "save_strategy": "no"}
    xl.finetune(
        task="classification",
        preset="transfo-xl-tiny",
        tokenizer="word",
        train_file=rows[60:],
        output_dir=tmp_path,
        **options,
    )
    found = xl.predict(tmp_path, rows[1:60:2])["predictions"]
    hits = [row["label"] == "1" and "fire" in row["evidence"]["text"] for row in found]
    assert sum(hits) >= 0.8 * len(hits)
