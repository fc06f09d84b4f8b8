"""What `test_distributed.py` runs on two nodes or under an engine: a signal to one process stops each job."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from short_runs import OPTIONS, after_step, resume, run
from torch.distributed.tensor import DTensor

STREAMS = {"validation_file": "valid.txt", "per_device_eval_batch_size": 4 // int(os.environ.get("WORLD_SIZE", 1))}
HELD_OUT = {
    "train": {**STREAMS, "eval_steps": 2},
    "pretrain": STREAMS,
    "finetune": {"validation_file": "valid.csv", "max_eval_samples": 33, "eval_steps": 2},  # Uneven shares.
}


def adapt(folder, **engine):
    """Both the adapters and the scale of the targets are merged into the weights after training."""
    files = {name: f"{name}{os.environ.get('RANK')}.csv" for name in ("train_file", "validation_file")}
    for file, source in zip(files.values(), ("rows.csv", "valid.csv"), strict=True):
        Path(file).write_text(Path(source).read_text().replace(",coal", ",900").replace(",other", ",100"))
    options = {"preset": None, "config_overrides": None, "model": "finetune", "task": "regression", "lora": True}
    options |= engine
    return run("finetune", folder, **files, **options)


def stop_last_process(model):
    assert isinstance(next(model.parameters()), DTensor) == ("ACCELERATE_USE_FSDP" in os.environ)
    if os.environ["RANK"] == "1":
        signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    results, engine = {}, {"deepspeed": sys.argv[1]} if sys.argv[1:] else {}
    for job in OPTIONS:
        with after_step(3, stop_last_process), pytest.raises(KeyboardInterrupt, match="step 3"):
            run(job, job, save_total_limit=9, **HELD_OUT[job], **engine)
        results[job] = resume(job, job)
    if engine:
        adapt("adapted", **engine)
        resume("train", "still", resume_from_checkpoint="train/checkpoint-3", learning_rate=0.0)
    elif "ACCELERATE_USE_FSDP" in os.environ:
        adapt("adapted")
        with pytest.raises(ValueError, match="--long-documents does not go with FSDP"):
            run("finetune", long_documents=True)
        os.environ["FSDP_ACTIVATION_CHECKPOINTING"] = "true"
        with pytest.raises(ValueError, match="--gradient-checkpointing"):
            run("train")
    else:
        Path("own.txt").write_text(Path("text.txt").read_text() + "coal\n" * int(os.environ["RANK"]))
        with pytest.raises(ValueError, match="not the same on every node"):
            run("train", train_file="own.txt")
    if os.environ["RANK"] == "0":
        Path("results.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()
