"""The tensors of a PyTorch file, in its zip format or the older one, read without running its pickle."""

import math
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..tokenization.inert_pickle import InertUnpickler, StandIn, entries
from ..tokenization.pickled_vocabulary import ZIP_ERRORS, open_pickle
from .checkpoint import MAX_BYTES, MAX_TENSORS, ConversionError, StoredTensor

DTYPES = {
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ByteStorage": torch.uint8,
}
MAX_DEPTH, MAX_DIMS = 16, 8
COUNT_SIZE = 8


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: torch.dtype
    count: int


@dataclass(frozen=True)
class TorchFile:
    tensors: dict[str, StoredTensor]
    """Named as in a state dict."""
    modules: dict[str, dict[Any, Any]]
    """The attributes of each module, if a whole model was pickled."""
    model_config: dict[Any, Any] | None
    """Only NVIDIA's training checkpoints have one. The tensors are then those of their `model_state`."""


def read_torch_file(path: Path) -> TorchFile:
    with open_pickle(path) as reader:
        root = reader.load_past_torch_header()
        storages = {storage.key: storage for storage in map(partial(_storage, path), reader.references)}
        declared = sum(storage.count * storage.dtype.itemsize for storage in storages.values())
        if declared > MAX_BYTES:
            raise ConversionError(f"{path.name} declares {declared:,} bytes, and the limit is {MAX_BYTES:,}.")
        if declared > path.stat().st_size:
            raise ConversionError(f"{path.name} is truncated or corrupt: it declares more data than it holds.")
        is_archive = isinstance(reader.file, zipfile.ZipExtFile)
        fetch = _from_archive(path) if is_archive else _from_tail(path, reader, storages)

    parts = root if isinstance(root, dict) and root.keys() >= {"model_config", "model_state"} else None
    found = TorchFile({}, {}, parts and entries(parts["model_config"]))
    for count, (name, value) in enumerate(_walk(parts["model_state"] if parts else root, "", 0)):
        if count > MAX_TENSORS:
            raise ConversionError(f"{path.name} has more than {MAX_TENSORS:,} tensors and modules, the limit.")
        if isinstance(value, dict):
            found.modules[name] = value
        else:
            found.tensors[name] = _tensor(path, name, value, storages, fetch)
    # A weight may have a name in every layer, but a small file must not expand into a huge model.
    if sum(math.prod(tensor.shape) for tensor in found.tensors.values()) > 4 * path.stat().st_size:
        raise ConversionError(f"{path.name} is corrupt: its tensors are far larger than the file.")
    return found


def _walk(value: object, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """The tensors under a state dict or a module, and each module's attributes."""
    if depth > MAX_DEPTH:
        raise ConversionError("The pickled model contains itself.")
    if isinstance(value, StandIn) and value.name.startswith("torch._utils."):
        yield name, value
        return
    members = entries(value)
    yield name, members
    if "_modules" in members:
        groups = ("_parameters", "_buffers", "_modules")
        members = {key: child for group in groups for key, child in entries(members.get(group, {})).items()}
    for key, child in members.items():
        if isinstance(child, (StandIn, dict)):  # A training script may store numbers beside its tensors.
            yield from _walk(child, f"{name}.{key}" if name else str(key), depth + 1)


def _storage(path: Path, reference: StandIn) -> _Storage:
    match reference.args:
        case ("storage", StandIn(name=kind), str(key), _, int(count), *view) if kind in DTYPES and count >= 0:
            if not any(view):
                return _Storage(key, DTYPES[kind], count)
    raise ConversionError(f"{path.name} is corrupt, or refers to a kind of storage that is not supported.")


def _tensor(
    path: Path, name: str, value: StandIn, storages: dict[str, _Storage], fetch: Callable[[_Storage], Tensor]
) -> StoredTensor:
    if value.name.endswith("_rebuild_parameter") and value.args and isinstance(value.args[0], StandIn):
        value = value.args[0]
    match value.args:
        case (StandIn(name="persistent", args=("storage", _, str(key), *_)), int(offset), shape, strides, *_):
            storage, shape = storages[key], shape.args[0] if isinstance(shape, StandIn) and shape.args else shape
            if _fits(offset, shape, strides, storage.count):
                return StoredTensor(
                    shape, lambda: fetch(storage).as_strided(shape, strides, offset), (key, offset, shape, strides)
                )
    raise ConversionError(f"{path.name} is corrupt: the tensor {name} does not fill its part of the storage.")


def _fits(offset: int, shape: object, strides: object, count: int) -> bool:
    if not (isinstance(shape, tuple) and isinstance(strides, tuple) and len(shape) == len(strides) <= MAX_DIMS):
        return False
    if not all(type(number) is int and 0 <= number <= count for number in (offset, *shape, *strides)):
        return False
    # A weight fills its part of the storage without gaps or overlaps. That is the only check of a stride that there is.
    filled = 1
    for stride, size in sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size != 1):
        if stride != filled:
            return False
        filled *= size
    return 0 < filled <= count - offset


def _from_tail(path: Path, reader: InertUnpickler, storages: dict[str, _Storage]) -> Callable[[_Storage], Tensor]:
    """In the older format a list of keys follows the object, and then each storage's length and bytes."""
    keys = reader.load()
    if not (isinstance(keys, list) and all(isinstance(key, str) for key in keys) and sorted(keys) == sorted(storages)):
        raise ConversionError(f"{path.name} is corrupt: its list of storages is wrong.")
    offsets, position = {}, reader.file.tell()
    for key in keys:
        reader.file.seek(position)
        if int.from_bytes(reader.file.read(COUNT_SIZE), "little") != storages[key].count:
            raise ConversionError(f"{path.name} is truncated or corrupt: a storage has the wrong length.")
        offsets[key] = position + COUNT_SIZE
        position = offsets[key] + storages[key].count * storages[key].dtype.itemsize
    if position > path.stat().st_size:
        raise ConversionError(f"{path.name} is truncated: it ends within a tensor.")

    def fetch(storage: _Storage) -> Tensor:
        with path.open("rb") as file:
            file.seek(offsets[storage.key])
            return _filled(path, storage, file)

    return fetch


def _from_archive(path: Path) -> Callable[[_Storage], Tensor]:
    def fetch(storage: _Storage) -> Tensor:
        try:
            with zipfile.ZipFile(path) as archive:
                names = archive.namelist()
                folder = next(name.removesuffix("data.pkl") for name in names if name.endswith("/data.pkl"))
                if f"{folder}byteorder" in names and archive.read(f"{folder}byteorder") == b"big":
                    raise ConversionError(f"{path.name} is big-endian, which is not supported.")
                with archive.open(f"{folder}data/{storage.key}") as member:
                    return _filled(path, storage, member)
        except (*ZIP_ERRORS, KeyError) as error:
            raise ConversionError(f"{path.name} is truncated or corrupt: {error}") from error

    return fetch


def _filled(path: Path, storage: _Storage, file: Any) -> Tensor:
    tensor = torch.empty(storage.count, dtype=storage.dtype)
    if file.readinto(tensor.view(torch.uint8).numpy().data) != storage.count * storage.dtype.itemsize:
        raise ConversionError(f"{path.name} is truncated: it ends within a tensor.")
    return tensor
