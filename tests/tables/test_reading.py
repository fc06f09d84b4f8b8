"""Users' tables, as they really save them."""

import json
import re

import pyarrow
import pytest
from helpers import REFERENCE, cli_error, run_cli
from pyarrow import parquet
from transformers import AutoConfig

from transformers_xl.tables.files import File
from transformers_xl.tables.reading import read_table

CLEAN_ROWS = [("NA", "007"), ("007", "NA"), ('He said "no", twice; café', "007"), ("two\nlines", "NA"), ("=1+1", "NA")]
CLEAN = 'text,label\nNA,007\n007,NA\n"He said ""no"", twice; café",007\n"two\nlines",NA\n=1+1,NA\n'
SEMICOLONS = CLEAN.replace(",label", ";label").replace(",007", ";007").replace(",NA", ";NA")
FORMS = {
    "clean.csv": CLEAN,
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";label", "\tlabel").replace(";007", "\t007").replace(";NA", "\tNA"),
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "empty rows.csv": "\n" + CLEAN.replace("007\n007", "007\n\n,\n007") + " , \n",
    "title.CSV": "Reviews, with text and label\nExported today,\n\n" + CLEAN,
    "case.csv": CLEAN.replace("text,label", " TEXT , Label"),
    "records.jsonl": "\n\n".join(json.dumps({"Text": text, "label": label}) for text, label in CLEAN_ROWS),
    "array.json": json.dumps([{"text": text, "label": label} for text, label in CLEAN_ROWS], indent=1),
    "columns.parquet": None,
}
COLUMNS = {"text": ["text"], "label": ["label"]}


def finetune_command(tmp_path, *options, task="classification"):
    start = ["--preset", "xlnet-tiny", "--tokenizer", REFERENCE / "spiece.model", "--config-overrides", "d_model=16"]
    return [
        "finetune",
        *start,
        "--task",
        task,
        "--train-file",
        tmp_path / "train.csv",
        "--output-dir",
        tmp_path / "model",
        *options,
    ]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_rows(name, tmp_path):
    if FORMS[name] is None:
        parquet.write_table(
            pyarrow.table(dict(zip(COLUMNS, zip(*CLEAN_ROWS, strict=True), strict=True))), tmp_path / name
        )
    else:
        (tmp_path / name).write_bytes(FORMS[name].encode())
    assert [tuple(row.values.values()) for row in read_table(File(tmp_path / name), COLUMNS)] == CLEAN_ROWS


def test_quotation_marks_in_a_data_set_s_tsv_are_text(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tlabel\n"opens\ta\nplain\tb\ncloses"\ta\n')
    assert [row.values["text"] for row in read_table(File(tmp_path / "a.tsv"), COLUMNS)] == [
        '"opens',
        "plain",
        'closes"',
    ]


@pytest.mark.parametrize(
    "train, valid, message",
    [
        ("review,label\na,b\n", CLEAN, "train.csv, row 1 has no column 'text'.*--text-column"),
        ("text,label\na,x\nb, \nc,y\n", CLEAN, "train.csv, row 3 has an empty label"),
        ("text,label\na,x\n,y\nc,y\n", CLEAN, "train.csv, row 3 has a label but no text"),
        (CLEAN, "text,label\na,NA\n\nb,7\n", "valid.csv, row 4 has the label '7', which was not seen"),
        ("text,label\na,Pos\nb,neg\nc,pos\n", CLEAN, "row 4 has the label 'pos'.*row 2 spells it 'Pos'"),
        ("text,label\na,pos\nb,neg\nc,pos.\n", CLEAN, r"row 4 has the label 'pos\.'.*row 2 spells it 'pos'"),
        ("text,label\nwell, yes,pos\n", CLEAN, "train.csv, row 2 has 3 fields"),
        ('text,label\n"open,pos\nb,neg\n', CLEAN, "train.csv, row 2 has a stray quotation mark"),
        ("text,label\n", CLEAN, "train.csv has no rows"),
        ("text,label\na,x\nb,x\n", CLEAN, "needs 2 to"),
    ],
)
def test_mistakes_are_named_before_training(train, valid, message, tmp_path, capsys):
    (tmp_path / "train.csv").write_text(train)
    (tmp_path / "valid.csv").write_text(valid)
    assert re.search(
        message, cli_error(capsys, *finetune_command(tmp_path, "--validation-file", tmp_path / "valid.csv"))
    )
    assert not list(tmp_path.glob("model/*"))


def test_label_names_and_columns_come_back_from_predict(tmp_path, capsys):
    (tmp_path / "train.csv").write_text(CLEAN.replace("text,label", "Review,Mood"))
    columns = ["--text-column", "review", "--label-column", "mood", "--max-length", 8]
    report = run_cli(
        capsys,
        *finetune_command(
            tmp_path, *columns, "--num-train-epochs", 60, "--learning-rate", 1e-2, "--save-strategy", "no"
        ),
    )
    assert report["train_truncated"] == 2 and AutoConfig.from_pretrained(tmp_path / "model").id2label == {
        0: "007",
        1: "NA",
    }
    command = ["predict", "--model", tmp_path / "model", "--file", tmp_path / "train.csv"]
    assert [(row["text"], row["label"]) for row in run_cli(capsys, *command)["predictions"]] == CLEAN_ROWS
    run_cli(capsys, *command, "--output-file", tmp_path / "out.csv")
    assert list(read_table(File(tmp_path / "out.csv"), COLUMNS))[-1].values["text"] == "'=1+1"
    assert "--overwrite" in cli_error(capsys, *command, "--output-file", tmp_path / "out.csv")
    run_cli(capsys, *command, "--output-dir", tmp_path)
    assert "--overwrite" in cli_error(capsys, *command, "--output-dir", tmp_path)


def test_regression_reads_decimal_commas_unless_they_are_ambiguous(tmp_path, capsys):
    for name, text in (("train.csv", "a"), ("valid.csv", "a b")):
        (tmp_path / name).write_text(f"text;label\n{text};1,5\nb;-2\n")
    assert run_cli(
        capsys,
        *finetune_command(
            tmp_path, "--validation-file", tmp_path / "valid.csv", "--learning-rate", 0, task="regression"
        ),
    )["mse"] == pytest.approx(3.125, abs=0.1)
    (tmp_path / "train.csv").write_text("text;label\na;1,500\n")
    assert "decimals or thousands" in cli_error(
        capsys, *finetune_command(tmp_path, "--overwrite-output-dir", task="regression")
    )
