"""The list of the files that a run wrote into a folder. No other file is replaced or removed."""

import hashlib
import json
from pathlib import Path

from ..saving import files_in

MANIFEST = ".written.json"
TENSOR_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".distcp")
"""These are large and nobody edits them, so the manifest holds their size in place of a hash."""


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
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}


def written_by_us(folder: Path) -> set[str]:
    """The files that we wrote and nobody has changed since."""
    present = {name: value for name, value in listed(folder).items() if (folder / name).is_file()}
    return {name for name, value in present.items() if _signature(folder / name) == value}
