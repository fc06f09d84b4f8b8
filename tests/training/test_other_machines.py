"""The rules of Windows, macOS and mounted buckets, imposed by mocks."""

import io
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from accelerate import PartialState
from file_systems import DISK, files_in_use
from helpers import REFERENCE, close, python, saved_with_tokenizer
from short_runs import OPTIONS, resume, run, weights

import transformers_xl as xl
from transformers_xl.cli import main
from transformers_xl.files import display
from transformers_xl.loading.models import default_device


@pytest.mark.parametrize("job", OPTIONS)
def test_a_job_needs_no_links_no_modes_and_replaces_no_folder_or_open_file(job, tmp_path):
    out = tmp_path / "out"
    more = {"test_file": "valid.csv"} if job == "finetune" else {}
    with DISK.mounted(out, is_windows=True):
        run(job, out, max_steps=2, **more)
        resume(job, out, max_steps=4, save_total_limit=1)
        before = {name: weight.clone() for name, weight in weights(out).items()}  # A copy maps no file.
        start = {"preset": None, "model": out, "config_overrides": None, "vocab_size": None}
        start = {name: value for name, value in start.items() if name in (*OPTIONS[job], "model")}
        run(job, out, max_steps=1, learning_rate=0.0, overwrite_output_dir=True, **start, **more)
        if job == "finetune":
            for _ in range(2):
                xl.predict(out, "valid.csv", output_file=out / "rows.parquet", overwrite=True)
    close(weights(out), before, 0)
    assert [path.name for path in out.glob("checkpoint-*")] == ["checkpoint-1"]


def test_output_that_windows_redirected(monkeypatch):
    model = saved_with_tokenizer(xl.XLNetLMHeadModel, "model")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["generate", "--model", model, "--prompt", "café 東 \x1b[2J", "--max-new-tokens", "1"]) == 0
    assert sys.stdout.buffer.getvalue().startswith(b"caf\xe9 \\u6771 \\x1b[2J")


def test_a_printed_command_suits_the_shell_of_windows(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "name", "nt")
        line = display.command_line(["train", r"runs\a", r"C:\My runs"])
    assert line == r'train runs\a "C:\My runs"'


def test_no_file_is_read_or_written_in_the_locale_s_encoding_and_workers_may_be_spawned():
    """Windows has no UTF-8 locale by default. It and macOS start a data loader's workers afresh."""
    script = f"""
import transformers_xl as xl
from short_runs import run
run("train", "lm", max_steps=1, validation_file="valid.txt")
workers = dict(dataloader_num_workers=1, dataloader_multiprocessing_context="spawn")
run("finetune", max_steps=1, test_file="valid.csv", **workers)
xl.convert({str(REFERENCE / "txl-tf-wt103")!r}, "converted")
"""
    lines = python("-X", "warn_default_encoding", "-c", script).stderr.splitlines()
    ours = str(Path(xl.__file__).parents[1])
    assert not [line for line in lines if "EncodingWarning" in line and ours in line and "site-packages" not in line]


needs_signals = pytest.mark.skipif(os.name == "nt", reason="Windows has no process groups and no fork server")


@contextmanager
def launched(*options):
    line = "finetune --task classification --preset transfo-xl-tiny --train-file rows.csv --output-dir out"
    line += " --config-overrides d_model=16,d_inner=16 --per-device-train-batch-size 2 --dataloader-num-workers 1"
    command = [sys.executable, "-m", "transformers_xl", *line.split(), *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


@needs_signals
@pytest.mark.parametrize("start", [None, pytest.param("forkserver", marks=pytest.mark.slow)])
def test_a_signal_to_the_whole_process_group_saves(start):
    """With a checkpoint after each epoch, the signal comes while the next epoch's worker starts."""
    options = ["--dataloader-multiprocessing-context", start, "--save-strategy=epoch"] if start else ["--save-steps=3"]
    with launched("--max-steps=100000", *options) as process:
        while process.poll() is None and not any(Path("out").glob("checkpoint-*/model.safetensors")):
            time.sleep(0.01)
        time.sleep(0.5 if start else 0)
        os.killpg(process.pid, signal.SIGTERM)
        message = process.communicate(timeout=120)[1].splitlines()[-1]
    assert process.returncode == 143 and "and saved out/checkpoint-" in message


@needs_signals
@pytest.mark.slow
def test_a_run_with_persistent_workers_from_a_fork_server_exits():
    workers = "--dataloader-persistent-workers", "--dataloader-multiprocessing-context=forkserver"
    with launched("--max-steps=2", *workers) as process:
        process.communicate(timeout=120)
    assert process.returncode == 0


def test_an_accelerator_that_does_not_work_can_be_left_out(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(PartialState, "default_device", torch.device("mps"))
    monkeypatch.setattr(PartialState, "_shared_state", {})
    assert default_device().type == "cpu"


def test_a_checkpoint_of_adapters_leaves_no_file_mapped(tmp_path, monkeypatch):
    """Windows could not remove the merged model from the temporary folder."""
    start = {"preset": None, "config_overrides": None, "lora": True, "max_steps": 2}
    run("finetune", "first", model=saved_with_tokenizer(xl.XLNetModel, "base"), **start)
    run("finetune", model="first/checkpoint-2", **start)
    mapped, cleanup = [], TemporaryDirectory.cleanup

    def watched(self):
        mapped.append([path for path in files_in_use() if path.startswith(self.name)])
        cleanup(self)

    monkeypatch.setattr(TemporaryDirectory, "cleanup", watched)
    xl.predict("out/checkpoint-2", ["the miller sold coal"])
    assert mapped == [[], []]
