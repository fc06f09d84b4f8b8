"""The one way in which files are written: write a draft, flush it to disk, and rename it.

Several files that belong together are drafted in a hidden folder. A journal then commits them: until it exists the old
files are untouched, and once it does, whoever next locks the folder finishes the exchange. This needs no links and no
renaming of folders, which Windows and mounted buckets restrict.
"""

import json
import os
import shutil
import stat
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from .model_files import WEIGHTS

LOCK = ".transformers-xl-lock"
STAGING = ".transformers-xl-staging"
JOURNAL = ".journal.json"


@contextmanager
def naming_failure(what: str, folder: Path, note: str = "") -> Iterator[None]:
    """torch, safetensors and tokenizers each have their own error for a full disk, and none of them has the path."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (OSError, RuntimeError, SafetensorError)) or type(error) is Exception:
            raise OSError(f"Could not save {what} in {folder} ({error}). {note}".rstrip()) from error
        raise


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a draft that becomes `path` if all goes well. A file that is replaced keeps its permissions."""
    path = path.resolve()  # A link may lead to another disk, and a rename cannot.
    draft = path.with_name(f".partial-{uuid.uuid4().hex}")
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    try:
        draft.touch(0o600 if private else 0o666 if mode is None else mode | 0o600)
        yield draft
        _flush(draft)
        if mode not in (None, stat.S_IMODE(draft.stat().st_mode)):  # A bucket has one mode, and refuses chmod.
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # A failed write names no file.
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer of a folder, having checked that it can be written. A new one that stays empty is removed."""
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file, so it cannot be the output folder.")
    created = list(takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
    with ExitStack() as cleanup:
        cleanup.callback(_remove_if_empty, created)
        try:
            str(folder).encode()  # safetensors and tokenizers take only UTF-8 paths.
            folder.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(FileLock(folder / LOCK, timeout=0))
            cleanup.callback(_remove_lock_file, folder)
            with staging_in(folder):
                commit(folder)
        except Timeout:
            raise BlockingIOError(f"Another job is writing to {folder}. Wait for it, or use another folder.") from None
        except (OSError, UnicodeError) as error:
            raise OSError(f"The folder {folder} cannot be written: {error}") from error
        yield


@contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    """Yield an empty folder for drafts, which are discarded unless `commit` is called. `folder` must be locked."""
    _settle(folder)
    (folder / STAGING).mkdir(parents=True)
    try:
        yield folder / STAGING
    finally:
        _settle(folder)


def commit(folder: Path, stale: Collection[str] = ()) -> None:
    """Move the drafts into `folder`, and remove the files named in `stale`."""
    names = files_in(folder / STAGING)
    for name in names:
        if (folder / name).is_dir() or (folder / name).parent.is_file():
            raise FileExistsError(f"A file or folder of the same name is in the way of {folder / name}.")
        _flush(folder / STAGING / name)
    with replacing(folder / STAGING / JOURNAL) as draft:
        draft.write_text(json.dumps(sorted(set(stale) - set(names))), encoding="utf-8")
    _settle(folder)


def recover(folder: Path) -> None:
    """Before a folder is read, finish a save that was committed and then cut short."""
    if (folder / STAGING / JOURNAL).exists():
        with locked(folder):
            pass


def _settle(folder: Path) -> None:
    """Finish the exchange if it was committed, and discard what is left. It may itself be cut short and repeated.

    All old files go before any new one comes, so the folder never holds a mixture. The weights go first and come last,
    so it does not load with a file missing. Hidden files, which list the others, do the opposite.
    """
    staging = folder / STAGING
    if staging.is_symlink():
        staging.unlink()
    if (staging / JOURNAL).exists():
        drafts = [name for name in files_in(staging) if name != JOURNAL]
        remove(folder, [*drafts, *json.loads((staging / JOURNAL).read_bytes())])
        for name in sorted(drafts, key=_arrival_order):
            for parent in reversed(Path(name).parents[:-1]):
                if not _is_inside(folder, parent):  # A link gives way, and what it leads to stays as it is.
                    (folder / parent).unlink()
                (folder / parent).mkdir(exist_ok=True)
            (staging / name).replace(folder / name)
    if staging.exists():
        shutil.rmtree(staging)


def remove(folder: Path, names: Collection[str]) -> None:
    """Remove files, and the subfolders that this leaves empty. Nothing is removed through a link."""
    names = [name for name in names if _is_inside(folder, Path(name).parent)]
    for name in sorted(names, key=_arrival_order, reverse=True):
        (folder / name).unlink(missing_ok=True)
    _remove_if_empty(sorted({folder / parent for name in names for parent in Path(name).parents[:-1]}, reverse=True))


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _arrival_order(name: str) -> tuple[bool, bool]:
    return bool(WEIGHTS.fullmatch(Path(name).name)), not Path(name).name.startswith(".")


def _is_inside(folder: Path, subfolder: Path) -> bool:
    return not subfolder.anchor and (folder / subfolder).resolve() == folder.resolve() / subfolder


def _flush(path: Path) -> None:
    """Without this, a power cut could leave the new name on an empty file."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _remove_if_empty(folders: Collection[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _remove_lock_file(folder: Path) -> None:
    with suppress(OSError):  # Windows cannot remove an open file. There, filelock does it after closing.
        (folder / LOCK).unlink()
