"""What a run writes down about itself, and finding the checkpoint to go on from."""

import json
import logging
import re
import zipfile
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from . import folders
from .processes import from_all

logger = logging.getLogger(__name__)
RECORD = ".run.json"
STATE = "trainer_state.json"
WEIGHTS = ("model*.safetensors", "adapter_model.safetensors", "pytorch_model*", "global_step*")
PROGRESS = [("optimizer*", "global_step*"), ("scheduler.pt", "global_step*"), ("rng_state*.pth",)]
TRAINER_FILES = re.compile(
    r"(adapter_|generation_|tokenizer_)?config\.json|tokenizer\.json|trainer_state\.json|training_args\.bin|spiece\.model"
    r"|(adapter_model|model|memory_).*\.safetensors(\.index\.json)?|(optimizer|scheduler|scaler)\.pt|rng_state.*\.pth"
)
"""What is removed from a checkpoint that has no manifest, besides the model's code."""
_NAME = re.compile(r"checkpoint-(\d+)")


@dataclass
class Record:
    """Stored as `.run.json` in each checkpoint and beside the final model."""

    run: str = ""
    """Tells this run's checkpoints from another's."""
    serial: int = 0
    """Counts the checkpoints written to a folder. The newest is not the highest step if a run went back."""
    job: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    given: dict[str, Any] = field(default_factory=dict)
    """Trainer's arguments as the user gave them."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """The same, with the recipe's."""
    batch: int | None = None
    """Rows in a step, over all processes and accumulation steps."""
    data: dict[str, str] = field(default_factory=dict)
    kept: dict[str, Any] = field(default_factory=dict)
    results: dict[str, Any] | None = None

    @classmethod
    def read(cls, folder: Path) -> "Record":
        """An empty record if the folder has none."""
        try:
            return cls(**json.loads((folder / RECORD).read_bytes()))
        except (FileNotFoundError, json.JSONDecodeError):
            return cls()

    def write(self, folder: Path) -> None:
        (folder / RECORD).write_text(json.dumps(asdict(self), indent=1))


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

    def is_whole(self, weights_suffice: bool) -> bool:
        names = list(folders.listed(self.path))
        required = [(STATE,), WEIGHTS, *([] if weights_suffice or names else PROGRESS)]
        complete = all(any(any(self.path.glob(pattern)) for pattern in patterns) for patterns in required)
        return complete and all(map(_is_readable, [self.path / name for name in names] or self.path.iterdir()))

    def files(self) -> list[str]:
        """Those that a run wrote here, as opposed to the user."""
        return list(folders.listed(self.path)) or [
            name
            for name in folders.files_in(self.path)
            if TRAINER_FILES.fullmatch(name) or name.endswith(".py") or name.startswith("global_step")
        ]

    def remove(self) -> None:
        """The state goes first, so that what a kill leaves is not taken for whole."""
        folders.remove(self.path, sorted(self.files(), key=lambda name: (name != STATE, name == "config.json")))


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
    signs = (folders.MANIFEST, STATE, "config.json", "adapter_config.json")
    found = [
        Checkpoint(path)
        for path in folder.glob("checkpoint-*")
        if _NAME.fullmatch(path.name) and any((path / name).exists() for name in signs)
    ]
    return sorted(found, key=lambda checkpoint: checkpoint.age, reverse=True)


def whole_checkpoint(path: Path, weights_suffice: bool = False) -> Checkpoint | None:
    """The checkpoint at `path`, or else the newest before it, that every process finds whole.

    For a run's folder it is the newest of all, or None if that run has not got as far as its first.
    """
    asked = Checkpoint(path)
    if _NAME.fullmatch(path.name):
        candidates = [older for older in checkpoints_in(path.parent) if older.age[1] <= asked.age[1]]
        candidates.sort(key=lambda checkpoint: checkpoint.age[1], reverse=True)
    else:  # A run's folder, or a checkpoint under another name.
        candidates = checkpoints_in(path) or [asked] * (path / STATE).exists()
    runs = [checkpoint.record.run for checkpoint in candidates if (checkpoint.path / STATE).exists()]
    whole = {}
    for checkpoint in candidates:
        if checkpoint.is_whole(weights_suffice) and checkpoint.record.run == runs[0]:
            whole[checkpoint.record.run, checkpoint.age] = checkpoint
    everywhere = from_all(list(whole))
    chosen = next((whole[key] for key in everywhere[0] if all(key in keys for keys in everywhere)), None)
    for passed in candidates[: candidates.index(chosen)] if chosen else candidates:
        logger.warning("Passing over %s, which is incomplete, or missing on another node.", passed.path)
    if chosen is None and any(everywhere):
        raise FileNotFoundError(f"The nodes have no checkpoint in common in {path}. Copy one node's to the others.")
    if chosen is None and (runs or _NAME.fullmatch(path.name)):
        raise FileNotFoundError(f"There is no whole checkpoint at {path}.")
    return chosen
