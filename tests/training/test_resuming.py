"""A resume goes on with what the run began with, and names what differs."""

import json
import shlex
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import ROOT, cli_error, close, run_cli
from short_runs import OPTIONS, after_step, contents, logged, resume, run, stopped, weights

import transformers_xl as xl
from transformers_xl.options.presets import PRESETS
from transformers_xl.training import settings


@pytest.mark.parametrize("job", OPTIONS)
def test_a_signal_saves_and_the_printed_command_goes_on(job, capsys, monkeypatch):
    options = {"config_overrides": OPTIONS[job]["config_overrides"] | {"dropout": 0.1}}
    run(job, "whole", **options)
    message = stopped(job, save_steps=100, **options)
    assert "step 3" in message and not Path("out/config.json").exists()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    preset = PRESETS[OPTIONS[job]["preset"]]
    changed = replace(preset, config=preset.config | {"n_head": 2}, training={"learning_rate": 1.0}, data={})
    monkeypatch.setitem(PRESETS, OPTIONS[job]["preset"], changed)
    results = run_cli(capsys, *shlex.split(message.partition(": transformers-xl")[2]))
    close(weights(), weights("whole"), 0)

    finished = contents()
    assert resume(job) == results and contents() == finished


@pytest.mark.parametrize("number, status", [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_the_status_names_the_signal(number, status, capsys):
    from transformers_xl.cli import main

    stopped("train", 1)
    with after_step(2, lambda _: signal.raise_signal(number)):
        assert main(["train", "--output-dir", "out", "--resume-from-checkpoint"]) == status
    assert capsys.readouterr().err.endswith("transformers-xl train --output-dir out --resume-from-checkpoint\n")


@pytest.mark.parametrize("job", OPTIONS)
def test_what_cannot_be_applied_is_refused_before_anything_changes(job):
    stopped(job)
    before, file = contents(), Path(OPTIONS[job]["train_file"])
    first, *lines = file.read_text().splitlines(keepends=True)
    Path(f"reordered{file.suffix}").write_text("".join([first, *reversed(lines)]))
    Path(f"renamed{file.suffix}").write_text("".join([first, *lines]).replace("coal", "book"))
    for options, message in (
        ({"train_file": f"reordered{file.suffix}"}, "training data has changed"),
        ({"train_file": f"renamed{file.suffix}"}, "training data has changed"),
        ({"seed": 1, "weight_decay": 0.5}, "--seed was 42 and is now 1; --weight-decay was"),
        ({"per_device_train_batch_size": 3}, "was 4 and is now 3"),
        ({"config_overrides": {"n_layer": 2}}, "--config-overrides was"),
        ({"max_steps": 2}, "at step 3, past"),
    ):
        with pytest.raises(ValueError, match=message):
            resume(job, **options)
    with pytest.raises(ValueError, match=f"a run of `{job}`"):
        resume("train" if job != "train" else "pretrain")
    assert contents() == before
    assert resume(job, train_file=shutil.move(file, f"moved{file.suffix}"))["steps"] == 6


@pytest.mark.parametrize("job", OPTIONS)
def test_the_same_batch_may_be_divided_otherwise(job):
    run(job, "whole")
    stopped(job)
    resume(job, per_device_train_batch_size=2)
    assert logged() == pytest.approx(logged("whole"), abs=1e-5)


def test_a_new_rate_length_and_interval_hold_from_the_first_step(caplog):
    run("train", "whole", learning_rate=1e-3, max_steps=9, warmup_steps=0)
    run("train", warmup_steps=0)
    assert resume("train", learning_rate=1e-3, max_steps=9, save_steps=7)["steps"] == 9
    assert logged(key="learning_rate", step=9)[6:] == logged("whole", "learning_rate", 9)[6:]
    assert sorted(path.name for path in Path("out").glob("checkpoint-*")) == ["checkpoint-7", "checkpoint-9"]
    assert "--learning-rate was 0.004 and is now 0.001" in caplog.text


def test_a_run_killed_after_its_last_checkpoint_takes_no_more_steps():
    run("train", "whole")
    shutil.copytree("whole/checkpoint-6", "out/checkpoint-6")
    assert resume("train")["steps"] == 6
    close(weights(), weights("whole"), 0)


def test_a_run_that_went_back_resumes_from_its_newest_checkpoint():
    run("train", save_total_limit=9)
    with after_step(3, lambda _: signal.raise_signal(signal.SIGTERM)), pytest.raises(KeyboardInterrupt):
        resume("train", resume_from_checkpoint="out/checkpoint-2", learning_rate=0.0)
    resume("train")
    close(weights(), weights("out/checkpoint-2"), 0)


def test_a_model_without_a_checkpoint_is_not_trained_over(capsys):
    xl.train(output_dir="out", **OPTIONS["train"], max_steps=1, save_strategy="no")
    assert "no checkpoint to resume" in cli_error(capsys, "train", "--output-dir", "out", "--resume-from-checkpoint")
    assert run("train", "new", resume_from_checkpoint=True)["steps"] == 6


def test_a_checkpoint_without_a_record_keeps_its_settings(monkeypatch, caplog):
    shutil.copytree(ROOT / "tests/stored/train", "out")
    preset = PRESETS["transfo-xl-tiny"]
    muon = {"muon_learning_rate": 0.02}
    monkeypatch.setitem(PRESETS, "transfo-xl-tiny", replace(preset, training={}, data=preset.data | muon))
    options = {"preset": "transfo-xl-tiny", "train_file": ROOT / "tests/stored/text.txt"}
    for other, message in (({"train_file": "text.txt"}, "corpus length"), ({"mem_len": 99}, "--mem-len was")):
        with pytest.raises(ValueError, match=message):
            resume("train", **options | other)
    assert resume("train", **options)["steps"] == 4
    assert 0 < max(logged(key="learning_rate", step=4)[2:]) < 1e-9 and "has no record" in caplog.text


@pytest.mark.parametrize("name", PRESETS)
def test_a_recipes_batch_holds_on_any_number_of_processes(name):
    recipe = PRESETS[name].training
    batch = recipe[settings.PER_DEVICE] * recipe.get(settings.ACCUMULATION, 1)
    for processes in range(1, 17):
        if batch % processes:
            with pytest.raises(ValueError, match=f"batch of {batch} cannot be divided among {processes}"):
                settings.new_arguments(recipe, {}, processes)
            continue
        made = settings.new_arguments(recipe, {}, processes)
        assert made[settings.PER_DEVICE] * made[settings.ACCUMULATION] * processes == batch
        assert made[settings.PER_DEVICE] <= recipe[settings.PER_DEVICE]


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
