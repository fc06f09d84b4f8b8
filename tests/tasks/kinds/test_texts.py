"""Tables of texts with their labels, and how texts are cut."""

import re

import pytest
from task_files import CASES, data_of, fields, read


def test_gaps_and_half_characters_are_counted(saved):
    pairs = read("classification", CASES / "pairs.tsv", text="first", pair="second")
    assert len(pairs.examples) == 3 and re.match(r"1 with one side.*row 3", dict(pairs.report.notes())["kept"])
    rows = [{"text": "ok \ud83d", "label": 1}, {"label": 0}, *[{"text": "fine", "label": 0}] * 10]
    reading = read("classification", saved("a.jsonl", rows))
    assert reading.examples[0].text == "ok \ufffd" and len(reading.examples) == 11
    assert (reading.report.total("repaired"), reading.report.total("skipped")) == (1, 1)


def test_one_label_in_a_list(saved):
    rows = [{"text": "x", "label": ["pos"]}, {"text": "y", "label": {"choices": ["neg"]}}]
    assert fields(read("classification", saved("a.jsonl", rows)), "label") == [("pos",), ("neg",)]


@pytest.mark.parametrize(
    "labels, footer, is_data",
    [
        ("1.5 2 4", "Total;7,5", False),
        ("1 2 4", "Average:;2.33", False),
        ("good bad good", "Count;3", False),
        ("1 3 5", "average;3", True),
        ("1.5 2 4", "total;1", True),
        ("good bad good", "mean;bad", True),
    ],
)
def test_a_spreadsheet_s_footer_is_no_example(labels, footer, is_data, tmp_path):
    (tmp_path / "a.csv").write_text("text;label\n" + "".join(f"a text;{label}\n" for label in labels.split()) + footer)
    assert len(data_of("regression", files={"train": tmp_path / "a.csv"}).read("train")[""].examples) == 3 + is_data


@pytest.mark.parametrize("footer", ["Total,7\nAverage,2.33\n", "Min,1\nMax,4\n\nSum,7\n"])
def test_a_footer_may_have_several_rows(footer, saved):
    part = read("regression", saved("a.csv", "text,label\na,1\nb,2\nc,4\n" + footer))
    assert fields(part, "text") == [("a",), ("b",), ("c",)] and part.report.total("skipped") == footer.count(",")
