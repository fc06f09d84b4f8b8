"""Whatever goes wrong, it is reported, and the folder keeps a whole model and a whole checkpoint."""

import errno
import os
import random
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from helpers import cli_error, close
from short_runs import OPTIONS, SMALL, after_step, contents, logged, resume, run, weights
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, modeling_utils

import transformers_xl as xl
from transformers_xl.language import memory_trainer
from transformers_xl.runs import output
from transformers_xl.runs.record import whole_checkpoint

CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink")


def spoil(model):
    next(model.parameters()).data.fill_(torch.nan)


@pytest.mark.parametrize("job", OPTIONS)
@pytest.mark.parametrize(
    "step, message", [(3, "loss is not finite at step 4"), (4, "weights are not finite at step 4")]
)
def test_nan_stops_the_run_and_the_last_good_checkpoint_stays(job, step, message):
    with after_step(step, spoil), pytest.raises(FloatingPointError, match=f"{message}.* out/checkpoint-2"):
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


def test_a_file_system_without_links(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EPERM, "Operation not permitted")

    run("train")
    monkeypatch.setattr(Path, "hardlink_to", refuse)
    run("pretrain", overwrite_output_dir=True)
    assert AutoModelForCausalLM.from_pretrained("out").config.model_type == "xlnet"
    assert not list(Path("out").rglob("*transfo_xl.py"))


def test_several_gpus_without_a_launcher_use_one(monkeypatch, caplog):
    run("train", "whole")
    original = TrainingArguments.__post_init__
    monkeypatch.setattr(TrainingArguments, "__post_init__", lambda self: (original(self), setattr(self, "_n_gpu", 4)))
    run("train")
    assert logged() == logged("whole") and "torchrun --nproc-per-node 4" in caplog.text


class Killed(BaseException):
    pass


class Disk:
    """Fails at one change under a folder: for that one only, as a full disk may, or for good, as a kill does."""

    def __init__(self):
        self.folder = None
        sys.addaudithook(self.audit)  # It sees every change that Python makes, and cannot be removed.

    def arm(self, folder, at, kills=False):
        self.folder, self.at, self.kills, self.count = str(folder), at, kills, 0

    def audit(self, event, arguments):
        if not self.folder:
            return
        if event == "open" and arguments[2] & os.O_WRONLY:
            self.change(arguments[0], writes=True)
        elif event in CHANGES and not (event == "os.mkdir" and os.path.isdir(arguments[0])):  # noqa: PTH112
            inside_rmtree = event in ("os.remove", "os.rmdir") and arguments[1] not in (-1, None)
            self.change(self.folder if inside_rmtree else arguments[event == "os.symlink"])

    def change(self, path, writes=False):
        if not self.folder or not str(path).startswith(self.folder):
            return
        self.count += 1
        if self.count == self.at and writes:
            folder, self.folder = self.folder, None
            Path(path).write_bytes(b"half")
            self.folder = folder
        if self.count == self.at or (self.kills and self.count > self.at):
            raise Killed if self.kills else OSError(errno.ENOSPC, "No space left on device")

    def native(self, save):
        """torch and safetensors write without Python."""

        def failing(content, path, *args, **kwargs):
            self.change(path, writes=True)
            return save(content, path, *args, **kwargs)

        return failing


def test_a_failure_at_any_write_rename_or_delete_loses_nothing(tmp_path, monkeypatch):
    disk, out, draw = Disk(), tmp_path / "out", random.Random(0)
    for module, name in ((torch, "save"), (modeling_utils, "safe_save_file"), (memory_trainer, "save_file")):
        monkeypatch.setattr(module, name, disk.native(getattr(module, name)))
    monkeypatch.setattr(output, "draw_loss", lambda history, path: path.write_bytes(b"slow to draw"))
    run("train", "old", max_steps=1, tokenizer="char", config_overrides=SMALL | {"d_model": 8})
    Path("old/notes.txt").write_text("mine")

    def replace_old(at, kills=False):
        """A checkpoint takes the place of the old run's, the next rotates it away, and then the model is saved."""
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree("old", out)
        disk.arm(out, at, kills)
        try:
            run("train", out, max_steps=2, save_steps=1, save_total_limit=1, overwrite_output_dir=True)
        finally:
            disk.folder = None

    def model_in(folder):
        return [Path(folder, name).read_bytes() for name in output.MODEL_FILES]

    replace_old(at=0)
    changes, models = disk.count, [model_in("old"), model_in(out)]
    checkpoints, seen = [], set()
    assert changes > 100
    for at in range(1, changes + 1):
        with suppress(OSError, Killed):
            replace_old(at, kills=draw.random() < 0.5)
        assert model_in(out) in models and (out / "notes.txt").exists(), at
        checkpoint = whole_checkpoint(out)
        checkpoints.append((checkpoint.path.name, checkpoint.record.options["tokenizer"]))
        links = [path for path in out.rglob("*") if path.is_symlink()]
        if (state := (checkpoints[-1], models.index(model_in(out)), bool(links))) not in seen or draw.random() < 0.05:
            seen.add(state)
            assert AutoModelForCausalLM.from_pretrained(out).config.vocab_size == len(
                AutoTokenizer.from_pretrained(out)
            )
            resume("train", out)
            assert model_in(out)[:3] == models[checkpoints[-1][1] is None][:3], at
    assert set(checkpoints) == {("checkpoint-1", "char"), ("checkpoint-1", None), ("checkpoint-2", None)}
