"""Finding a task's splits, and keeping them apart."""

from collections import Counter
from pathlib import Path

import pytest
from helpers import saved_with_tokenizer
from task_files import data_of
from transformers import AutoTokenizer

import transformers_xl as xl
from transformers_xl.tasks.catalogue import TASKS
from transformers_xl.tasks.kinds.texts import Text
from transformers_xl.tasks.splits import hold_out

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


def found(*names, task="token-classification"):
    Path("data").mkdir()
    for name in names:
        Path("data", name).touch()
    data = data_of(task, "data")
    return [data.sources(split)[""].path.name for split in ("train", "validation", "test")]


@pytest.mark.parametrize(
    "names",
    [
        ["devices_train.conll", "devices_valid.conll", "devices_test.conll"],
        ["wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated"],
        ["contestTraining.txt", "contestDevSet.TXT", "CONTEST-TEST.txt"],
    ],
)
def test_whole_words_name_the_splits(names):
    assert found(*names, "restraint.txt") == names


@pytest.mark.parametrize(
    "task, names, message",
    [
        ("token-classification", ["train1.conll", "train2.conll"], "several files.*train1.conll, train2.conll"),
        ("token-classification", ["train_dev.conll"], "fits the splits train and validation"),
        ("classification", ["train.csv", "dev.csv", "valid.jsonl"], "several files.*dev.csv, valid.jsonl"),
    ],
)
def test_an_ambiguous_folder_is_refused(task, names, message):
    with pytest.raises(ValueError, match=message):
        found(*names, task=task)


def test_twins_stay_on_one_side():
    spellings = ("café no {}", "café no {} ", " Café  no {}", "cafe\u0301\u00a0no {}")
    rows = [Text(text.format(n), labels=[str(n % 2)], place=str(n)) for text in spellings for n in range(40)]
    kept, held = hold_out(TASKS["classification"], rows, 0.25)
    assert len(held) >= 32 and not {row.place for row in kept} & {row.place for row in held}
    assert hold_out(TASKS["classification"], rows[::40], 0.25)[1] == []


@pytest.mark.parametrize("cls", [xl.TransfoXLModel, xl.XLNetModel])
def test_the_tokenizers_refuse_add_eos(cls):
    with pytest.raises(TypeError, match="add_eos"):
        AutoTokenizer.from_pretrained(saved_with_tokenizer(cls, "model"))("the miller", add_eos=True)


def test_the_held_out_part_has_each_class_s_share_and_no_text_of_the_rest():
    labels = ["common"] * 160 + ["rare"] * 40 + ["single"]
    examples = [Text(str(index // 2), labels=[label]) for index, label in enumerate(labels)]
    kept, held = hold_out(TASKS["classification"], examples, 0.1)
    assert Counter(row.labels[0] for row in held) == {"common": 16, "rare": 4} and len(kept) == 181
    assert not {row.text for row in kept} & {row.text for row in held}
