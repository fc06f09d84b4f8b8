"""A reader for TensorFlow's checkpoint format, the tensor bundle.

`PREFIX.index` is a LevelDB table. It maps the empty key to a header, and each tensor's name to a protocol buffer with
its type, shape, place in a `PREFIX.data-*` shard, and checksum.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import google_crc32c
import torch
from torch import Tensor

from ..tokenization.damaged_files import refuse_lfs_pointer
from .checkpoint import MAX_BYTES, MAX_TENSORS, ConversionError, StoredTensor

TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
FOOTER_SIZE, TRAILER_SIZE = 48, 5
MAX_INDEX_BYTES, MAX_NAME_BYTES, MAX_SHARDS = 2**24, 1024, 10_000
CHUNK = 2**23
DTYPES = {
    1: torch.float32,
    2: torch.float64,
    3: torch.int32,
    9: torch.int64,
    10: torch.bool,
    14: torch.bfloat16,
    19: torch.float16,
}
# Field numbers of BundleHeaderProto, BundleEntryProto and TensorShapeProto.
NUM_SHARDS, ENDIANNESS = 1, 2
DTYPE, SHAPE, SHARD, OFFSET, SIZE, CHECKSUM, SLICES = range(1, 8)
DIMENSION, DIMENSION_SIZE = 2, 1


class _Damaged(Exception):
    """The index does not parse."""


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self.data, self.position = data, 0

    def __bool__(self) -> bool:
        return self.position < len(self.data)

    def take(self, count: int) -> bytes:
        if self.position + count > len(self.data):
            raise _Damaged("a record runs past its end")
        self.position += count
        return self.data[self.position - count : self.position]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            (byte,) = self.take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise _Damaged("a number is too long")


class _Message:
    """A protocol buffer. An absent number is zero."""

    def __init__(self, data: bytes) -> None:
        self.numbers: dict[int, int] = defaultdict(int)
        self.parts: dict[int, list[bytes]] = defaultdict(list)
        cursor = _Cursor(data)
        while cursor:
            field, wire_type = divmod(cursor.varint(), 8)
            if wire_type == 0:
                self.numbers[field] = cursor.varint()
            elif wire_type == 2:
                self.parts[field].append(cursor.take(cursor.varint()))
            elif wire_type in (1, 5):
                self.numbers[field] = int.from_bytes(cursor.take(8 if wire_type == 1 else 4), "little")
            else:
                raise _Damaged("a field has an unknown type")


def masked(checksum: int) -> int:
    """LevelDB stores a CRC32C rotated and offset, so that data which contains checksums stays checkable."""
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _block(table: bytes, handle: _Cursor) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values of the block that a handle points to. Each key shares a prefix with the one before."""
    offset, size = handle.varint(), handle.varint()
    if size < 4 or offset + size + TRAILER_SIZE > len(table):
        raise _Damaged("a block lies outside the file")
    checked, stored = table[offset : offset + size + 1], table[offset + size + 1 : offset + size + TRAILER_SIZE]
    if masked(google_crc32c.value(checked)) != int.from_bytes(stored, "little"):
        raise _Damaged("a block's checksum is wrong")
    if checked[-1]:
        raise ConversionError("The checkpoint's index uses Snappy compression, which is not supported.")
    restarts = int.from_bytes(checked[-5:-1], "little")
    cursor, key = _Cursor(checked[: max(0, size - 4 - 4 * restarts)]), b""
    while cursor:
        shared, added, value_size = cursor.varint(), cursor.varint(), cursor.varint()
        if shared > len(key) or shared + added > MAX_NAME_BYTES:
            raise _Damaged("a name is too long")
        key = key[:shared] + cursor.take(added)
        yield key, cursor.take(value_size)


def _entries(table: bytes) -> dict[bytes, _Message]:
    if len(table) < FOOTER_SIZE or not table.endswith(TABLE_MAGIC):
        raise _Damaged("it does not end as an index does")
    footer = _Cursor(table[-FOOTER_SIZE:])
    list(_block(table, footer))  # The metadata block is empty, but has a checksum.
    entries: dict[bytes, _Message] = {}
    for _, handle in _block(table, footer):
        count = len(entries)
        for key, value in _block(table, _Cursor(handle)):
            if key in entries:
                raise _Damaged("a name comes twice")
            if len(entries) > MAX_TENSORS:
                raise ConversionError(f"The checkpoint has more than {MAX_TENSORS:,} tensors, the limit.")
            entries[key] = _Message(value)
        if len(entries) == count:
            raise _Damaged("a block is empty")
    if b"" not in entries:
        raise _Damaged("it has no header")
    return entries


def read_bundle(prefix: Path) -> dict[str, StoredTensor]:
    """The tensors of a checkpoint. Every size is checked now, and each checksum when its tensor is read."""
    index = prefix.with_name(prefix.name + ".index")
    if not index.is_file():
        raise ConversionError(f"The index {index.name} is missing from {index.parent}.")
    refuse_lfs_pointer(index)
    if index.stat().st_size > MAX_INDEX_BYTES:
        raise ConversionError(f"{index.name} is larger than {MAX_INDEX_BYTES:,} bytes, the limit.")
    try:
        entries = _entries(index.read_bytes())
        shards = _shards(prefix, entries.pop(b""))
        if any(entry.parts[SLICES] for entry in entries.values()):
            raise ConversionError("The checkpoint has partitioned (sliced) variables, which are not supported.")
        declared = sum(entry.numbers[SIZE] for entry in entries.values())
        if declared > MAX_BYTES:
            raise ConversionError(f"The checkpoint declares {declared:,} bytes, and the limit is {MAX_BYTES:,}.")
        names = {key: key.decode("utf-8", "replace") for key in entries}
        tensors = {names[key]: _tensor(names[key], entry, shards) for key, entry in entries.items()}
        if declared > sum(shard.stat().st_size for shard in shards):
            raise _Damaged("its tensors overlap")
    except _Damaged as error:
        raise ConversionError(f"{index.name} is truncated or corrupt: {error}.") from None
    return tensors


def _shards(prefix: Path, header: _Message) -> list[Path]:
    count = header.numbers[NUM_SHARDS]
    if header.numbers[ENDIANNESS]:
        raise ConversionError("The checkpoint is big-endian, which is not supported.")
    if not 0 < count <= MAX_SHARDS:
        raise _Damaged(f"it declares {count} shards, and the limit is {MAX_SHARDS:,}")
    shards = [prefix.with_name(f"{prefix.name}.data-{index:05}-of-{count:05}") for index in range(count)]
    for shard in shards:
        if not shard.is_file():
            raise ConversionError(f"The data shard {shard.name} is missing from {shard.parent}.")
        refuse_lfs_pointer(shard)
    return shards


def _tensor(name: str, entry: _Message, shards: list[Path]) -> StoredTensor:
    numbers = entry.numbers
    if name == "_CHECKPOINTABLE_OBJECT_GRAPH":
        raise ConversionError("This is an object-based (TensorFlow 2 or Keras) checkpoint, which is not supported.")
    if numbers[DTYPE] not in DTYPES:
        kind = "string" if numbers[DTYPE] == 7 else f"number {numbers[DTYPE]}"
        raise ConversionError(f"The tensor {name} has TensorFlow's data type {kind}, which is not supported.")
    dimensions = _Message(b"".join(entry.parts[SHAPE])).parts[DIMENSION]
    shape, dtype = tuple(_Message(part).numbers[DIMENSION_SIZE] for part in dimensions[:33]), DTYPES[numbers[DTYPE]]
    if math.prod(max(size, 1) for size in shape) * dtype.itemsize > MAX_BYTES:
        raise ConversionError(
            f"The tensor {name} declares the shape {list(shape)}, past the limit of {MAX_BYTES:,} bytes."
        )
    if math.prod(shape) * dtype.itemsize != numbers[SIZE] or numbers[SHARD] >= len(shards):
        raise _Damaged(f"the shape, size and shard of {name} do not fit together")
    shard = shards[numbers[SHARD]]
    if numbers[OFFSET] + numbers[SIZE] > shard.stat().st_size:
        raise ConversionError(f"{shard.name} is truncated: it ends before the tensor {name} does.")
    return StoredTensor(shape, partial(_read, name, shard, entry, shape, dtype))


def _read(name: str, shard: Path, entry: _Message, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    tensor, checksum = torch.empty(shape, dtype=dtype), 0
    target = tensor.view(-1).view(torch.uint8).numpy().data
    with shard.open("rb") as file:
        file.seek(entry.numbers[OFFSET])
        for start in range(0, len(target), CHUNK):
            chunk = file.read(min(CHUNK, len(target) - start))
            target[start : start + len(chunk)], checksum = chunk, google_crc32c.extend(checksum, chunk)
    if masked(checksum) != entry.numbers[CHECKSUM]:
        raise ConversionError(f"{shard.name} is corrupt: the checksum of the tensor {name} is wrong.")
    return tensor
