"""What every training job does around its Trainer: arguments, the output folder, the model card and the Hub."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, set_seed

from ..hub.cards import model_card
from ..hub.pushing import push
from .checkpoints import checkpoints_in

COMMON_DEFAULTS = {"save_total_limit": 2, "logging_steps": 50, "hub_strategy": "end"}
LAST_CHECKPOINT = ("true", "last", "latest", "auto")
CARD_SETTINGS = ("learning_rate", "weight_decay", "warmup_steps", "seed")


def training_arguments(
    output_dir: str | Path, overwrite: bool, defaults: Mapping[str, Any], given: Mapping[str, Any]
) -> TrainingArguments:
    """Lay the user's arguments over a recipe's, and make sure that no earlier run is lost unasked."""
    defaults = {**COMMON_DEFAULTS, "use_cpu": not torch.accelerator.is_available(), **defaults}
    if "num_train_epochs" in given:
        defaults.pop("max_steps", None)
    resized = any(name in given for name in ("max_steps", "num_train_epochs"))
    if resized and defaults.get("warmup_steps", 0) >= 1:  # A warm-up in steps fits only the recipe's own length.
        defaults["warmup_steps"] = 0.05
    if "per_device_train_batch_size" in given:
        defaults.pop("gradient_accumulation_steps", None)
    if "gradient_accumulation_steps" in defaults:  # More processes share the recipe's batch, and do not multiply it.
        processes = int(os.environ.get("WORLD_SIZE", 1))
        defaults["gradient_accumulation_steps"] = max(1, defaults["gradient_accumulation_steps"] // processes)
    for what in ("eval", "save"):
        if f"{what}_steps" in given:
            defaults[f"{what}_strategy"] = "steps"
    arguments = TrainingArguments(**{**defaults, **given, "output_dir": str(output_dir)})

    folder = Path(output_dir)
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file, so it cannot be the output folder.")
    holds_a_run = checkpoints_in(folder) or (folder / "config.json").exists()
    if holds_a_run and not (overwrite or arguments.resume_from_checkpoint):
        raise FileExistsError(
            f"{folder} holds an earlier run. Pass --resume-from-checkpoint or --overwrite-output-dir, "
            "or choose another folder."
        )
    set_seed(arguments.seed)
    return arguments


def run_training(trainer: Trainer) -> dict[str, Any]:
    """Train, from the checkpoint that the arguments name if they do."""
    arguments = trainer.args
    resume: Any = arguments.resume_from_checkpoint
    if str(resume).lower() in LAST_CHECKPOINT:
        resume = True
    if not resume and arguments.should_save:  # Left in place, they would pass for this run's.
        for checkpoint in checkpoints_in(Path(str(arguments.output_dir))):
            shutil.rmtree(checkpoint.path)
    output = trainer.train(resume_from_checkpoint=resume)
    return {
        "steps": output.global_step,
        "train_loss": output.training_loss,
        "train_seconds": output.metrics["train_runtime"],
    }


def save_run(
    trainer: Trainer, results: dict[str, Any], scores: Mapping[str, Any], origin: str, **card: Any
) -> dict[str, Any]:
    """Write the model, its card and `results.json`, and only then push, so that a failed push loses nothing."""
    arguments = trainer.args
    folder = Path(str(arguments.output_dir))
    results = {**scores, **results, "output_dir": str(folder)}
    trainer.save_model(_internal_call=True)
    if not trainer.is_world_process_zero():
        return results
    batch = arguments.train_batch_size * arguments.world_size * arguments.gradient_accumulation_steps
    settings = {
        "steps": results["steps"],
        "batch_size": batch,
        **{name: getattr(arguments, name) for name in CARD_SETTINGS},
    }
    model: Any = trainer.model
    model_card(model.config, str(folder), origin, results=scores, settings=settings, **card).save(folder / "README.md")
    (folder / "training_args.bin").unlink(missing_ok=True)  # A pickle, which nothing needs to load the model.
    (folder / "results.json").write_text(json.dumps({k: v for k, v in results.items() if k != "output_dir"}, indent=2))
    if arguments.push_to_hub:
        options: dict[str, Any] = {
            "private": arguments.hub_private_repo,
            "token": arguments.hub_token,
            "revision": arguments.hub_revision,
        }
        results |= push(folder, arguments.hub_model_id, **options)
    return results
