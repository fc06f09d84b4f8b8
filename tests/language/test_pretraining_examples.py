"""Training on rows of token ids, and pretraining XLNet on any vocabulary."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import REFERENCE, story, tiny
from rows_of_ids import ON_IDS, ROWS, write_rows
from short_runs import SMALL, logged, resume, run, weights
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import transformers_xl as xl

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


@pytest.mark.parametrize("unit", ["word", "char", "byte", "pieces", None])
def test_any_vocabulary_gets_the_usual_share_of_targets(unit):
    if unit == "pieces":
        tokenizer = xl.XLNetTokenizer(REFERENCE / "spiece.model")
    else:
        tokenizer = xl.TransfoXLTokenizer.from_text(story(50).splitlines(), unit or "word")
    rows = [tokenizer(" ".join(story(40, seed).split())).input_ids[:140] for seed in range(20)]
    labels = xl.PermutationCollator(unit and tokenizer)(rows)["labels"]
    assert 0.12 < (labels != -100).sum() / (20 * 140) < 0.2


def test_trainer_evaluates_the_same_targets_each_time_and_trains_on_new_ones():
    rows = [{"input_ids": [9 + id_ for id_ in row]} for row in ROWS[:8]]
    arguments = TrainingArguments("out", use_cpu=True, train_sampling_strategy="sequential")
    trainer = Trainer(tiny(xl.XLNetLMHeadModel), arguments, xl.PermutationCollator(None), rows, rows)
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"]
    first, second = (next(iter(trainer.get_train_dataloader()))["perm_mask"] for _ in range(2))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("data", ["array", "word", "char", "saved"])
def test_pretraining_learns_from_any_vocabulary(data):
    np.save("ids.npy", np.minimum(np.arange(3000) % 40, 19))
    xl.TransfoXLTokenizer.from_text(story(50).splitlines()).save_pretrained("saved")
    source = {"train_file": "ids.npy"} if data == "array" else {"tokenizer": data}
    run("pretrain", **source, **ON_IDS, max_steps=30, save_steps=30, learning_rate=0.02, max_span=2)
    losses = logged(step=30)
    assert np.mean(losses[-5:]) < losses[0] - 0.1
    size = 20 if data == "array" else len(AutoTokenizer.from_pretrained("out"))
    assert AutoModelForCausalLM.from_pretrained("out").config.vocab_size == size


def test_pretraining_by_row_learns_what_a_row_holds():
    """Each row has only its own five items, which no model can know without reading the row."""
    draw = random.Random(0)
    rows = [draw.choices(range(5 * (row % 8), 5 * (row % 8) + 5), k=draw.randint(8, 30)) for row in range(400)]
    files = {"train_file": write_rows("a.jsonl", rows[40:]), "validation_file": write_rows("b.jsonl", rows[:40])}
    steps = {"max_steps": 120, "save_steps": 60, "per_device_train_batch_size": 16, "learning_rate": 0.01}
    results = run("pretrain", **files, **ON_IDS, **steps, by_row=True, config_overrides=SMALL | {"d_model": 32})
    assert results["loss"] < np.log(10)

    resume("pretrain", "again", resume_from_checkpoint="out/checkpoint-60")
    torch.testing.assert_close(weights("again"), weights("out"))


def test_by_row_takes_lines_and_padded_arrays_and_refuses_what_it_would_ignore():
    np.save("padded.npy", np.array([row[:5] + [0] * 3 for row in ROWS]))
    run("pretrain", train_file="padded.npy", **ON_IDS, by_row=True, config_overrides=SMALL | {"pad_token_id": 0})
    run("pretrain", "lines", tokenizer="char", **ON_IDS, by_row=True)
    assert np.isfinite(logged() + logged("lines")).all()
    with pytest.raises(ValueError, match="--mem-len has no effect"):
        run("pretrain", "refused", by_row=True, mem_len=8)


def test_max_span_bounds_the_spans():
    targets = xl.PermutationCollator(None, max_span=1)([list(range(200))] * 8)["target_mapping"].sum(dim=1).bool()
    assert targets.any() and (targets[:, 2:] & targets[:, 1:-1] & targets[:, :-2]).sum() == 0


@pytest.mark.parametrize("job", ["train", "pretrain"])
def test_lower_casing(job):
    Path("text.txt").write_text(story(150).title())
    run(job, lower_case=True)
    tokenizer = AutoTokenizer.from_pretrained("out")
    ids = tokenizer("The MILLER").input_ids
    assert ids == tokenizer("the miller").input_ids and tokenizer.unk_token_id not in ids
