"""Writes TensorFlow checkpoints without TensorFlow, for the conversion benchmark and the reader's tests."""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import google_crc32c
import numpy as np

from transformers_xl.conversion.tensor_bundle import TABLE_MAGIC, masked


def varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def field(number: int, value: int | bytes) -> bytes:
    """One field of a protocol buffer."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def entry(shape: Iterable[int], shard: int, offset: int, size: int, checksum: int, dtype: int = 1) -> bytes:
    dimensions = b"".join(field(2, field(1, size)) for size in shape)
    numbers = field(1, dtype) + field(2, dimensions) + field(3, shard) + field(4, offset) + field(5, size)
    return numbers + bytes([6 << 3 | 5]) + struct.pack("<I", checksum)


def table(records: dict[bytes, bytes], compression: int = 0, per_block: int = 16) -> bytes:
    written = bytearray()

    def block(pairs: list[tuple[bytes, bytes]]) -> bytes:
        body = b"".join(varint(0) + varint(len(key)) + varint(len(value)) + key + value for key, value in pairs)
        body += struct.pack("<IIB", 0, 1, compression)
        handle = varint(len(written)) + varint(len(body) - 1)
        written.extend(body + struct.pack("<I", masked(google_crc32c.value(body))))
        return handle

    pairs = sorted(records.items())
    groups = [pairs[first : first + per_block] for first in range(0, len(pairs), per_block)]
    index = [(group[-1][0], block(group)) for group in groups]
    handles = block([]) + block(index)
    return bytes(written) + handles.ljust(40, b"\0") + TABLE_MAGIC


def write_bundle(prefix: Path, tensors: Iterable[tuple[str, np.ndarray]], shards: int = 1) -> dict[bytes, bytes]:
    """Returns the records of the index."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    records = {b"": field(1, shards)}
    for index, (name, array) in enumerate(tensors):
        data, shard = array.astype("<f4").tobytes(), index % shards
        with Path(f"{prefix}.data-{shard:05}-of-{shards:05}").open("ab") as file:
            records[name.encode()] = entry(
                array.shape, shard, file.tell(), len(data), masked(google_crc32c.value(data))
            )
            file.write(data)
    Path(f"{prefix}.index").write_bytes(table(records))
    return records


def wikitext_tensors() -> Iterator[tuple[str, np.ndarray]]:
    """Random tensors with the names and shapes of the released WikiText-103 model."""
    shapes = {"r_w_bias": (18, 16, 64), "r_r_bias": (18, 16, 64), "adaptive_softmax/cutoff_0/proj": (1024, 1024)}
    shapes |= {"adaptive_softmax/cutoff_0/cluster_W": (3, 1024), "adaptive_softmax/cutoff_0/cluster_b": (3,)}
    for index, rows in enumerate((20_000, 20_000, 160_000, 67_735)):
        shapes[f"adaptive_embed/cutoff_{index}/lookup_table"] = (rows, 1024 // 4**index)
        shapes[f"adaptive_embed/cutoff_{index}/proj_W"] = (1024 // 4**index, 1024)
        shapes[f"adaptive_softmax/cutoff_{index}/b"] = (rows,)
    layer = {"rel_attn/qkv/kernel": (1024, 3072), "rel_attn/r/kernel": (1024, 1024), "rel_attn/o/kernel": (1024, 1024)}
    layer |= {"ff/layer_1/kernel": (1024, 4096), "ff/layer_1/bias": (4096,)}
    layer |= {"ff/layer_2/kernel": (4096, 1024), "ff/layer_2/bias": (1024,)}
    layer |= {f"{part}/LayerNorm/{name}": (1024,) for part in ("rel_attn", "ff") for name in ("gamma", "beta")}
    shapes |= {f"layer_{index}/{name}": shape for index in range(18) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    return ((f"transformer/{name}", random.random(shape, dtype=np.float32)) for name, shape in shapes.items())
