"""The smallest runs of each job, in the current folder, and ways to watch and disturb them."""

import json
import os
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
from helpers import story
from safetensors.torch import load_file
from transformers import DefaultFlowCallback

import transformers_xl as xl

SMALL = {"d_model": 16, "d_inner": 16, "n_layer": 1, "dropout": 0.0}
OPTIONS = {
    "train": {"preset": "transfo-xl-tiny", "train_file": "text.txt", "tgt_len": 8, "config_overrides": SMALL},
    "pretrain": {
        "preset": "xlnet-tiny",
        "train_file": "text.txt",
        "seq_len": 24,
        "vocab_size": 70,
        "config_overrides": SMALL,
    },
    "finetune": {
        "task": "classification",
        "preset": "transfo-xl-tiny",
        "train_file": "rows.csv",
        "config_overrides": SMALL,
    },
}


def write_data(folder):
    for seed, (corpus, table) in enumerate([("text.txt", "rows.csv"), ("valid.txt", "valid.csv")]):
        Path(folder, corpus).write_text(story(150, seed))
        rows = [f"{line},{'coal' if 'coal' in line else 'other'}\n" for line in story(72, seed).splitlines() if line]
        Path(folder, table).write_text("text,label\n" + "".join(rows))


def run(job, output_dir="out", **options):
    """Six steps with a batch of 4, however many processes there are."""
    rows = 4 // int(os.environ.get("WORLD_SIZE", 1))
    usual = {"max_steps": 6, "save_steps": 2, "logging_steps": 1, "per_device_train_batch_size": rows}
    return getattr(xl, job)(output_dir=output_dir, **OPTIONS[job] | usual | options)


def resume(job, output_dir="out", **options):
    return getattr(xl, job)(output_dir=output_dir, **{"resume_from_checkpoint": True} | options)


@contextmanager
def after_step(step, action):
    """Call `action(model)` when that step has changed the weights. None means every step."""
    original = DefaultFlowCallback.on_step_end

    def on_step_end(self, args, state, control, **kwargs):
        if step in (None, state.global_step):
            action(kwargs["model"])
        return original(self, args, state, control, **kwargs)

    with patch.object(DefaultFlowCallback, "on_step_end", on_step_end):
        yield


def logged(folder="out", key="loss", step=6):
    history = json.loads(Path(folder, f"checkpoint-{step}/trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history if key in entry]


def weights(folder="out"):
    return load_file(Path(folder, "model.safetensors"))


def contents(folder="out"):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def stopped(job, step=3, **options):
    with after_step(step, lambda _: signal.raise_signal(signal.SIGTERM)), pytest.raises(KeyboardInterrupt) as stop:
        run(job, **options)
    return str(stop.value)
