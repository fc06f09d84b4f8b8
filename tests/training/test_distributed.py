"""Real `torchrun` with gloo on loopback, and a real kill."""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import ROOT, close, python, run_cli, story
from launched_runs import HELD_OUT, adapt
from short_runs import OPTIONS, contents, logged, resume, run, weights, write_data

LAUNCHED = ROOT / "tests/training/launched_runs.py"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def assert_like_one_process(*folders):
    results = json.loads((folders[0] / "results.json").read_text())
    for job in OPTIONS:
        alone = run(job, f"{job}-alone", **HELD_OUT[job])
        assert results[job]["loss"] == pytest.approx(alone["loss"], abs=1e-4), job
        assert results[job].get("parameters") == alone.get("parameters"), job
        for folder in folders:
            assert logged(folder / job) == pytest.approx(logged(f"{job}-alone"), abs=1e-4), job
            close(weights(folder / job), weights(f"{job}-alone"), 1e-3)
            saved, expected = (
                {name: content for name, content in contents(path).items() if "/" not in name}
                for path in (folder / job, f"{job}-alone")
            )
            assert saved.keys() == expected.keys()
            assert all(saved[name] == expected[name] for name in saved if name.endswith(".py") or name == "config.json")


@pytest.mark.slow
def test_two_nodes_that_share_no_disk_give_the_results_of_one_process(tmp_path):
    nodes, port = [tmp_path / "first", tmp_path / "second"], free_port()

    def launch(node):
        node.mkdir()
        write_data(node)
        launcher = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={nodes.index(node)}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        python(*launcher, LAUNCHED, cwd=node, HF_DATASETS_CACHE=node / "cache")

    with ThreadPoolExecutor() as pool:
        list(pool.map(launch, nodes))
    assert_like_one_process(*nodes)
    for job in OPTIONS:  # Either node's checkpoint is whole, and one process can go on from it.
        resume(job, f"{job}-moved", resume_from_checkpoint=nodes[1] / job / "checkpoint-3")
        assert logged(f"{job}-moved") == pytest.approx(logged(f"{job}-alone"), abs=1e-4)


@pytest.mark.slow
def test_a_sharded_run_resumes_and_ends_as_an_ordinary_folder(tmp_path):
    launcher = ["-m", "accelerate.commands.launch", "--config_file", ROOT / "examples/fsdp.yaml"]
    python(*launcher, "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}", LAUNCHED)
    assert_like_one_process(tmp_path)
    adapt("adapted-alone")
    close(weights("adapted"), weights("adapted-alone"), 1e-2)


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed, which compiles code on its first use")
@pytest.mark.parametrize("stage", [2, 3])
def test_a_run_under_deepspeed_resumes_and_ends_as_an_ordinary_folder(stage, tmp_path):
    from_trainer = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    config = {"zero_optimization": {"stage": stage}, **dict.fromkeys(from_trainer, "auto")}
    Path("zero.json").write_text(json.dumps(config))
    python(LAUNCHED, "zero.json", processes=2, DS_ACCELERATOR="cpu")
    assert_like_one_process(tmp_path)
    assert Path("adapted/checkpoint-6/global_step6").is_dir()
    close(weights("still"), weights("train/checkpoint-3"), 0)  # A resume's new rate holds.
    adapt("adapted-alone")
    close(weights("adapted"), weights("adapted-alone"), 1e-2)


@pytest.mark.slow
def test_two_processes_with_accumulation_give_the_results_of_one(tmp_path):
    (tmp_path / "text.txt").write_text(story(120))
    for seed, name in enumerate(("rows.csv", "valid.csv")):
        rows = [f"{line},{'coal' in line}\n" for line in story(41, seed).splitlines() if line]
        (tmp_path / name).write_text("text,label\n" + "".join(rows))
    python(ROOT / "tests/training/distributed_checks.py", tmp_path, 1)
    python(ROOT / "tests/training/distributed_checks.py", tmp_path, 2, processes=2)
    one, two = (json.loads((tmp_path / f"results-{count}.json").read_text()) for count in (1, 2))
    assert len(one) == 7
    for name, expected in one.items():
        assert two[name] == pytest.approx(expected, abs=1e-4), name


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(capsys):
    line = "train --preset transfo-xl-tiny --train-file text.txt --tgt-len 8 --config-overrides d_model=32,d_inner=32"
    words = [*line.split(), "--max-steps=40", "--save-steps=10", "--per-device-train-batch-size=2", "--output-dir"]
    run_cli(capsys, *words, "whole")
    with subprocess.Popen(
        [sys.executable, "-m", "transformers_xl", *words, "out"], stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None and not any(Path("out").glob("checkpoint-10/model.safetensors")):
            time.sleep(0.002)
        process.kill()
    assert not Path("out/model.safetensors").exists()
    run_cli(capsys, *words, "out", "--resume-from-checkpoint")
    close(weights(), weights("whole"), 0)
