"""A figure that we print is true: no split leaks into another, and no score rests on unknown tokens."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
from helpers import cli_error, close, run_cli, saved_with_tokenizer, story
from short_runs import OPTIONS, after_step, resume, run, weights
from test_resuming import stopped
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline

import transformers_xl as xl

GERMAN = "Der Müller verkaufte sein Mehl an einen Besucher aus Köln .\n" * 60
CHINESE = ["".join(chr(0x4E00 + (line * step) % 211) for step in range(1, 20)) + "\n" for line in range(200)]


@pytest.mark.parametrize("job", ["train", "pretrain"])
def test_validation_data_is_left_out_of_a_training_folder(job):
    Path("corpus").mkdir()
    for source, name in (("text.txt", "text.txt"), ("valid.txt", "valid.txt"), ("valid.txt", "a copy.txt")):
        shutil.copy(source, f"corpus/{name}")
    expected = run(job, "apart", validation_file="valid.txt")["perplexity"]
    assert run(job, train_file="corpus", validation_file="corpus/valid.txt")["perplexity"] == expected


@pytest.mark.parametrize("job", OPTIONS)
def test_one_file_cannot_be_both_splits(job):
    with pytest.raises(ValueError, match="both training and validation"):
        run(job, validation_file=Path(OPTIONS[job]["train_file"]).resolve())


def test_a_text_in_an_unknown_language_gets_no_score(capsys):
    Path("german.txt").write_text(GERMAN, encoding="utf-8")
    Path("few.txt").write_text("the miller sold Mehl .\n" * 20 + "<unk> <unk> <unk> <unk> <unk>\n" * 20)
    assert run("train", validation_file="few.txt")["unknown"] == xl.evaluate_file("out", "few.txt")["unknown"] == 1 / 12
    for command in ("evaluate", "score"):
        assert "--tokenizer char" in cli_error(capsys, command, "--model", "out", "--file", "german.txt")
    with pytest.raises(ValueError, match="german.txt.*--tokenizer char"):
        xl.train(model="out", train_file="german.txt", output_dir="tuned")
    known, foreign = run_cli(capsys, "score", "--model", "out", "--text", story(4), "Der Müller")["scores"]
    assert (known["unknown"], foreign["unknown"], foreign["perplexity"]) == (0, 1, None) and known["perplexity"] > 1


@pytest.mark.parametrize("vocab_size", [None, 50])
def test_chinese_needs_characters(vocab_size):
    Path("text.txt").write_text("".join(CHINESE[:150]), encoding="utf-8")
    Path("valid.txt").write_text("".join(CHINESE[150:]), encoding="utf-8")
    with pytest.raises(ValueError, match="--tokenizer char"):
        run("train", validation_file="valid.txt", vocab_size=vocab_size)
    assert run("train", validation_file="valid.txt", tokenizer="char", vocab_size=vocab_size)["unknown"] == 0


@pytest.mark.parametrize("full_stop", [" .", "."])
def test_words_that_vocab_size_cut_are_not_unknown(full_stop):
    for name in ("text.txt", "valid.txt"):
        Path(name).write_text(Path(name).read_text().replace(" .", full_stop))
    assert run("train", validation_file="valid.txt", vocab_size=5)["unknown"] == 0
    AutoTokenizer.from_pretrained("out").save_pretrained("out")
    assert xl.evaluate_file("out", "valid.txt")["unknown"] == 0


def test_xlnet_s_unknown_tokens_count_too():
    folder = saved_with_tokenizer(xl.XLNetLMHeadModel, "xlnet")
    Path("chinese.txt").write_text("".join(CHINESE), encoding="utf-8")
    with pytest.raises(ValueError, match="does not know 50%"):
        xl.evaluate_file(folder, "chinese.txt")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert math.isfinite(xl.score(model, tokenizer, "<unk> <unk>")[0].log_prob)


@pytest.mark.parametrize("job", OPTIONS)
def test_a_finished_run_scores_new_validation_data(job):
    first = Path("valid.csv" if job == "finetune" else "valid.txt")
    second = first.with_stem("second")
    second.write_text("".join(first.read_text().splitlines(keepends=True)[:55]))
    old, model = run(job, validation_file=first, eval_steps=2), weights()
    new = resume(job, validation_file=second)
    close(weights(), model, 0)
    assert new["train_loss"] == old["train_loss"] and new["loss"] != old["loss"]
    assert json.loads(Path("out/results.json").read_text())["loss"] == new["loss"]
    if job == "finetune":
        assert new["loss"] == pytest.approx(xl.evaluate_task("out", "classification", file=second)["loss"])
    else:
        assert new["loss"] == run(job, "fresh", validation_file=second)["loss"]


@pytest.mark.parametrize("job", OPTIONS)
def test_a_resume_needs_the_optimizer_and_the_record(job):
    assert "--resume" not in stopped(job, save_only_model=True)
    with pytest.raises(ValueError, match="--save-only-model"):
        resume(job)
    stopped(job, output_dir="whole")
    shutil.copytree("whole/checkpoint-3", "copy/checkpoint-3", ignore=shutil.ignore_patterns(".*"))
    with pytest.raises(ValueError, match="training data has changed"):
        resume(job, "copy", train_file="valid.csv" if job == "finetune" else "valid.txt")
    assert resume(job, "copy")["steps"] == 6


@pytest.mark.parametrize("steps, first_averaged", [(12, 7), (16, 9), (8, 7)])
def test_an_extended_run_averages_its_new_window(steps, first_averaged):
    run("train", average_last=0.5, lr_scheduler_type="constant")
    seen = []
    with after_step(None, lambda model: seen.append(model.crit.out_layers[0].bias.detach().clone())):
        resume("train", max_steps=steps)
    close(weights()["crit.out_layers.0.bias"], torch.stack(seen[first_averaged - 7 :]).mean(dim=0), 1e-6)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("cls", [xl.XLNetModel, xl.TransfoXLModel])
def test_a_regression_s_checkpoint_gives_real_values_and_resumes_exactly(cls, lora):
    Path("rows.csv").write_text(Path("rows.csv").read_text().replace(",coal", ",2001").replace(",other", ",2005"))
    options = {"task": "regression", "preset": None, "config_overrides": None, "lora": lora, "learning_rate": 1e-2}
    options["model"] = saved_with_tokenizer(cls, "base")
    run("finetune", "whole", **options)
    checkpoint, tokenizer = "whole/checkpoint-6", AutoTokenizer.from_pretrained("whole")
    if lora:
        base = AutoModelForSequenceClassification.from_pretrained("base", config=AutoConfig.from_pretrained(checkpoint))
        checkpoint = peft.PeftModel.from_pretrained(base, checkpoint).merge_and_unload()
    readers = [pipeline("text-classification", model, tokenizer=tokenizer) for model in ("whole", checkpoint)]
    values = [read("coal .")[0]["score"] for read in readers]
    assert values[1] == pytest.approx(values[0], abs=1e-2) and 1990 < values[0] < 2020
    stopped("finetune", **options)
    resume("finetune")
    close(weights(), weights("whole"), 0)
