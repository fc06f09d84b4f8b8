"""The output folder: what may be written over, and moving a finished model in."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..hub.cards import model_card
from . import folders
from .checkpoints import ResumingTrainer
from .processes import from_all, mirror
from .progress import draw_loss
from .record import checkpoints_in

logger = logging.getLogger(__name__)
CARD_SETTINGS = ("learning_rate", "weight_decay", "warmup_steps", "seed")
MODEL_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "generation_config.json")
CARD, RESULTS, CURVE = "README.md", "results.json", "loss.png"


def model_files_in(folder: Path) -> list[str]:
    """The config, and the user's files that a model saved there would replace."""
    ours = folders.listed(folder)
    return [name for name in MODEL_FILES if (folder / name).exists() and (name == "config.json" or name not in ours)]


def check_folder(folder: Path, overwrite: bool, tokenizer: str | None) -> None:
    """Refuse a folder in which a new run would destroy something."""
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file, so it cannot be the output folder.")
    present = model_files_in(folder)
    if tokenizer and Path(tokenizer).resolve() == folder.resolve():  # It is saved again as it is.
        present = [name for name in present if not name.startswith("tokenizer")]
    if "config.json" in present and b'"model_type"' not in (folder / "config.json").read_bytes():
        raise FileExistsError(f"{folder} has a config.json that is no model's. Move it, or choose another folder.")
    if (folder / "adapter_config.json").exists() and "adapter_config.json" not in folders.listed(folder):
        raise FileExistsError(
            f"{folder} holds an adapter, which would hide a model saved there. Choose another folder."
        )
    if not overwrite and (present or checkpoints_in(folder)):
        raise FileExistsError(
            f"{folder} holds an earlier run. Pass --resume-from-checkpoint or --overwrite-output-dir, "
            "or choose another folder."
        )


def unrecorded_results(folder: Path) -> dict[str, object] | None:
    """The results of a run that finished without a manifest."""
    try:
        results = json.loads((folder / RESULTS).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    is_ours = isinstance(results, dict) and {"steps", "train_loss", "train_seconds"} <= results.keys()
    return results if is_ours and not folders.listed(folder) else None


def replaceable(folder: Path) -> set[str]:
    """An earlier run's files. Without a manifest, its results and its card are known by their content."""
    ours = folders.written_by_us(folder)
    if (folder / "config.json").exists():  # Left there, these would be read as part of the new model.
        ours |= {*MODEL_FILES, "added_tokens.json", "special_tokens_map.json"}
    if unrecorded_results(folder) is not None:
        card = (folder / CARD).read_bytes().rstrip() if (folder / CARD).is_file() else b""
        ours |= {RESULTS, *[CARD] * (b"\nmodel_id = " in card and card.rpartition(b"\n")[2].startswith(b"| seed |"))}
    return ours


def free_name(name: str, folder: Path, ours: set[str]) -> str:
    """`name`, or if the user has such a file, one like `README.1.md`."""
    path, number = Path(name), 0
    while name not in ours and (folder / name).exists():
        number += 1
        name = path.with_suffix(f".{number}{path.suffix}").as_posix()
    return name


def save(
    trainer: ResumingTrainer,
    staging: Path,
    results: dict[str, Any],
    scores: Mapping[str, Any],
    origin: str,
    card: Mapping[str, Any],
) -> dict[str, Any]:
    """Add the model and its notes to what is in `staging`, and move it all in. Returns `results` with final paths."""
    folder, extras = trainer.folder, folders.files_in(staging)
    from_all(None)
    trainer.save_model(str(staging), _internal_call=True)
    if trainer.is_world_process_zero():
        (staging / "training_args.bin").unlink(missing_ok=True)  # A pickle, which nothing needs to load the model.
        settings = {"steps": results["steps"], "batch_size": trainer.record.batch}
        settings |= {name: getattr(trainer.args, name) for name in CARD_SETTINGS}
        model: Any = trainer.model
        model_card(model.config, str(folder), origin, results=scores, settings=settings, **card).save(staging / CARD)
        draw_loss(trainer.state.log_history, staging / CURVE)
        extras += [CARD, RESULTS, CURVE]
    extras, ours = from_all(extras)[0], replaceable(folder)
    names = {name: free_name(name, folder, ours) for name in extras}
    results = {key: _moved(value, staging, folder, names) for key, value in results.items()}
    if trainer.is_world_process_zero():
        (staging / RESULTS).write_text(json.dumps(results, indent=2))
        replace(trainer.record, results=results).write(staging)
    mirror(staging, trainer.is_writer)
    if trainer.is_writer:
        for name, free in names.items():
            if free != name and (staging / name).exists():
                logger.warning("%s is not this program's file, so the run's is saved as %s.", folder / name, free)
                (staging / name).rename(staging / free)
        folders.publish(staging, folder, stale=ours)
    from_all(None)
    if trainer.is_writer:
        trainer.remove_old_checkpoints(folder)
    from_all(None)
    return results


def _moved(value: object, staging: Path, folder: Path, names: Mapping[str, str]) -> object:
    if isinstance(value, list):
        return [_moved(item, staging, folder, names) for item in value]
    if not isinstance(value, (str, Path)) or not Path(value).is_relative_to(staging):
        return value
    name = Path(value).relative_to(staging).as_posix()
    return str(folder / names.get(name, name))
