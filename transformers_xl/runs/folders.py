"""Replacing and removing a folder's files so that a kill at any moment leaves the old set or the new one.

A manifest in the folder lists the files that we wrote. No other file is removed.
"""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

MANIFEST = ".written.json"
SWAP = ".transformers-xl-swap"
TENSOR_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".distcp")
"""These are large and nobody edits them, so the manifest holds their size in place of a hash."""
NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL)
"""What a file system without links answers."""


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _signature(path: Path) -> str:
    if path.suffix in TENSOR_SUFFIXES:
        return f"{path.stat().st_size} bytes"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def listed(folder: Path) -> dict[str, str]:
    """The manifest: a signature by relative path. A folder without a readable one has an empty one."""
    try:
        manifest: dict[str, str] = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return {name: value for name, value in manifest.items() if not Path(name).anchor and ".." not in Path(name).parts}


def written_by_us(folder: Path) -> set[str]:
    """The files that we wrote and nobody has changed since."""
    return {
        name
        for name, value in listed(folder).items()
        if (folder / name).is_file() and _signature(folder / name) == value
    }


def publish(staged: Path, folder: Path, stale: Collection[str] = ()) -> None:
    """Move the files of `staged` into `folder`, and remove those named in `stale` that they do not replace.

    No file system renames several files at once. So each name first becomes a link to its old content by way of one
    more link, which is then turned to the new content in a single rename. Where there are no links, the files are
    renamed one by one, as they are when none is replaced.
    """
    names = files_in(staged)
    (staged / MANIFEST).write_text(json.dumps({name: _signature(staged / name) for name in names}, indent=1))
    names = sorted([MANIFEST, *names], key=lambda name: (name != MANIFEST, name == "config.json"))
    for name in names:  # Or a power cut could leave the new names on empty files.
        with (staged / name).open("r+b") as file:
            os.fsync(file.fileno())
    if not folder.exists():
        staged.rename(folder)
        return
    settle(folder)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    old = [name for name in {*names, *stale} if (folder / name).exists()]
    try:
        if old and _link_through_swap(folder, old, [name for name in names if name not in old]):
            staged.rename(folder / SWAP / "new")
            _link(folder / SWAP / "current", folder / SWAP / "new", folder)
        else:
            for name in names:
                (staged / name).replace(folder / name)
            for name in set(stale) - set(names):
                (folder / name).unlink(missing_ok=True)
    finally:
        settle(folder)


def _link(path: Path, target: Path, folder: Path) -> None:
    """Make `path` a symbolic link in one step, whatever it was."""
    pending = folder / SWAP / "link"
    pending.symlink_to(os.path.relpath(target, path.parent), target_is_directory=target.is_dir())
    pending.replace(path)


def _link_through_swap(folder: Path, old: list[str], added: list[str]) -> bool:
    swap = folder / SWAP
    try:
        for name in old:
            (swap / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            (swap / "old" / name).hardlink_to((folder / name).resolve())
        _link(swap / "current", swap / "old", folder)
    except OSError as error:
        if error.errno in (*NO_LINKS, errno.EXDEV):
            return False
        raise
    for name in sorted(old + added):
        _link(folder / name, swap / "current" / name, folder)
    return True


def settle(folder: Path) -> None:
    """Turn the links of a swap, finished or cut short, back into the files that they point to."""
    swap = folder / SWAP
    if not swap.exists():
        return
    for path in [path for path in folder.rglob("*") if path.is_symlink()]:
        if Path(os.path.normpath(path.parent / path.readlink())) == Path(
            os.path.normpath(swap / "current" / path.relative_to(folder))
        ):
            if path.exists():
                path.resolve().replace(path)
            else:
                path.unlink()
    shutil.rmtree(swap)


def remove(folder: Path, names: Collection[str]) -> None:
    """Remove these files, then the manifest, then whatever folders that leaves empty."""
    settle(folder)
    for name in [*names, MANIFEST]:
        (folder / name).unlink(missing_ok=True)
    for parent in sorted({parent for name in [*names, MANIFEST] for parent in Path(name).parents}, reverse=True):
        with suppress(OSError):
            (folder / parent).rmdir()
