"""The KV cache that `mems` carries in inference, and its buffers."""

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..checks import HostCopy
from .fingerprint import same_fingerprint
from .position_keys import PositionKeys

MIN_SPARE_SLOTS, SPARE_DIVISOR, STAGGER_GROUPS = 32, 4, 4
CACHE_LINE = 64
_APPEND_LOCK = threading.Lock()


class KVBuffer:
    """One layer's states [B, S, C], keys and values [B, H, S, D], with S slots. A filled slot is not written again.

    So several `mems` can be windows into one buffer, and each is still a value.
    """

    def __init__(self, parts: Sequence[Tensor], filled: int) -> None:
        self.parts, self.filled, self.capacity = list(parts), filled, parts[0].shape[1]
        # `.data` has its own version counter. Appending then does not disturb a graph that saved earlier states.
        self.states_by_slot = parts[0].data.transpose(0, 1)

    @classmethod
    def empty(cls, like: Sequence[Tensor], capacity: int, first_slot: int) -> "KVBuffer":
        with torch.inference_mode(False):  # An inference tensor would be read-only in a later call under `no_grad`.
            return cls([_empty(part, (*part.shape[:-2], capacity, part.shape[-1])) for part in like], first_slot)

    def write(self, start: int, parts: Sequence[Tensor]) -> None:
        for target, part in zip(self.parts, parts, strict=True):
            target.narrow(-2, start, part.shape[-2]).copy_(part)


class LayerCache(NamedTuple):
    """The slots of a buffer that hold one layer's memory."""

    buffer: KVBuffer
    start: int
    stop: int

    @classmethod
    def of(cls, parts: Sequence[Tensor]) -> "LayerCache":
        """Take over new states, keys and values, without spare slots."""
        length = parts[0].shape[1]
        return cls(KVBuffer(parts, length), 0, length)

    @classmethod
    def copy_of(cls, past: Sequence[Tensor], new_len: int, depth: int) -> "LayerCache":
        """A first buffer, which holds `past` and then `new_len` slots for the caller to write."""
        past_len = past[0].shape[1]
        spare = _spare_slots(past_len + new_len) if past_len else 0  # A first call may be the only one.
        # Stagger reallocation across layers, to lower peak memory.
        start = spare * (depth % STAGGER_GROUPS) // STAGGER_GROUPS
        return _new_window(past, new_len, past_len + new_len + spare, start)

    def parts(self) -> list[Tensor]:
        return [part.narrow(-2, self.start, self.stop - self.start) for part in self.buffer.parts]

    def extended(self, new_len: int) -> "LayerCache":
        """This window followed by `new_len` slots for the caller to write. Only the first caller avoids a copy."""
        buffer, start, stop = self
        if stop + new_len > buffer.capacity:
            length = stop - start + new_len
            return _new_window(self.parts(), new_len, length + _spare_slots(length), 0)
        with _APPEND_LOCK:
            if buffer.filled == stop:
                buffer.filled += new_len
                return LayerCache(buffer, start, stop + new_len)
        # Rounding can depend on alignment, so the same layout makes a repeated call agree to the last bit.
        return _new_window(self.parts(), new_len, buffer.capacity, start)

    def narrowed(self, start: int, stop: int) -> "LayerCache":
        window = LayerCache(self.buffer, self.start + start, self.start + stop)
        if self.buffer.capacity > 4 * (stop - start + MIN_SPARE_SLOTS) and self.stop - self.start > 2 * (stop - start):
            return LayerCache.of([part.clone() for part in window.parts()])  # Do not keep a long segment alive.
        return window


def _empty(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`like.new_empty(shape)`, which on a CPU takes its memory from NumPy.

    PyTorch's aligned malloc cannot reuse the hole that a buffer of the same size left, so the heap would keep growing.
    """
    size = math.prod(shape) * like.element_size()
    if not (size and type(like) is Tensor and like.is_cpu):
        return like.new_empty(shape)
    block = np.empty(size + CACHE_LINE, np.uint8)
    aligned = block[-block.ctypes.data % CACHE_LINE :][:size]
    return torch.from_numpy(aligned).view(like.dtype).view(shape)


def _spare_slots(length: int) -> int:
    return max(MIN_SPARE_SLOTS, length // SPARE_DIVISOR)


def _new_window(past: Sequence[Tensor], new_len: int, capacity: int, start: int) -> LayerCache:
    stop = start + past[0].shape[1] + new_len
    buffer = KVBuffer.empty(past, capacity, stop)
    buffer.write(start, past)
    return LayerCache(buffer, start, stop)


class KVCache(NamedTuple):
    layers: list[LayerCache]
    position_keys: PositionKeys
    fingerprint: HostCopy | None
    """Of the weights that made it. None if they are not bare, so that it serves only within its generation."""
    generation: object
    """The identity of the `generate` call that made it, or None."""

    def states(self) -> list[Tensor]:
        """[M, B, C] for each layer."""
        return [buffer.states_by_slot[start:stop] for buffer, start, stop in self.layers]

    def parts(self) -> list[Tensor]:
        """Each layer's states, keys and values, all as [B, M, ...]."""
        return [part.movedim(-2, 1) for layer in self.layers for part in layer.parts()]

    def with_parts(self, parts: Sequence[Tensor]) -> "KVCache":
        """The cache of the same weights for other rows, given as new tensors in the form of `parts()`."""
        by_slot = [part.movedim(1, -2) for part in parts]
        return self._replace(layers=[LayerCache.of(by_slot[first : first + 3]) for first in range(0, len(parts), 3)])

    def has_same_weights(self, other: "KVCache | None") -> bool:
        return other is not None and same_fingerprint(self.fingerprint, other.fingerprint)

    def reorder_last_slots(self, rows: Tensor, count: int) -> None:
        """Let each row continue from row `rows[i]`, in place. Beams differ only in the `count` generated tokens."""
        for buffer, start, stop in self.layers:
            first = max(start, stop - count)
            for part in buffer.parts:
                last_slots = part.narrow(-2, first, stop - first)
                last_slots.copy_(last_slots.index_select(0, rows.to(part.device)))
