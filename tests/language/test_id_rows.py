"""Corpora whose rows are token ids."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from rows_of_ids import ROWS, write_rows
from short_runs import run
from transformers import AutoModelForCausalLM

import transformers_xl as xl

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "lists.csv", "arrays.csv", "bare.tsv", "dataset"])
def test_each_row_of_ids_is_a_document(name):
    if name == "dataset":
        corpus = xl.Corpus.from_dataset(datasets.Dataset.from_dict({"input_ids": ROWS}))
    else:
        corpus = xl.Corpus.from_file(write_rows(name))
    documents = np.split(corpus[:], np.flatnonzero(corpus.starts_document(slice(0, len(corpus))))[1:])
    assert [document.tolist() for document in documents] == ROWS


@pytest.mark.parametrize(
    "cell, message", [([1, -2], "row 2 holds the id -2"), ([1, 2.5], "row 2 holds '2.5'"), ([[1]], "row 2 holds")]
)
def test_a_row_that_is_no_ids_is_named(cell, message):
    Path("rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ([1, 2], cell)))
    with pytest.raises(ValueError, match=message):
        xl.Corpus.from_file("rows.jsonl")


def test_with_resets_the_score_is_that_of_each_row_alone():
    run(
        "train",
        train_file=write_rows("rows.jsonl", column="items"),
        text_column="items",
        reset_documents=True,
        mem_len=16,
    )
    model = AutoModelForCausalLM.from_pretrained("out")
    alone = sum(model(torch.tensor([row]), labels=torch.tensor([row])).loss.item() * (len(row) - 1) for row in ROWS)
    results = xl.evaluate_file("out", "rows.jsonl", text_column="items")
    assert results["tokens"] == sum(len(row) - 1 for row in ROWS)
    assert results["loss"] == pytest.approx(alone / results["tokens"], abs=1e-5)
