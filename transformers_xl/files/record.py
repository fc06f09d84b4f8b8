"""What a run writes down: its record, and the manifest of its files. No other file is replaced or removed."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .model_files import read_settings
from .saving import files_in

RECORD = "run_record.json"
HIDDEN_RECORD = ".run.json"
"""Its name in format 2, which `cp checkpoint/*` left behind."""
FORMAT = 3
MANIFEST = ".written.json"
TENSOR_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".distcp")
"""These are large and nobody edits them, so the manifest holds their size in place of a hash."""


@dataclass
class Record:
    """Stored in each checkpoint and beside the final model."""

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
    format: int = 2
    """The format in which the run began. A run keeps the splits of its data, and all else that its format implies."""

    @classmethod
    def read(cls, folder: Path) -> "Record":
        """An empty record if the folder has none."""
        try:
            path = folder / (RECORD if (folder / RECORD).exists() else HIDDEN_RECORD)
            return cls(**json.loads(path.read_bytes()))
        except (FileNotFoundError, json.JSONDecodeError):
            return cls(format=1)

    def write(self, folder: Path) -> None:
        (folder / RECORD).write_text(json.dumps(asdict(self), indent=1), encoding="utf-8")


def fingerprint(parts: Iterable[object]) -> str:
    """A digest of arrays or JSON values."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else json.dumps(part, default=str).encode())
    return digest.hexdigest()


def _signature(path: Path) -> str:
    if path.suffix in TENSOR_SUFFIXES:
        return f"{path.stat().st_size} bytes"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(staged: Path) -> None:
    signatures = {name: _signature(staged / name) for name in files_in(staged)}
    (staged / MANIFEST).write_text(json.dumps(signatures, indent=1), encoding="utf-8")


def listed(folder: Path) -> dict[str, str]:
    """A signature by relative path. A folder without a readable manifest has an empty one."""
    return read_settings(folder / MANIFEST)


def written_by_us(folder: Path) -> set[str]:
    """The files that we wrote and nobody has changed since."""
    present = {name: value for name, value in listed(folder).items() if (folder / name).is_file()}
    return {name for name, value in present.items() if _signature(folder / name) == value}
