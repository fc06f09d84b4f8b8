"""The KV cache that `mems` carries in inference, and its buffers."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..attention.masks import Mask
from ..attention.relative import encode_distances
from ..attention.segment import split_heads
from ..layers import Attention

MIN_SPARE_SLOTS, SPARE_DIVISOR, STAGGER_GROUPS = 32, 4, 4
MIN_RANGE_STEP, STEPS_PER_RANGE = 32, 4
CACHE_LINE = 64
_APPEND_LOCK = threading.Lock()


@dataclass(eq=False)
class KVBuffer:
    """One layer's states [B, S, C], keys and values [B, H, S, D], with S slots. A filled slot is not written again.

    So several `mems` can be windows into one buffer, and each is still a value.
    """

    parts: list[Tensor]
    filled: int
    capacity: int
    states_by_slot: Tensor
    """[S, B, C] through `.data`, whose version counter is its own. Appending then leaves a saved graph valid."""


class LayerCache(NamedTuple):
    """The slots of a buffer that hold one layer's memory."""

    buffer: KVBuffer
    start: int
    stop: int

    @classmethod
    def of(cls, by_row: Sequence[Tensor]) -> "LayerCache":
        """Take over new states, keys and values [B, M, ...], without spare slots."""
        parts, length = [part.movedim(1, -2) for part in by_row], by_row[0].shape[1]
        return cls(KVBuffer(parts, length, length, parts[0].data.transpose(0, 1)), 0, length)

    @classmethod
    def copy_of(
        cls, past: Sequence[Tensor], new_len: int, depth: int = 0, layout: tuple[int, int] | None = None
    ) -> "LayerCache":
        """A new buffer with `past`, and then `new_len` slots for the caller. `layout` is a capacity and a start."""
        past_len, parts = past[0].shape[1], []
        spare = max(MIN_SPARE_SLOTS, (past_len + new_len) // SPARE_DIVISOR) if past_len else 0  # It may be one call.
        # The layers run out of slots at different times, which lowers peak memory.
        capacity, start = layout or (past_len + new_len + spare, spare * (depth % STAGGER_GROUPS) // STAGGER_GROUPS)
        for part in past:
            shape = (*part.shape[:-2], capacity, part.shape[-1])
            size = math.prod(shape) * part.element_size()
            with torch.inference_mode(False):  # An inference tensor would be read-only in a later call under `no_grad`.
                if size and type(part) is Tensor and part.is_cpu:
                    # PyTorch's aligned malloc cannot reuse the hole that a buffer of the same size left, so the heap
                    # would keep growing. NumPy's can.
                    block = np.empty(size + CACHE_LINE, np.uint8)
                    aligned = block[-block.ctypes.data % CACHE_LINE :][:size]
                    parts.append(torch.from_numpy(aligned).view(part.dtype).view(shape))
                else:
                    parts.append(part.new_empty(shape))
            parts[-1].narrow(-2, start, past_len).copy_(part)
        stop = start + past_len + new_len
        with torch.inference_mode(False):
            return cls(KVBuffer(parts, stop, capacity, parts[0].data.transpose(0, 1)), start, stop)

    def parts(self) -> list[Tensor]:
        return [part.narrow(-2, self.start, self.stop - self.start) for part in self.buffer.parts]

    def extended(self, new_len: int) -> "LayerCache":
        """This window followed by `new_len` slots for the caller to write. Only the first caller avoids a copy."""
        buffer, start, stop = self
        if stop + new_len > buffer.capacity:
            return LayerCache.copy_of(self.parts(), new_len)
        with _APPEND_LOCK:
            if buffer.filled == stop:
                buffer.filled += new_len
                return LayerCache(buffer, start, stop + new_len)
        # Rounding can depend on alignment, so the same layout makes a repeated call agree to the last bit.
        return LayerCache.copy_of(self.parts(), new_len, layout=(buffer.capacity, start))

    def narrowed(self, first: int, end: int | None) -> "LayerCache":
        """The slots `[:end][first:]` of this window."""
        slots = range(self.start, self.stop)[:end][first:]
        window, start, stop = LayerCache(self.buffer, slots.start, slots.stop), slots.start, slots.stop
        if self.buffer.capacity > 4 * (stop - start + MIN_SPARE_SLOTS) and self.stop - self.start > 2 * (stop - start):
            return LayerCache.copy_of(window.parts(), 0)  # Do not keep a long segment alive.
        return window


class Encoding(NamedTuple):
    """The arguments of `encode_distances`."""

    distance_range: tuple[int, int]
    clamp_len: int
    bi_data: bool

    @classmethod
    def covering(cls, mask: Mask, bi_data: bool) -> "Encoding":
        """The range is rounded up, so that a growing memory seldom needs new keys."""
        largest, smallest = mask.distance_range
        step = max(MIN_RANGE_STEP, (1 << largest.bit_length() - 1) // STEPS_PER_RANGE)
        has_later_keys = smallest < -1
        rounded = -(-largest // step) * step, smallest // MIN_RANGE_STEP * MIN_RANGE_STEP if has_later_keys else -1
        return cls(rounded, mask.clamp_len, bi_data)


@dataclass
class PositionKeys:
    """They do not depend on the text, so later calls can use them again. A layer's are made on first use."""

    encoding: Encoding
    dtype: torch.dtype | None
    """Of all cached keys and values, if it is not that of the projections. The first layer's are never rounded: no norm
    bounds its inputs, and among huge scores a rounded key would change which one wins."""
    by_depth: dict[int, Tensor] = field(default_factory=dict)
    encodings: Tensor | None = None

    def of(self, depth: int, attention: Attention, like: Tensor) -> Tensor:
        """[G, H, R, D] for a layer whose input is `like`."""
        if depth not in self.by_depth:
            if self.encodings is None:
                self.encodings = encode_distances(self.encoding.distance_range, like, *self.encoding[1:])
            keys = split_heads(attention.position_keys(self.encodings.to(like)), attention.n_head)
            self.by_depth[depth] = keys.to(dtype=self.dtype if depth else None).contiguous()
        return self.by_depth[depth]


def is_same(first: Tensor, second: Tensor | None) -> Tensor:
    """One boolean: whether two fingerprints are of the same weights."""
    if second is None or (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return first.new_zeros((), dtype=torch.bool)
    return (first == second).all()


class KVCache(NamedTuple):
    layers: list[LayerCache]
    position_keys: PositionKeys
    fingerprint: Tensor | None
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
        return self._replace(layers=[LayerCache.of(parts[first : first + 3]) for first in range(0, len(parts), 3)])

    def reorder_last_slots(self, rows: Tensor, count: int) -> None:
        """Let each row continue from row `rows[i]`, in place. Beams differ only in the `count` generated tokens."""
        for buffer, start, stop in self.layers:
            first = max(start, stop - count)
            for part in buffer.parts:
                last_slots = part.narrow(-2, first, stop - first)
                last_slots.copy_(last_slots.index_select(0, rows.to(part.device)))
