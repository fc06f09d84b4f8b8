"""Records come from a parser, and a file with two readings is refused with the flag that settles it."""

import bz2
import csv
import gzip
import lzma
import tarfile
import zipfile

import pytest
from task_files import CASES, fields, read, unlabelled

ROWS = [("café", "a"), ("plain", "b")]
TABLE = "text,label\ncafé,a\nplain,b\n"


def rows_of(path, task="classification", **options):
    return fields(read(task, path, **options), "text", "label")


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("title", [[], [["A title\nin two lines"], []]])
def test_any_cell_may_have_a_line_break(delimiter, quoting, title, tmp_path):
    rows = [("one\ntext,label\ntwo", "a"), ('said "no"', "b")]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        table = [*title, ["id", "date\nsent", "text", "gold\nlabel"], *([7, "May", *row] for row in rows)]
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(table)
    assert rows_of(tmp_path / "a.csv", label="gold label") == rows
    assert [row.text for row in unlabelled("classification", tmp_path / "a.csv")] == [text for text, _ in rows]


def test_stray_quotes_never_join_rows(saved):
    path = saved("a.tsv", 'label\ttext\na\t"opens\nb\nc\tcloses"\nd\tlast\n')
    with pytest.raises(ValueError, match="row 3 has 1 fields.*--dialect tab.*--dialect unquoted-tab"):
        unlabelled("classification", path)
    assert rows_of(path, dialect="tab") == [("opens\nb\nc\tcloses", "a"), ("last", "d")]
    path = saved("b.tsv", 'text\tlabel\tnote\n"opens\ta\t\nshort\tb\ncloses"\ta\t\nlast\tb\t\n')
    assert [text for text, _ in rows_of(path, dialect="unquoted-tab")] == ['"opens', "short", 'closes"', "last"]
    path = saved("c.tsv", 'a\t"opens, and\nb\tgoes, on\na\tends, here\n')
    assert rows_of(path, text="2", label="1") == [('"opens, and', "a"), ("goes, on", "b"), ("ends, here", "a")]


def test_two_delimiters_that_fit_a_file_without_a_header(saved):
    path, columns = saved("a.csv", "flat;1,5\nhouse;2,5\n"), {"text": "1", "label": "2"}
    with pytest.raises(ValueError, match="--dialect comma or --dialect semicolon"):
        rows_of(path, "regression", **columns)
    assert rows_of(path, "regression", dialect="semicolon", **columns) == [("flat", "1,5"), ("house", "2,5")]


@pytest.mark.parametrize(
    "content, is_doubtful",
    [
        ("text\tlabel\na\t12,5\nb\t1.200\n", True),
        ("text,label\na,950\nb,1.200\n", True),
        ("text;label\na;4.500\nb;1.200\n", True),
        ("text,label\na,4.500\nb,1.200\n", False),
        ("text;label\na;0.125\nb;1.200\n", False),
    ],
)
def test_a_point_that_may_mark_thousands(content, is_doubtful, saved):
    if is_doubtful:
        with pytest.raises(ValueError, match="row 3 has the label '1.200'.*1200 or 1.2000"):
            rows_of(saved("a.csv", content), "regression")
    else:
        assert rows_of(saved("a.csv", content), "regression")[1] == ("b", "1.200")


def test_a_first_line_that_only_looks_like_a_header(saved):
    def texts(content, **options):
        return [row.text for row in unlabelled("classification", saved("a.txt", content), **options)]

    for lines in (["Text, images and sound", "are here"], ["Text,\xa0images", "x" * 200_000], ["x" * 200_000]):
        assert texts("\n".join(lines)) == lines
    even = "Text, images\nyes, please\nno, thanks\n"
    with pytest.raises(ValueError, match="--header or --no-header"):
        texts(even)
    assert texts(even, header=True) == ["yes", "no"] and texts(even, header=False) == even.splitlines()

    def words(name, content, **options):
        return unlabelled("ner", saved(name, content), **options)[0].text

    treebank = "1\tWord\tword\tNOUN\tNN\t_\t2\tnsubj\t_\tNote=1\n2\tspread\tspread\tVERB\tVBD\t_\t0\troot\t_\t_\n"
    assert words("a.conllu", treebank) == words("a.conll", "Word NN\nspread VBD\n", header=False) == ["Word", "spread"]
    assert words("a.conll", "Word POS\nspread VBD\n") == ["spread"]
    with pytest.raises(ValueError, match="--header or --no-header"):
        words("a.conll", "Word NN\nspread VBD\n")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_the_encoding_is_named_and_never_guessed(encoding, tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(TABLE.encode(encoding)))
    assert rows_of(tmp_path / "a.csv.gz", encoding=encoding.removesuffix("-sig")) == ROWS
    if encoding == "cp1252":
        with pytest.raises(ValueError, match="a.csv.gz is not UTF-8.*--encoding"):
            rows_of(tmp_path / "a.csv.gz")
    else:  # These begin with a byte-order mark.
        assert rows_of(tmp_path / "a.csv.gz") == ROWS


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("a.csv", {"encoding": "klingon"}, "not an encoding"),
        ("a.csv", {"dialect": "excel"}, "must be one of"),
        ("a.csv", {"header": False}, "by number"),
        ("a.parquet", {"encoding": "cp1252"}, "no effect"),
        ("a.xlsm", {"dialect": "tab"}, "no effect"),
        ("a.jsonl", {"dialect": "tab"}, "no effect"),
    ],
)
def test_a_reading_option_that_cannot_apply(name, options, message, saved):
    with pytest.raises(ValueError, match=message):
        rows_of(saved(name, TABLE), **options)


def test_an_archive_is_read_whole_or_refused(tmp_path, saved):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("__MACOSX/._a.jsonl", b"\0\5")
        archive.writestr("data/a.jsonl", '{"text": "café", "label": "a"}\n{"text": "plain", "label": "b"}')
    assert rows_of(tmp_path / "a.zip") == ROWS
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("data/b.jsonl", "{}")
    for name in ("a.tar.gz", "a.tgz"):
        with tarfile.open(tmp_path / name, "w:gz") as archive:
            archive.add(saved("a.csv", TABLE), "a.csv")
    for name in ("a.zip", "a.tar.gz", "a.tgz"):
        with pytest.raises(ValueError, match=f"{name} is an archive.*Unpack"):
            rows_of(tmp_path / name)


@pytest.mark.parametrize("suffix, pack", [("gz", gzip), ("xz", lzma), ("bz2", bz2), ("zip", gzip)])
def test_a_corrupt_file_is_named(suffix, pack, tmp_path):
    packed, path = pack.compress(TABLE.encode() * 9), tmp_path / f"a.csv.{suffix}"
    for damaged in (packed[:30], packed[:20] + bytes(20) + packed[40:], b"not packed at all"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"a.csv.{suffix} is truncated or corrupt"):
            rows_of(path)


@pytest.mark.parametrize("content", [(CASES / "kinds.csv").read_text(), ",format,note\n0,,a\n\n1,text,b\n2,photo,c\n"])
def test_a_cell_of_data_is_no_header(content, saved):
    with pytest.raises(ValueError, match="row 1 has no column 'text'"):
        unlabelled("classification", saved("a.csv", content))


def test_columns_by_number(saved):
    rows = fields(read("classification", CASES / "no-header.tsv", text="2", label="1"), "text", "label")
    assert len(rows) == 4 and rows[0] == ("the bread was fresh", "pos")
    for name, content, options in [
        ("digits.csv", "1,a\n2,b\n", {"text": "2", "label": "1"}),
        ("header.csv", "stars;review\n1;a\n2;b\n", {"text": "2", "label": "1", "header": True}),
        ("mixed.csv", "label,review\n1,a\n2,b\n", {"text": "2"}),
        ("pandas.csv", ",0,1\n0,a,1\n1,b,2\n", {"text": "0", "label": "1"}),
    ]:
        assert fields(read("classification", saved(name, content), **options), "text", "label") == [
            ("a", "1"),
            ("b", "2"),
        ]
