"""Naming the damaged file when a folder does not load. The libraries' own errors do not say which one it is."""

import base64
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

Content = TypeVar("Content")
LFS_POINTER = b"version https://git-lfs"
FileChecks = Mapping[str, Callable[[Path], object]]
"""For each pattern of file names, a function that raises an exception if such a file is damaged."""


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise ValueError(f"{path} is only a git-lfs pointer. Download the file itself, as with `git lfs pull`.")


@contextmanager
def naming_damaged_files(name: str | Path, checks: FileChecks) -> Iterator[None]:
    """If loading from a folder or a Hub id fails, look for the cause among its files."""
    try:
        yield
    except Exception:
        folder = _local_folder(name)
        for pattern, check in checks.items():
            for path in sorted(folder.glob(pattern)) if folder else ():
                check_file(path, check)
        raise


def check_file(path: Path, check: Callable[[Path], Content]) -> Content:
    """The result of `check`, or an error that names the file."""
    refuse_lfs_pointer(path)
    try:
        return check(path)
    except Exception as error:  # tokenizers raises a bare `Exception`.
        cause = str(error).partition("\n")[0][:100] or type(error).__name__
        raise ValueError(f"{path} is truncated or corrupt ({cause}). Download or copy it again.") from error


def _local_folder(name: str | Path) -> Path | None:
    if Path(name).is_dir():
        return Path(name)
    try:
        cached = try_to_load_from_cache(str(name), "config.json")
    except ValueError:  # It is no Hub id either.
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def read_json_object(path: Path) -> dict[str, Any]:
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise ValueError("it holds no JSON object")
    return content


def character_map_of(state: dict[str, Any]) -> bytes | None:
    """The table by which Sentence Piece normalises, from the content of a `tokenizer.json`."""
    steps = state.get("normalizer") or {}
    maps = [step.get("precompiled_charsmap") for step in steps.get("normalizers", [steps])]
    return next((checked_character_map(base64.b64decode(found)) for found in maps if found), None)


def checked_character_map(table: bytes) -> bytes:
    """tokenizers trusts the table's offsets, and would panic on the first text that reaches a wrong one.

    The table is the size of a double-array trie, the trie, and the replacement texts that its leaves point to.
    """
    size = int.from_bytes(table[:4], "little")
    if not 0 < size <= len(table) - 4 or size % 1024:
        raise ValueError("its character map has a wrong size")
    units, texts = np.frombuffer(table, "<u4", size // 4, 4).astype(np.int64), table[4 + size :]
    nodes = np.union1d([0], np.flatnonzero(units < 2**31))  # The others are leaves.
    children = nodes ^ (units[nodes] >> 10 << ((units[nodes] & 512) >> 6))
    if children.max() >= len(units):
        raise ValueError("its character map points outside itself")
    starts = units[children[units[nodes] & 256 > 0]] % 2**31
    begins_character = np.frombuffer(texts, np.uint8) >> 6 != 0b10
    if (starts >= len(texts)).any() or not begins_character[starts].all() or texts.decode("utf-8")[-1:] != "\0":
        raise ValueError("its character map points to no text")
    return table


def _load_backend(path: Path) -> None:
    state = read_json_object(path)
    character_map_of(state)
    Tokenizer.from_str(json.dumps(state))


TOKENIZER_CHECKS: FileChecks = {
    "tokenizer.json": _load_backend,
    **dict.fromkeys(
        ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json"), read_json_object
    ),
}
