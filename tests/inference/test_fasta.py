"""A FASTA record is one row, in every job that reads a corpus or scores a file."""

import gzip
from pathlib import Path

import pytest
from helpers import run_cli
from short_runs import run

import transformers_xl as xl
from transformers_xl.language.sources import Source

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")
PROTEINS = ["MKTAYIAKQR" * 2, "GAVLI", "MKV*"]
FASTA = ";old comment\n>sp|P1|ONE first, text\nMKTAYIAKQR\nmktayiakqr \n\n>empty\n>two\nGAVLI\n>three\nMK\nV*"


@pytest.mark.parametrize("name", ["a.fasta", "a.FA", "a.txt", "a", "a.faa.gz"])
@pytest.mark.parametrize("start, line_end", [("", "\n"), ("\ufeff", "\r\n")])
def test_a_record_is_one_row_and_one_document(name, start, line_end):
    content = (start + FASTA.replace("\n", line_end)).encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert list(Source.at(name, "text").text_rows()) == PROTEINS
    tokenizer = xl.TransfoXLTokenizer.from_text(PROTEINS, "char")
    corpus = xl.Corpus.from_file(name, tokenizer)
    assert tokenizer.decode(corpus[:]).split() == PROTEINS
    assert corpus.starts_document(slice(0, len(corpus))).sum() == 3


@pytest.mark.parametrize("name, text", [("a.txt", "> Is it so\nIt is\n"), ("a.md", "> one\n"), ("a.fa", "salam\n>\n")])
def test_prose_is_not_taken_for_fasta(name, text):
    Path(name).write_text(text)
    assert list(Source.at(name, "text").text_rows()) == text.splitlines()


def test_proteins_are_pretrained_on_and_scored_by_name(capsys):
    Path("a.fasta").write_text("\n".join([FASTA] * 4))
    Path("a.txt").write_text("\n".join(PROTEINS * 4))
    options = {"by_row": True, "tokenizer": "char", "vocab_size": None, "max_steps": 1}
    for name in ("a.fasta", "a.txt"):
        run("pretrain", f"from-{name}", train_file=name, **options)
    named, plain = (
        run_cli(capsys, "score", "--model", f"from-{n}", "--file", n)["scores"] for n in ("a.fasta", "a.txt")
    )
    assert [row.pop("name") for row in named] == ["sp|P1|ONE first, text", "two", "three"] * 4
    assert named == plain
