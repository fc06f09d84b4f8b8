"""Writing tables."""

import csv

import pytest

from transformers_xl.tables import writing
from transformers_xl.tables.writing import write_table


def test_no_cell_becomes_a_formula(tmp_path):
    texts = ["=A1", "+1+A1", "-cmd", "@SUM(1)", "\t=1", " =1"]
    write_table(tmp_path / "out.csv", [{"text": text, "label": -1.5} for text in texts])
    with (tmp_path / "out.csv").open(newline="") as file:
        assert list(csv.reader(file))[1:] == [["'" + text, "-1.5"] for text in texts]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "p.jsonl").write_text("old")
    with pytest.raises(ZeroDivisionError):
        writing.write_table(tmp_path / "p.jsonl", ({"share": 1 / count} for count in (1, 0)))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
