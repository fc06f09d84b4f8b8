"""Whatever goes wrong, it is reported, and the folder keeps a whole model and a whole checkpoint."""

import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from file_systems import DISK, Killed
from helpers import REFERENCE, cli_error, close
from short_runs import OPTIONS, SMALL, after_step, contents, logged, resume, run, weights
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, modeling_utils

import transformers_xl as xl
from transformers_xl import saving
from transformers_xl.conversion import converter
from transformers_xl.language import memory_trainer
from transformers_xl.runs import output
from transformers_xl.runs.loading import load_config
from transformers_xl.runs.record import whole_checkpoint


def spoil(model):
    next(model.parameters()).data.fill_(torch.nan)


@pytest.mark.parametrize("job", OPTIONS)
@pytest.mark.parametrize(
    "step, message", [(3, "loss is not finite at step 4"), (4, "weights are not finite at step 4")]
)
def test_nan_stops_the_run_and_the_last_good_checkpoint_stays(job, step, message):
    with after_step(step, spoil), pytest.raises(FloatingPointError, match=f"{message}.* out.checkpoint-2"):
        run(job, save_total_limit=1)
    assert list(Path("out").iterdir()) == [Path("out/checkpoint-2")]


def test_a_run_that_diverges_fails_on_the_command_line(capsys):
    line = "train --preset transfo-xl-tiny --train-file text.txt --output-dir out --max-steps 9 --learning-rate 1e30"
    assert "not finite at step" in cli_error(capsys, *line.split())


@pytest.mark.parametrize("overflows, fails", [({2, 3}, False), (range(9), True)])
def test_steps_that_the_scaler_skips_are_no_failure(overflows, fails):
    class Overflowing(xl.MemoryTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * (torch.inf if self.state.global_step in overflows else 1)

    run("train", "model", max_steps=1)
    corpus = xl.Corpus.from_file("text.txt", AutoTokenizer.from_pretrained("model"))
    arguments = TrainingArguments("out", max_steps=6, use_cpu=True)
    trainer = Overflowing(AutoModelForCausalLM.from_pretrained("model"), arguments, train_dataset=corpus)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # accelerate makes one only for a GPU.
    if fails:
        with pytest.raises(FloatingPointError, match="loss is not finite"):
            trainer.train()
    else:
        assert trainer.train().global_step == 6 and trainer.accelerator.scaler.get_scale() == 2**14


def test_the_users_files_are_kept():
    mine = ["README.md", "results.json", "loss.png", "checkpoint-1/a", "checkpoint-4/a", "checkpoint-best/config.json"]
    for name in mine:
        Path("out", name).parent.mkdir(exist_ok=True, parents=True)
        Path("out", name).write_text("mine")
    run("train")
    Path("out/README.1.md").write_text("mine")  # Once edited, a card is the user's.
    run("train", overwrite_output_dir=True, max_steps=3, save_total_limit=1)
    after = contents()
    assert {name for name, content in after.items() if content == b"mine"} == {*mine, "README.1.md"}
    assert after["loss.1.png"].startswith(b"\x89PNG") and b'"steps": 3' in after["results.1.json"]
    assert "README.2.md" in after and [name for name in after if "optimizer" in name] == ["checkpoint-3/optimizer.pt"]

    for name in ("config.json", "tokenizer.json"):
        Path(name.upper()).mkdir()
        Path(name.upper(), name).write_text("{}")
        with pytest.raises(FileExistsError):
            run("train", name.upper())


def test_overwriting_deletes_only_once_the_new_work_is_safe():
    run("train")
    before = contents()
    for mistake in ({"train_file": "missing.txt"}, {"tgt_len": 0}, {}):
        with after_step(1, spoil), pytest.raises((OSError, ValueError, FloatingPointError)):
            run("train", overwrite_output_dir=True, **mistake)
    assert contents() == before
    start = weights("out/checkpoint-4")
    options = {"train_file": "text.txt", "max_steps": 4, "learning_rate": 0.0}
    xl.train(model="out/checkpoint-4", output_dir="out", overwrite_output_dir=True, **options)
    close(weights(), start, 0)


def test_several_gpus_without_a_launcher_use_one(monkeypatch, caplog):
    run("train", "whole")
    original = TrainingArguments.__post_init__
    monkeypatch.setattr(TrainingArguments, "__post_init__", lambda self: (original(self), setattr(self, "_n_gpu", 4)))
    run("train")
    assert logged() == logged("whole") and "torchrun --nproc-per-node 4" in caplog.text


@pytest.fixture
def disk(monkeypatch):
    """It has neither links nor renaming of folders, and sees what torch and safetensors write without Python."""
    savers = [(torch, "save"), (modeling_utils, "safe_save_file"), (memory_trainer, "save_file")]
    for module, name in (*savers, (converter, "save_file")):
        monkeypatch.setattr(module, name, DISK.native(getattr(module, name)))
    monkeypatch.setattr(output, "draw_loss", lambda history, path: path.write_bytes(b"slow to draw"))
    return DISK


def model_in(folder):
    return {name: Path(folder, name).read_bytes() for name in output.MODEL_FILES if Path(folder, name).exists()}


def recovered(folder, models):
    """Which of the models is in a folder after a failure. Until it is recovered, it is whole or has no weights."""
    left = model_in(folder)
    assert any(left.items() <= model.items() for model in models)
    assert left in models or "model.safetensors" not in left
    load_config(folder)
    return models.index(model_in(folder))


@pytest.mark.slow
def test_a_failure_at_any_write_rename_or_delete_loses_nothing(tmp_path, disk):
    out, draw = tmp_path / "out", random.Random(0)
    run("train", "old", max_steps=1, tokenizer="char", config_overrides=SMALL | {"d_model": 8})
    Path("old/notes.txt").write_text("mine")

    def replace_old(at, kills=False):
        """A checkpoint takes the place of the old run's, the next rotates it away, and then the model is saved."""
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree("old", out)
        with disk.mounted(out, at, kills):
            run("train", out, max_steps=2, save_steps=1, save_total_limit=1, overwrite_output_dir=True)

    replace_old(at=0)
    changes, models = disk.count, [model_in("old"), model_in(out)]
    checkpoints, seen = [], set()
    assert changes > 100
    for at in range(1, changes + 1):
        with suppress(OSError, Killed):
            replace_old(at, kills=draw.random() < 0.5)
        was_cut = (out / saving.STAGING / saving.JOURNAL).exists()
        left = shutil.copytree(out, f"left-{at}") if was_cut else out
        which = recovered(out, models)
        assert (out / "notes.txt").exists(), at
        checkpoint = whole_checkpoint(out)
        checkpoints.append((checkpoint.path.name, checkpoint.record.options["tokenizer"]))
        if (state := (checkpoints[-1], which, was_cut)) not in seen or draw.random() < 0.05:
            seen.add(state)
            assert AutoModelForCausalLM.from_pretrained(out).config.vocab_size == len(
                AutoTokenizer.from_pretrained(out)
            )
            resume("train", left)  # A resume recovers the folder by itself.
            ended, expected = model_in(left), models[checkpoints[-1][1] is None]
            assert all(ended[name] == expected[name] for name in output.MODEL_FILES[:3]), at
    assert set(checkpoints) == {("checkpoint-1", "char"), ("checkpoint-1", None), ("checkpoint-2", None)}


@pytest.mark.parametrize("kills", [False, True])
def test_a_failure_anywhere_in_convert_loses_nothing(kills, tmp_path, disk):
    out, outcomes = tmp_path / "out", set()
    xl.convert(REFERENCE / "txl-tf-wt103", "old")

    def replace_old(at):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree("old", out)
        with disk.mounted(out, at, kills):
            xl.convert(REFERENCE / "txl-hf4-classifier", out, overwrite=True)

    replace_old(at=0)
    models = [model_in("old"), model_in(out)]
    for at in range(1, disk.count + 1):
        with suppress(OSError, Killed):
            replace_old(at)
        outcomes.add(recovered(out, models))
    assert outcomes == {0, 1}


def test_recovery_may_itself_be_killed(tmp_path, disk):
    out, names = tmp_path / "out", ("config.json", "model.safetensors", "tokenizer.json")
    old, new = dict.fromkeys(names, b"old"), dict.fromkeys(names[:2], b"new")

    def save(files, stale=()):
        with saving.locked(out), saving.staging_in(out) as staging:
            for name, content in files.items():
                (staging / name).write_bytes(content)
            saving.commit(out, stale)

    for first in range(1, 30):
        for second in range(1, 12):
            save(old)
            with suppress(Killed), disk.mounted(out, first, kills=True):
                save(new, stale=names)
            with suppress(Killed), disk.mounted(out, second, kills=True):
                saving.recover(out)
            saving.recover(out)
            assert model_in(out) in (old, new), (first, second)
    assert model_in(out) == new
