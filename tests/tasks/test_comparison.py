"""`compare`: transformers' own XLNet against ours."""

import json
import shutil

import pytest
from helpers import REFERENCE, cli_error, run_cli, saved_with_tokenizer, story
from stock_models import saved_by_stock

import transformers_xl as xl

LINES = list(filter(None, story(9).splitlines()))
HEADS = [name for name in xl.__all__ if name.startswith("XLNetFor")] + ["XLNetModel", "XLNetLMHeadModel"]


def rows_for(name, folder):
    asked = {"question": "who sold _", "options": ["coal", "the old wheel"]}
    rows = [{"context": line} | asked if "Choice" in name or "Question" in name else {"text": line} for line in LINES]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", HEADS)
def test_nothing_changes_for_a_stock_model(name, side, tmp_path):
    saved_by_stock(tmp_path, name)
    report = xl.compare(tmp_path, rows_for(name, tmp_path), padding_side=side, batch_size=3)
    assert (report["rows"], report["changed_encodings"], report["changed_labels"]) == (len(LINES), 0, 0)
    assert 0 < report["max_logit_difference"] < 1e-4 and report["speedup"] > 0 and not report["first_differences"]


def test_differences_are_counted_and_shown(tmp_path, capsys):
    saved_by_stock(tmp_path / "model", num_labels=1)
    (tmp_path / "other").mkdir()
    shutil.copy(REFERENCE / "spiece.model", tmp_path / "other")  # As on the Hub, where only ours gives segment ids.
    arguments = "--model", tmp_path / "model", "--file", rows_for("", tmp_path), "--max-samples", 3
    assert run_cli(capsys, "compare", *arguments)["changed_labels"] == 0
    report = run_cli(capsys, "compare", *arguments, "--tokenizer", tmp_path / "other")
    assert report["changed_encodings"] == report["changed_labels"] == 3 and report["max_logit_difference"] > 1e-3
    assert [(row["row"], row["text"]) for row in report["first_differences"]] == list(enumerate(LINES[:3], start=1))


def test_only_xlnet_can_be_compared(tmp_path, capsys):
    folder = saved_with_tokenizer(xl.TransfoXLModel, tmp_path)
    assert "is for XLNet" in cli_error(capsys, "compare", "--model", folder, "--file", rows_for("", tmp_path))


def test_a_long_document_model_is_refused(tmp_path, capsys):
    folder = saved_with_tokenizer(xl.XLNetForSequenceClassification, tmp_path, segment_len=8)
    assert "in segments" in cli_error(capsys, "compare", "--model", folder, "--file", rows_for("", tmp_path))
