"""Whatever goes wrong, it is reported, and the folder keeps a whole model and a whole checkpoint."""

from pathlib import Path

import pytest
import torch
from helpers import cli_error, close
from short_runs import OPTIONS, after_step, contents, logged, run, weights
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import transformers_xl as xl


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
