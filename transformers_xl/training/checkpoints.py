"""A run's checkpoints: which are whole, which one to go on from, and which to remove."""

import json
import logging
import re
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..files.model_files import model_files
from ..files.processes import from_all
from ..files.record import MANIFEST, Record, listed
from ..files.saving import files_in, remove

logger = logging.getLogger(__name__)
STATE = "trainer_state.json"
WEIGHTS = ("model*.safetensors", "adapter_model.safetensors", "pytorch_model*", "global_step*")
PROGRESS = [("optimizer*", "global_step*"), ("scheduler.pt", "global_step*"), ("rng_state*.pth",)]
TRAINING_STATE = re.compile(
    r"(trainer_state|run_record)\.json|training_args\.bin|(memory_\d+|training_head)\.safetensors"
    r"|(optimizer|scheduler|scaler)\.pt|rng_state.*\.pth|global_step.*"
)
"""What is removed from a checkpoint that has no manifest, besides the model."""
_NAME = re.compile(r"checkpoint-(\d+)")


@dataclass
class Checkpoint:
    path: Path

    @cached_property
    def record(self) -> Record:
        return Record.read(self.path)

    @property
    def age(self) -> tuple[int, int]:
        """Greater for a newer one."""
        numbered = _NAME.fullmatch(self.path.name)
        return self.record.serial, int(numbered[1]) if numbered else 0

    @property
    def has_optimizer(self) -> bool:
        """False for a checkpoint of `--save-only-model`."""
        return self._has(*PROGRESS)

    @property
    def is_whole(self) -> bool:
        """Whether it has all that was written to it. Without a manifest, that is all that a resume needs."""
        names = list(listed(self.path))
        complete = self._has((STATE,), WEIGHTS) and bool(names or self.has_optimizer)
        return complete and all(map(_is_readable, [self.path / name for name in names] or self.path.iterdir()))

    def _has(self, *required: tuple[str, ...]) -> bool:
        return all(any(any(self.path.glob(pattern)) for pattern in patterns) for patterns in required)

    def files(self) -> list[str]:
        """Those that a run wrote here, as opposed to the user, by their paths in the run's folder."""
        names = list(listed(self.path))
        if not names and self.path.is_dir():
            names = [*model_files(self.path), *filter(TRAINING_STATE.fullmatch, files_in(self.path))]
        return [f"{self.path.name}/{name}" for name in (*names, MANIFEST)]


def _is_readable(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            with safe_open(path, "pt"):
                pass
    except (ValueError, SafetensorError, FileNotFoundError):
        return False
    return zipfile.is_zipfile(path) if path.suffix in (".pt", ".pth") else path.exists()


def checkpoints_in(folder: Path) -> list[Checkpoint]:
    """Newest first, whole or not. A folder of the user's with such a name is none."""
    signs = (MANIFEST, STATE, "config.json", "adapter_config.json")
    found = [
        Checkpoint(path)
        for path in folder.glob("checkpoint-*")
        if _NAME.fullmatch(path.name) and any((path / name).exists() for name in signs)
    ]
    return sorted(found, key=lambda checkpoint: checkpoint.age, reverse=True)


def whole_checkpoint(path: Path) -> Checkpoint | None:
    """The checkpoint at `path`, or else the newest before it, that every process finds whole.

    For a run's folder it is the newest of all, or None if that run has not got as far as its first.
    """
    asked = Checkpoint(path)
    if _NAME.fullmatch(path.name):
        candidates = [older for older in checkpoints_in(path.parent) if older.age[1] <= asked.age[1]]
        candidates.sort(key=lambda checkpoint: checkpoint.age[1], reverse=True)
    else:  # A run's folder, or a checkpoint under another name.
        candidates = checkpoints_in(path) or ([asked] if (path / STATE).exists() else [])
    runs = [checkpoint.record.run for checkpoint in candidates if (checkpoint.path / STATE).exists()]
    whole = {}
    for checkpoint in candidates:
        if checkpoint.is_whole and checkpoint.record.run == runs[0]:
            whole[checkpoint.record.run, checkpoint.age] = checkpoint
    everywhere = from_all(list(whole))
    chosen = next((whole[key] for key in everywhere[0] if all(key in keys for keys in everywhere)), None)
    for passed in candidates[: candidates.index(chosen)] if chosen else candidates:
        logger.warning("Passing over %s, which is incomplete, or missing on another node.", passed.path)
    if chosen is None and any(everywhere):
        raise FileNotFoundError(f"The nodes have no checkpoint in common in {path}. Copy one node's to the others.")
    if chosen is None and (runs or _NAME.fullmatch(path.name)):
        raise FileNotFoundError(f"There is no whole checkpoint at {path}.")
    if chosen and not chosen.has_optimizer:
        raise ValueError(
            f"Cannot resume from {chosen.path}: it was saved with --save-only-model, so it has no optimizer state. "
            "To train it further, pass it as --model to a new run."
        )
    return chosen


def remove_old_checkpoints(folder: Path, record: Record, best: str | None, limit: int | None) -> None:
    """Those of a run that this job replaces, and the run's own past the `limit`, but never the last or the `best`."""
    found = checkpoints_in(folder)
    own = [one for one in found if one.record.run == record.run and (one.path / STATE).exists()]
    needed = own[:1] + [one for one in own[1:] if one.path.name == Path(best or "").name]
    spare = [one for one in own if one not in needed]
    if limit and limit > 0:
        spare = spare[: max(0, limit - len(needed))]
    for checkpoint in reversed(found):
        if checkpoint not in needed + spare and (record.job or checkpoint in own):
            remove(folder, checkpoint.files())
