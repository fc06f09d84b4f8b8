"""What the processes of one run do together, whether or not their machines share a disk."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, parse_flag_from_env

from . import saving

T = TypeVar("T")
CHUNK_BYTES = 2**26


def uses_cpu() -> bool:
    """accelerate's variable keeps a job off an accelerator that PyTorch reports, but that does not work."""
    return bool(parse_flag_from_env("ACCELERATE_USE_CPU")) or not torch.accelerator.is_available()


def join(arguments: Mapping[str, Any]) -> None:
    """Start the process group as Trainer's `arguments` would. Its own start comes too late to agree on a checkpoint."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not torch.distributed.is_initialized():
        cpu = bool(arguments.get("use_cpu", uses_cpu()))
        timeout = {} if cpu else {"timeout": timedelta(seconds=arguments.get("ddp_timeout", 1800))}
        PartialState(cpu, backend=arguments.get("ddp_backend"), **timeout)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def rank() -> int:
    return torch.distributed.get_rank() if is_distributed() else 0


def from_all(value: T) -> list[T]:
    """Each process's value, by rank. None goes on before all have come here."""
    return list(gather_object([value])) if is_distributed() else [value]


def _writes_to(folder: Path) -> bool:
    """True in one process for each disk that `folder` is on: the first to create a name there."""
    claim, claimed = folder / f".claim-{from_all(uuid.uuid4().hex)[0]}", False
    for my_turn in (rank() == 0, rank() != 0):
        if my_turn:
            with suppress(FileExistsError):
                claim.mkdir(parents=True)
                claimed = True
        from_all(None)
    if claimed:
        claim.rmdir()
    return claimed


@contextmanager
def holding(folder: Path) -> Iterator[bool]:
    """Lock a run's folder on every disk. Yields whether this is the process that changes it there."""
    is_writer = not is_distributed() or _writes_to(folder)
    with saving.locked(folder) if is_writer else nullcontext():
        from_all(None)
        yield is_writer


@contextmanager
def staging_in(folder: Path, is_writer: bool) -> Iterator[Path]:
    """An empty hidden folder for all processes to write into."""
    with saving.staging_in(folder) if is_writer else nullcontext():
        from_all(None)
        yield folder / saving.STAGING


def mirror(folder: Path, is_writer: bool) -> None:
    """Wait until every process has written its files, then send each disk those that it lacks."""
    writers = [index for index, writes in enumerate(from_all(is_writer)) if writes]
    if len(writers) == 1:
        return
    held = from_all({name: (folder / name).stat().st_size for name in saving.files_in(folder)} if is_writer else {})
    for name in sorted(set().union(*held)):
        if all(name in held[writer] for writer in writers):
            continue
        sender, path = next(writer for writer in writers if name in held[writer]), folder / name
        receives = is_writer and name not in held[rank()]
        if receives:
            path.parent.mkdir(parents=True, exist_ok=True)
        with (path if receives or rank() == sender else Path(os.devnull)).open("wb" if receives else "rb") as file:
            for _ in range(0, held[sender][name], CHUNK_BYTES):
                (chunk,) = broadcast_object_list([file.read(CHUNK_BYTES) if rank() == sender else None], sender)
                if receives:
                    file.write(chunk)
