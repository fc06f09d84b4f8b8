"""The output folder: what may be written over, and moving a finished model in."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..files.model_files import TOKENIZER_FILES, free_name
from ..files.processes import from_all, mirror
from ..files.record import listed, write_manifest, written_by_us
from ..files.saving import commit, files_in
from ..hub.cards import CARD, model_card, tokenizer_details
from .checkpoints import checkpoints_in
from .progress import draw_loss
from .trainer import BaseTrainer

logger = logging.getLogger(__name__)
CARD_SETTINGS = ("learning_rate", "weight_decay", "warmup_steps", "seed")
MODEL_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "generation_config.json")
RESULTS, CURVE, PREDICTIONS = "results.json", "loss.png", "predictions"


def model_files_in(folder: Path) -> list[str]:
    """The config, and the user's files that a model saved there would replace."""
    ours = listed(folder)
    return [name for name in MODEL_FILES if (folder / name).exists() and (name == "config.json" or name not in ours)]


def check_folder(folder: Path, overwrite: bool, tokenizer: str | None) -> None:
    """Refuse a folder in which a new run would destroy something."""
    present = model_files_in(folder)
    if tokenizer and Path(tokenizer).resolve() == folder.resolve():  # It is saved again as it is.
        present = [name for name in present if not name.startswith("tokenizer")]
    if "config.json" in present and b'"model_type"' not in (folder / "config.json").read_bytes():
        raise FileExistsError(f"{folder} has a config.json that is no model's. Move it, or choose another folder.")
    if (folder / "adapter_config.json").exists() and "adapter_config.json" not in listed(folder):
        raise FileExistsError(
            f"{folder} holds an adapter, which would hide a model saved there. Choose another folder."
        )
    if not overwrite and (present or checkpoints_in(folder)):
        raise FileExistsError(
            f"{folder} holds an earlier run. Pass --resume-from-checkpoint or --overwrite-output-dir, "
            "or choose another folder."
        )


def check_saving(trainer: BaseTrainer, card: Mapping[str, Any]) -> None:
    """Try before the first step what could otherwise fail only after the last."""
    model: Any = trainer.model
    str(model_card(model.config, **card)).encode()
    if model.can_generate():
        model.generation_config.validate(strict=True)


def save(
    trainer: BaseTrainer, staging: Path, results: dict[str, Any], scores: Mapping[str, Any], card: Mapping[str, Any]
) -> dict[str, Any]:
    """Add the model and its notes to what is in `staging`, and move it all in. Returns `results` with final paths."""
    folder, extras = trainer.folder, files_in(staging)
    from_all(None)
    trainer.save_model(str(staging), _internal_call=True)
    if trainer.is_world_process_zero():
        (staging / "training_args.bin").unlink(missing_ok=True)  # A pickle, which nothing needs to load the model.
        args = trainer.args  # --auto-find-batch-size may have lowered their batch size.
        batch = trainer._train_batch_size * args.gradient_accumulation_steps * args.world_size
        settings = {"steps": results["steps"], "batch_size": batch}
        settings |= {name: getattr(args, name) for name in CARD_SETTINGS}
        model: Any = trainer.model
        details: dict[str, Any] = {"results": scores, "settings": settings, **card}
        model_card(model.config, **tokenizer_details(trainer.processing_class), **details).save(staging / CARD)
        draw_loss(trainer.state.log_history, staging / CURVE)
        extras += [CARD, RESULTS, CURVE]
    ours = written_by_us(folder)
    if (folder / "config.json").exists():  # Left there, these would be read as part of the new model.
        ours |= {*MODEL_FILES, *TOKENIZER_FILES}
    names = {name: free_name(name, folder, ours) for name in from_all(extras)[0]}
    if predictions := [str(folder / free) for name, free in names.items() if name.startswith(f"{PREDICTIONS}/")]:
        results["predictions"] = predictions
    if trainer.is_world_process_zero():
        (staging / RESULTS).write_text(json.dumps(results, indent=2), encoding="utf-8")
        replace(trainer.record, results=results).write(staging)
    mirror(staging, trainer.is_writer)
    if trainer.is_writer:
        for name, free in names.items():
            if free != name and (staging / name).exists():
                logger.warning("%s is not this program's file, so the run's is saved as %s.", folder / name, free)
                (staging / name).rename(staging / free)
        write_manifest(staging)
        commit(folder, stale=ours)
    trainer.remove_old_checkpoints(folder)
    return results
