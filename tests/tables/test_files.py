"""A file as people save it gives every job the clean file's rows, or a message that names the cause."""

import datetime
import io
import json
import zipfile

import openpyxl
import pytest
from task_files import fields, read, unlabelled
from transformers import ByT5Tokenizer

import transformers_xl as xl

ROWS = [("café, yes", "a"), ("plain words", "b")]
CSV = 'text,label\r\n"café, yes",a\r\nplain words,b\r\n'
TSV = "text\tlabel\r\ncafé, yes\ta\r\nplain words\tb\r\n"
JSON_LINES = "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in ROWS)
FIRST, SECOND = '"text","label"\r\n"café, yes",a\r\n', '"text","label"\r\nplain words,b\r\n'


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def with_a_cut_sheet(book):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(book)) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).partition(b"</row>")[0])
    return file.getvalue()


def written(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


READ = {
    "book.xlsx": workbook(data=[["text", "label"], *ROWS]),
    "title.xlsx": workbook(notes=[["Sent in May"]], data=[["Reviews"], [], [" Text", "LABEL"], ROWS[0], [], ROWS[1]]),
    "note.xlsx": workbook(data=[["text", "label"], *ROWS, [None, None, None, "Checked in May"]]),
    "unicode text.txt": TSV.encode("utf-16"),
    "big-endian.csv": ("\ufeff" + CSV).encode("utf-16-be"),
    "joined.csv": f"\ufeff{FIRST}\ufeff{SECOND}",
    "joined by copy.csv": f"{FIRST}{SECOND}\x1a",
    "joined titles.csv": f"sep=,\r\n{FIRST}sep=,\r\n{SECOND.replace('text', 'Text')}",
    "joined.jsonl": "".join("\ufeff" + line for line in JSON_LINES.splitlines(keepends=True)),
    "title.txt": "Reviews of May\n\n" + TSV,
    "lines.txt": JSON_LINES,
}


@pytest.mark.parametrize("name", READ)
def test_every_job_reads_the_same_rows(name, tmp_path):
    path, texts, tokenizer = written(tmp_path, name, READ[name]), [text for text, _ in ROWS], ByT5Tokenizer()
    assert fields(read("classification", path), "text", "label") == ROWS
    assert [example.text for example in unlabelled("classification", path)] == texts
    assert xl.Corpus.from_file(path, tokenizer)[:].tolist() == sum(tokenizer(texts).input_ids, [])


REFUSED = {
    "no mark.csv": (CSV.encode("utf-16-le"), "full of NULs"),
    "utf-32.csv": (CSV.encode("utf-32"), "full of NULs.*UTF-32"),
    "bad byte.csv": (CSV.encode() + b"more,b\n" * 50_000 + b"caf\xe9,a\n", "not UTF-8.*line 50004"),
    "markdown.csv": ("| text | label |\n| --- | :-: |\n| plain | b |\n", "Markdown"),
    "markdown.tsv": ("text | label\n---|---\nplain | b\n", "Markdown"),
    "sqlcmd.csv": ("text,label\n----,-----\nplain,b\n", "row 2 is a line under the header"),
    "psql.csv": (" text | label\n------+------\n plain | b\n", "row 2 is a line under the header"),
    "pandas.json": (json.dumps({"text": {"0": "a"}, "label": {"0": "b"}}), "orient='records'"),
    "cut sheet.xlsx": (with_a_cut_sheet(READ["book.xlsx"]), "cut sheet.xlsx is truncated"),
    "fence.csv": (f"Here it is:\n```csv\n{CSV}```\n", "row 6 is a fence"),
    "swapped.csv": (CSV + "label,text\na,more\n", "row 4 is a second header"),
    "apostrophes.csv": ("text,label\n'café, yes','a'\n'it''s','b'\n", "apostrophes"),
    "all apostrophes.csv": ("'text';'label'\n'yes';'a'\n'no';'b'\n", "apostrophes"),
    "splits.json": (json.dumps({"train": [{"text": "a"}], "test": [{"text": "b"}]}, indent=1), "'train', 'test'"),
    "sheets.xlsx": (workbook(a=[["text", "label"], *ROWS], b=[["text", "label"], *ROWS]), "sheets.*'a', 'b'"),
    "cut.xlsx": (READ["book.xlsx"][:-99], "cut.xlsx is truncated"),
    "old.xls": (b"", "Save it as .xlsx"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_every_job_names_the_cause(name, tmp_path):
    content, message = REFUSED[name]
    path = written(tmp_path, name, content)
    for job in (read, unlabelled, lambda _, path: xl.Corpus.from_file(path, ByT5Tokenizer())):
        with pytest.raises(ValueError, match=message):
            job("classification", path)


def test_a_workbook_s_numbers_are_numbers(tmp_path):
    rows = [["text", "label", "sent"], [7, 950.0, datetime.date(2024, 3, 1)], ["a_x000D_b", 1.234]]
    path = written(tmp_path, "a.xlsx", workbook(data=rows))
    assert fields(read("regression", path), "text", "label") == [("7", "950"), ("a\rb", "1.234")]
    assert [row.record["sent"] for row in unlabelled("regression", path)] == [datetime.datetime(2024, 3, 1), ""]


def test_the_header_comes_from_the_sheet_that_is_read(tmp_path):
    path = written(tmp_path, "a.xlsx", workbook(notes=[["text"], ["Sent in May"]], data=[[], ["text", "mood"], *ROWS]))
    assert fields(read("classification", path, label="2"), "text", "label") == ROWS


def test_a_missing_workbook_is_not_called_corrupt(tmp_path):
    with pytest.raises(FileNotFoundError, match="a.xlsx"):
        xl.Corpus.from_file(tmp_path / "a.xlsx", ByT5Tokenizer())


def test_a_titled_table_with_a_footnote_is_not_taken_for_prose(tmp_path):
    path = written(tmp_path, "a.txt", f"Reviews of May\n{TSV}Source: our shop\n")
    with pytest.raises(ValueError, match="--header or --no-header"):
        xl.Corpus.from_file(path, ByT5Tokenizer())


def test_a_text_that_only_mentions_columns_stays_a_text(tmp_path):
    tokenizer = ByT5Tokenizer()
    for name, content in [("a.py", "text,label\nf(a,b)\n"), ("a.txt", '{"level": 1}\n'), ("b.txt", "Text\nmore\n")]:
        assert xl.Corpus.from_file(written(tmp_path, name, content), tokenizer)[:].tolist() == tokenizer.encode(content)
    path = written(tmp_path, "c.txt", TSV)
    assert xl.Corpus.from_file(path, tokenizer, header=False)[:].tolist() == tokenizer.encode(TSV)
