"""Trainer's arguments for a run: the recipe's, the user's, and on a resume the stored ones."""

import dataclasses
import json
import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from ..files.processes import uses_cpu
from ..options.declaring import flag

logger = logging.getLogger(__name__)
COMMON_DEFAULTS = {"save_total_limit": 2, "logging_steps": 50, "hub_strategy": "end"}
PER_DEVICE, ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"
LENGTH = ("max_steps", "num_train_epochs")
FIXED = (
    *("seed", "data_seed", "train_sampling_strategy", "dataloader_drop_last", "lr_scheduler_type"),
    *("optim", "optim_args", "optim_target_modules", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("label_smoothing_factor", "neftune_noise_alpha", "metric_for_best_model", "greater_is_better"),
)
"""They decide the order of the data, or the meaning of what a checkpoint holds, so a resume cannot change them."""
NOT_STORED = (
    *("resume_from_checkpoint", "ignore_data_skip", "push_to_hub", "hub_token", "use_cpu", "local_rank"),
    *("ddp_backend", "disable_tqdm", "accelerator_config", "parallelism_config"),
)
"""They are about one launch on one machine."""


def plain(value: object) -> object:
    """A value as JSON would return it."""
    return json.loads(json.dumps(value, default=_json_form))


def _json_form(value: Any) -> object:
    """NumPy and pandas have `tolist`, also for a single number."""
    return dict(value) if isinstance(value, Mapping) else value.tolist() if hasattr(value, "tolist") else str(value)


def storable(arguments: Mapping[str, object]) -> dict[str, Any]:
    return {name: plain(value) for name, value in arguments.items() if name not in NOT_STORED}


def with_defaults(defaults: Mapping[str, object], given: Mapping[str, object]) -> dict[str, Any]:
    """Lay the user's arguments over others, and drop those of the others that they contradict."""
    merged = dict(defaults)
    if "num_train_epochs" in given:
        merged.pop("max_steps", None)
    for what in ("eval", "save"):
        if f"{what}_steps" in given:
            merged[f"{what}_strategy"] = "steps"
    return merged | dict(given)


def new_arguments(recipe: Mapping[str, Any], given: Mapping[str, Any], processes: int) -> dict[str, Any]:
    """More processes share the recipe's batch, and do not multiply it. A batch of the user's is for each process."""
    defaults = {**COMMON_DEFAULTS, **recipe}
    if any(name in given for name in LENGTH) and defaults.get("warmup_steps", 0) >= 1:
        defaults["warmup_steps"] = 0.05  # A warm-up in steps fits only the recipe's own length.
    if PER_DEVICE in given:
        defaults.pop(ACCUMULATION, None)
    elif PER_DEVICE in defaults and ACCUMULATION not in given:
        defaults |= divided(defaults[PER_DEVICE] * defaults.get(ACCUMULATION, 1), processes, defaults[PER_DEVICE])
    return with_defaults(defaults, given)


def divided(batch: int, processes: int, most_rows: int) -> dict[str, int]:
    """The same `batch` in as few accumulation steps as `most_rows` on a device allow."""
    share, remainder = divmod(batch, processes)
    if remainder:
        counts = ", ".join(str(count) for count in range(1, batch + 1) if batch % count == 0)
        raise ValueError(
            f"The batch of {batch} cannot be divided among {processes} processes. Use one of {counts} processes, or "
            f"begin a run with another batch: {flag(PER_DEVICE)} {share + 1} makes it {(share + 1) * processes}."
        )
    rows = max(rows for rows in range(1, most_rows + 1) if share % rows == 0)
    return {PER_DEVICE: rows, ACCUMULATION: share // rows}


def resumed_arguments(
    stored: Mapping[str, Any], batch: int, given: Mapping[str, Any], processes: int
) -> dict[str, Any]:
    """The stored arguments under the user's. What the user leaves open of the batch is set to keep its size."""
    if PER_DEVICE in given:
        division = {ACCUMULATION: max(1, batch // (given[PER_DEVICE] * processes))}
    elif ACCUMULATION in given:
        division = {PER_DEVICE: max(1, batch // (given[ACCUMULATION] * processes))}
    else:
        division = divided(batch, processes, stored.get(PER_DEVICE, default_of(PER_DEVICE)))
    return with_defaults({**stored, **division}, given)


def default_of(name: str) -> object:
    return next((plain(field.default) for field in dataclasses.fields(TrainingArguments) if field.name == name), None)


def differences(stored: Mapping[str, object], given: Mapping[str, object], names: Collection[str]) -> dict[str, str]:
    """A phrase for each of `names` whose value differs."""
    pairs = {name: (_single(stored.get(name)), _single(given.get(name))) for name in names}
    return {
        name: f"{flag(name)} was {'not given' if old is None else old} and is now {new}"
        for name, (old, new) in pairs.items()
        if old != new and not _same_file(old, new)
    }


def _single(value: object) -> Any:
    """The command line passes one file as a list, and Python callers may not."""
    value = plain(value)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _same_file(old: object, new: object) -> bool:
    return isinstance(old, str) and isinstance(new, str) and os.path.realpath(old) == os.path.realpath(new)


def on_this_machine(output_dir: Path, arguments: Mapping[str, Any]) -> TrainingArguments:
    """Every disk gets a copy of what the first process saves, so no other process needs to."""
    handled_by_the_run = {"save_on_each_node": False, "resume_from_checkpoint": None}
    machine = {"use_cpu": uses_cpu()}
    made = TrainingArguments(**{**machine, **arguments, "output_dir": str(output_dir), **handled_by_the_run})
    use_one_gpu(made)
    return made


def use_one_gpu(arguments: TrainingArguments) -> None:
    """Trainer would use DataParallel, which splits the memory by position and multiplies the batch."""
    if arguments.n_gpu > 1:
        logger.warning(
            "Using one of %d GPUs. To use all, start the command as `torchrun --nproc-per-node %d -m transformers_xl`.",
            arguments.n_gpu,
            arguments.n_gpu,
        )
        arguments._n_gpu = 1
