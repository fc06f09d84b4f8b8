"""A long document's windows, and the passage that decided its prediction."""

import csv
import random

import numpy as np
import pytest
import torch
from helpers import saved_with_tokenizer, story
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import transformers_xl as xl
from transformers_xl.tasks.kinds.formats import Tokens
from transformers_xl.tasks.kinds.passages import deciding_window, window_spans, windows

CLASSES = [xl.XLNetForSequenceClassification, xl.TransfoXLForSequenceClassification]
TEXTS = ["  Café 😀 " + story(3 + number, number).replace("\n", " ") for number in range(6)]


def reading_in_segments(cls, folder, **options):
    return saved_with_tokenizer(cls, folder, n_layer=1, segment_len=12, **options)


def in_bert_s_layout(first, second):
    sides = np.array([-1, *[0] * first, -1, *[1] * second, *[-1] * bool(second)])
    return Tokens(np.arange(len(sides)), sides, sides, sides, sides)


def test_windows_fit_cover_the_text_and_hold_each_sentence_whole():
    draw = random.Random(0)
    for _ in range(300):
        length, first, second = draw.randint(8, 140), draw.randint(1, 500), draw.choice([0, 3, draw.randint(1, 500)])
        tokens = in_bert_s_layout(first, second)
        found = [set(window.ids) for window in windows(tokens, length)]
        assert set(map(len, found)) == {min(length, len(tokens.ids))}
        assert set.union(*found) == set(tokens.ids) and set.intersection(*found) >= set(tokens.at(-1))
        sentence, text = min(32, (length - 3) // 4), max(tokens.at(0), tokens.at(1), key=len)
        for start in draw.choices(range(len(text)), k=10):
            assert any(set(text[start : start + sentence]) <= window for window in found)


def test_a_short_question_is_in_every_window():
    tokens = in_bert_s_layout(200, 5)
    assert all(len(window.at(1)) == 5 for window in windows(tokens, 32))


@pytest.mark.parametrize(
    "log_odds, expected",
    [
        ([-6, -6, -6, 5, 4, -6, -6], 3),  # One sentence, in two windows.
        ([6, -6, -6, 5, -6, -6, -6], 0),  # Two sentences.
        ([1, 1, 1, 1, 1, 1, 7], 6),  # The rest leans the same way, but weakly.
        ([-6, -6, -1, -6, -6, -6, -6], 2),
        ([6, 6.2, 5.9, 6, 5, 6, 6], None),  # A label such as `none`.
        ([-6, -5.8, -6, -6, -6, -6, -6], None),
    ],
)
def test_a_window_decides_only_if_it_stands_out(log_odds, expected):
    spans = window_spans(in_bert_s_layout(40, 0), 12)
    assert deciding_window(spans, np.array(log_odds)) == expected


def logits_of(folder, texts):
    """Of each text, read in one piece."""
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        return torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in texts])


@pytest.mark.parametrize("cls", CLASSES)
def test_evidence_leaves_the_label_to_the_memory_and_points_into_the_text(cls, tmp_path):
    folder = reading_in_segments(cls, tmp_path, num_labels=3)
    *rows, short, blank = xl.predict(folder, [*TEXTS, " coal ", ""])["predictions"]
    for row, score in zip(rows, logits_of(folder, TEXTS).softmax(1).amax(1), strict=True):
        assert row["score"] == pytest.approx(float(score), abs=1e-4)
    found = [(row["text"], row["evidence"]) for row in rows if row["evidence"]["text"]]
    assert all(own["text"] == text[own["start"] : own["end"]] and len(own["text"].split()) <= 12 for text, own in found)
    assert len({own["start"] for _, own in found}) > 1
    assert short["evidence"] == {"start": 1, "end": 5, "text": "coal"}
    assert blank["evidence"] == {"start": None, "end": None, "text": None}
    xl.predict(folder, TEXTS, output_file=tmp_path / "a.csv")
    cells = csv.DictReader((tmp_path / "a.csv").read_text(encoding="utf-8").splitlines())
    assert [row["evidence.text"] or None for row in cells] == [row["evidence"]["text"] for row in rows]
    assert "evidence" not in xl.predict(folder, TEXTS, long_documents=False)["predictions"][0]


def by_window(folder, text):
    """Each window's logits, and its text."""
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    encoded = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    logits, texts = [], []
    for span in window_spans(Tokens.of(encoded[0]), 12):
        with torch.no_grad():
            logits.append(model(**{name: rows[:, [*span, -2, -1]] for name, rows in encoded.items()}).logits[0])
        texts.append(text[encoded.token_to_chars(span[0]).start : encoded.token_to_chars(span[-1]).end].strip())
    return torch.stack(logits), texts


def test_each_of_several_labels_has_its_own(tmp_path):
    folder = reading_in_segments(CLASSES[0], tmp_path, num_labels=12, problem_type="multi_label_classification")
    row, (logits, texts) = xl.predict(folder, TEXTS[-1:])["predictions"][0], by_window(folder, TEXTS[-1])
    assert [own["label"] for own in row["evidence_by_label"]] == row["labels"]
    found = {int(own["label"].removeprefix("LABEL_")): own["text"] for own in row["evidence_by_label"] if own["text"]}
    assert found == {label: texts[logits[:, label].argmax()] for label in found} and len(set(found.values())) > 1
    assert row["evidence"]["text"] == found.get(int(logits_of(folder, TEXTS[-1:]).argmax()))


def test_a_regression_s_is_the_window_that_moves_the_mean_most(tmp_path):
    folder = reading_in_segments(CLASSES[0], tmp_path, num_labels=1)
    for text, row in zip(TEXTS, xl.predict(folder, TEXTS)["predictions"], strict=True):
        logits, texts = by_window(folder, text)
        without = (logits.sum() - logits) / (len(logits) - 1)
        assert row["evidence"]["text"] == texts[(without - logits.mean()).abs().argmax()]


@pytest.mark.parametrize("cls", CLASSES)
def test_evidence_in_a_pair_names_its_text(cls, tmp_path):
    pairs = [{"sentence1": first, "sentence2": second} for first in TEXTS[:3] for second in ("", *TEXTS[3:])]
    pairs += [{"sentence1": "the", "sentence2": "the miller sold flour"}, {"sentence1": "the mill", "sentence2": ""}]
    rows = xl.predict(reading_in_segments(cls, tmp_path), pairs, task="rte")["predictions"]
    found = [(row, row["evidence"]) for row in rows if row["evidence"]["field"]]
    for row, own in found:
        assert row[own["field"]][own["start"] : own["end"]] == own["text"] != ""
    assert {own["field"] for _, own in found} == {"text", "text_pair"}
