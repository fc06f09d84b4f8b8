"""A job checks before its first step what it needs after its last, and touches only its own folder."""

import errno
import json
import os
import shutil
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import REFERENCE, cli_error, close, saved_with_tokenizer
from short_runs import OPTIONS, after_step, contents, resume, run, stopped, weights
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    TrainerCallback,
)
from transformers.integrations import integration_utils

import transformers_xl as xl

FROM_BASE = {"preset": None, "config_overrides": None, "model": "base"}


@contextmanager
def refused_before_training(error, message):
    with after_step(None, lambda _: pytest.fail("A step was taken.")), pytest.raises(error, match=message):
        yield


@pytest.mark.parametrize("job", OPTIONS)
def test_a_second_job_in_the_folder_is_refused(job):
    def start_others(_):
        with pytest.raises(BlockingIOError, match="Another job is writing to out"):
            run(job, overwrite_output_dir=True)
        with pytest.raises(BlockingIOError):
            xl.convert(REFERENCE / "txl-hf4-classifier", "out", overwrite=True)

    with after_step(1, start_others):
        assert run(job, max_steps=2)["steps"] == 2


@pytest.mark.parametrize("job", OPTIONS)
def test_an_unknown_metric(job):
    held_out = "valid.csv" if job == "finetune" else "valid.txt"
    with refused_before_training(ValueError, "no metric 'acuracy'.*loss"):
        run(job, validation_file=held_out, eval_steps=2, metric_for_best_model="acuracy")


@pytest.mark.parametrize("call", ["mkdir", "replace"])
def test_a_folder_that_cannot_be_written(call, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    Path("out").mkdir()
    monkeypatch.setattr(Path, call, refuse)
    with refused_before_training(OSError, "out cannot be written"):
        run("train")


def test_other_things_that_saving_needs():
    saved_with_tokenizer(xl.TransfoXLLMHeadModel, "base")
    Path("base/generation_config.json").write_text('{"do_sample": false, "temperature": 0.5}')
    with refused_before_training(ValueError, "temperature"):
        run("train", **FROM_BASE)
    Path("out").mkdir()
    Path("out/predictions").write_text("mine")
    with refused_before_training(FileExistsError, "predictions is a file"):
        run("finetune", test_file="valid.csv")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such names")
def test_a_file_s_name_stays_text(capsys):
    name = os.fsdecode(b"caf\xe9\x1b[2J")
    run(
        "train",
        max_steps=1,
        train_file=shutil.copy("text.txt", name),
        validation_file=shutil.copy("valid.txt", name + "2"),
    )
    card = Path("out/README.md").read_text(encoding="utf-8")
    assert "x1b" in card and "\x1b" not in card
    run("finetune", "tuned", max_steps=1, train_file=shutil.copy("rows.csv", name + ".csv"))
    assert r"caf\udce9\x1b[2J.csv" in capsys.readouterr().err
    assert r"\x1b[2J.tsv" in cli_error(capsys, "predict", "--model", "tuned", "--file", name + ".tsv")
    with refused_before_training(OSError, "cannot be written"):
        run("train", name + "out")


def test_nothing_is_removed_or_replaced_through_a_link():
    run("finetune", test_file="valid.csv")
    Path("elsewhere").mkdir()
    for name in ("checkpoint-4", "checkpoint-6", "predictions"):
        Path("out", name).symlink_to(Path(shutil.move(f"out/{name}", "elsewhere")).resolve(), target_is_directory=True)
    before = contents("elsewhere")
    assert resume("finetune", max_steps=8, save_total_limit=1)["steps"] == 8
    results = run("finetune", test_file="valid.csv", overwrite_output_dir=True, seed=1)
    assert contents("elsewhere") == before and Path(results["predictions"][0]).stat().st_size
    close(weights("out/checkpoint-6"), weights(), 0)


def test_an_output_file_that_is_a_link_to_another_disk(monkeypatch):
    def replace(source, target):
        if Path(source).resolve().parent != Path(target).resolve().parent:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return original(source, target)

    run("finetune", max_steps=1)
    Path("disk").mkdir()
    Path("link.jsonl").symlink_to(Path("disk/rows.jsonl").resolve())
    original = Path.replace
    monkeypatch.setattr(Path, "replace", replace)
    count = xl.predict("out", "valid.csv", output_file="link.jsonl")["examples"]
    assert Path("link.jsonl").is_symlink() and len(Path("disk/rows.jsonl").read_bytes().splitlines()) == count


def test_a_folder_that_an_earlier_release_left_in_its_swap():
    """It exchanged models by turning one link, to which all the files' names led."""
    run("train", max_steps=2)
    expected = weights()
    Path("out/.swap/new").mkdir(parents=True)
    Path("out/.swap/current").symlink_to("new", target_is_directory=True)
    for path in [path for path in Path("out").iterdir() if path.is_file()]:
        path.rename(Path("out/.swap/new", path.name))
        path.symlink_to(Path(".swap/current", path.name))
    close(AutoModelForCausalLM.from_pretrained("out").crit.out_layers[0].bias, expected["crit.out_layers.0.bias"], 0)
    assert resume("train", max_steps=4)["steps"] == 4
    close(weights(), weights("out/checkpoint-4"), 0)


@pytest.mark.parametrize("cls", [xl.XLNetModel, xl.TransfoXLModel])
def test_a_lora_checkpoint_is_a_model_while_its_base_is_unchanged(cls):
    saved_with_tokenizer(cls, "base")
    options = FROM_BASE | {"lora": True, "learning_rate": 0.01}
    run("finetune", "whole", max_steps=2, **options)
    checkpoint = "whole/checkpoint-2"
    # MKL's rounding depends on where a weight lies in memory, so neither side maps its file.
    load = partial(AutoModelForSequenceClassification.from_pretrained, disable_mmap=True)
    assert xl.predict(checkpoint, "valid.csv") == xl.predict(load("whole"), "valid.csv")
    run("finetune", "next", max_steps=2, **options | {"model": checkpoint, "learning_rate": 0.0})
    close(weights("next"), weights("whole"), 1e-6)
    assert xl.predict("next/checkpoint-2", "valid.csv") == xl.predict(load("next"), "valid.csv")

    stopped("finetune", **options)
    changed = AutoModel.from_pretrained("base")
    list(changed.parameters())[-1].data += 1
    changed.save_pretrained("base")
    with refused_before_training(ValueError, "base model has changed"):
        resume("finetune", ignore_data_skip=True)
    with pytest.raises(ValueError, match="base model base has changed"):
        xl.predict(checkpoint, "valid.csv")


def test_lora_does_not_go_on_from_its_own_merged_model():
    saved_with_tokenizer(xl.XLNetModel, "base")
    run("finetune", "base", lora=True, max_steps=2, overwrite_output_dir=True, **FROM_BASE)
    with refused_before_training(ValueError, "replaced by the merged one"):
        resume("finetune", "base", max_steps=4)


@pytest.mark.parametrize("job, cls", [("train", xl.TransfoXLLMHeadModel), ("finetune", xl.XLNetModel)])
def test_a_model_saved_in_16_bits_trains_in_32(job, cls):
    cls.from_pretrained(saved_with_tokenizer(cls, "base"), dtype=torch.bfloat16).save_pretrained("base")
    run(job, max_steps=2, learning_rate=1e-5, warmup_steps=0, **FROM_BASE)
    name = next(name for name in weights("base") if name.endswith("layer_norm.weight"))
    before, after = weights("base")[name], weights()["transformer." + name.removeprefix("transformer.")]
    assert after.dtype == AutoConfig.from_pretrained("out").dtype == torch.float32 and (after != before).all()


@pytest.mark.parametrize("options, segment_len", [({"max_length": 12}, 12), ({}, 8), ({"long_documents": False}, None)])
def test_a_model_that_reads_in_segments_is_trained_and_scored_at_one_length(options, segment_len):
    run("finetune", "base", max_steps=1, long_documents=True, max_length=8)
    results = run("finetune", max_steps=1, validation_file="valid.csv", **FROM_BASE, **options)
    assert AutoConfig.from_pretrained("out").segment_len == segment_len
    assert xl.evaluate_task("out", "classification", file="valid.csv")["loss"] == pytest.approx(results["loss"])


def test_a_head_that_another_program_replaced_decides_the_task():
    run("finetune", max_steps=1)
    options = {"num_labels": 1, "problem_type": "regression", "ignore_mismatched_sizes": True}
    xl.TransfoXLForSequenceClassification.from_pretrained("out", **options).save_pretrained("out")
    assert "finetuning" in json.loads(Path("out/config.json").read_bytes())
    assert {type(row["label"]) for row in xl.predict("out", "valid.csv")["predictions"]} == {float}


@pytest.mark.parametrize("job", ["train", "finetune"])
def test_reporters_get_the_job_s_options_and_the_saved_model_s_scores(job, monkeypatch):
    events = []

    class Reporter(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            events.append(args.to_dict())

        def on_log(self, args, state, control, logs, **_):
            events.append(logs)

        def on_train_end(self, args, state, control, **_):
            events.append("closed")

    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "mlflow", Reporter)
    own = {"layer_decay": 0.5, "class_weights": True} if job == "finetune" else {"average_last": 0.5}
    held_out = "valid.csv" if job == "finetune" else "valid.txt"
    results = run(job, report_to="mlflow", validation_file=held_out, eval_steps=4, **own)
    assert {name: events[0][name] for name in (*own, "max_steps")} == own | {"max_steps": 6}
    assert events[-1] == "closed" and events[-2]["eval_loss"] == results["loss"]


@pytest.mark.parametrize("job", OPTIONS)
def test_config_overrides_may_be_written_as_for_the_flag(job):
    run(job, config_overrides="n_layer=1, d_model=16,d_inner=8", max_steps=2)
    assert json.loads(Path("out/config.json").read_text())["d_inner"] == 8
    assert resume(job, config_overrides={"n_layer": 1, "d_model": 16, "d_inner": 8}, max_steps=3)["steps"] == 3
    with pytest.raises(ValueError, match="name=value"):
        run(job, "other", config_overrides="n_layer")
