"""Real `torchrun` with gloo on loopback, and a real kill."""

import json
import subprocess
import sys
import time

import pytest
from helpers import ROOT, close, python, run_cli, story
from safetensors.torch import load_file
from test_language_modeling import job


def test_two_processes_with_accumulation_give_the_results_of_one(tmp_path):
    (tmp_path / "text.txt").write_text(story(120))
    rows = [f"{line},{'coal' in line}\n" for line in story(41).splitlines() if line]
    (tmp_path / "rows.csv").write_text("text,label\n" + "".join(rows))
    python(ROOT / "tests/runs/distributed_checks.py", tmp_path, 1)
    python(ROOT / "tests/runs/distributed_checks.py", tmp_path, 2, processes=2)
    one, two = (json.loads((tmp_path / f"results-{count}.json").read_text()) for count in (1, 2))
    assert len(one) == 7
    for name, expected in one.items():
        assert two[name] == pytest.approx(expected, abs=1e-4), name


def test_a_killed_run_resumes_to_the_same_weights(tmp_path, capsys):
    (tmp_path / "text.txt").write_text(story(400))
    whole, killed = (
        job("train", tmp_path / "text.txt", tmp_path / name, "--max-steps", 150, "--save-steps", 5)
        for name in ("whole", "killed")
    )
    run_cli(capsys, *whole)
    with subprocess.Popen(
        [sys.executable, "-m", "transformers_xl", *map(str, killed)], stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None and not any((tmp_path / "killed").glob("checkpoint-[2-9][05]")):
            time.sleep(0.002)
        process.kill()
    assert not (tmp_path / "killed/model.safetensors").exists()
    run_cli(capsys, *killed, "--resume-from-checkpoint")
    close(load_file(tmp_path / "killed/model.safetensors"), load_file(tmp_path / "whole/model.safetensors"), 0)
