"""Reading checkpoints of format 1, which have no run record and no list of their files."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .presets import Preset
from .settings import ACCUMULATION, FIXED, LENGTH, PER_DEVICE

RECIPE_FIELDS = ("tokenizer", "eval_mem_len", "seq_len", "reuse_len", "num_predict", "vocab_size")
"""All that a preset's `data` could hold when format 1 was written."""
FROM_PICKLE = (
    *(*FIXED, *LENGTH, PER_DEVICE, ACCUMULATION, "learning_rate", "warmup_steps", "lr_scheduler_kwargs"),
    *("max_grad_norm", "bf16", "fp16", "load_best_model_at_end", "save_total_limit", "per_device_eval_batch_size"),
    *(f"{what}_{how}" for what in ("logging", "eval", "save") for how in ("strategy", "steps")),
)
"""The arguments that are taken from `training_args.bin`."""


def recipe_of_that_time(preset: Preset) -> Preset:
    """Today's preset without the options that the run cannot have had, such as Muon."""
    return replace(preset, data={name: value for name, value in preset.data.items() if name in RECIPE_FIELDS})


class _Inert:
    """Stands in for every class in a pickle, so that reading it runs nothing."""

    def __init__(self, *values: Any) -> None:
        self.values = values


def stored_arguments(checkpoint: Path) -> tuple[Mapping[str, Any], int]:
    """The arguments in a checkpoint's `training_args.bin`, and the size of the batch over all processes."""
    path = checkpoint / "training_args.bin"
    if not path.exists():
        return {}, 0
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(type("Inert", (_Inert,), {}), name) for name in names]):
        fields = vars(torch.load(path, weights_only=True))
    values = {name: fields[name] for name in FROM_PICKLE if name in fields}
    values |= {name: value.values[-1].lower() for name, value in values.items() if isinstance(value, _Inert)}  # Enums.
    processes = len(list(checkpoint.glob("rng_state_*.pth"))) or 1
    if "distributed_state" in fields:  # Only the first node's files may be here.
        processes = vars(fields["distributed_state"]).get("num_processes", processes)
    return values, values[PER_DEVICE] * values[ACCUMULATION] * processes * max(1, fields.get("_n_gpu", 1))
