"""A tensor that can be extended in constant time, and still behaves as a value."""

import threading
from dataclasses import dataclass

import torch
from torch import Tensor

MIN_SPARE_ROOM = 32
_CLAIM = threading.Lock()


@dataclass
class _Buffer:
    """Append-only storage. What lies before `used` is never written again, so earlier views stay valid."""

    data: Tensor
    used: int
    version: int


@dataclass(frozen=True)
class Track:
    """A tensor that grows along `dim`. It may be a window, beginning at `start`, on a buffer with room to spare."""

    data: Tensor
    dim: int
    buffer: _Buffer | None = None
    start: int = 0

    @property
    def length(self) -> int:
        return self.data.shape[self.dim]

    @property
    def is_untouched(self) -> bool:
        """Whether this is known not to have been edited in place."""
        return self.buffer is not None and self.buffer.data._version == self.buffer.version

    def extended(self, new: Tensor) -> "Track":
        """This track followed by `new`. Only the first extension can use the spare room; a second one copies."""
        length = self.length + new.shape[self.dim]
        with _CLAIM:
            buffer, start = self.buffer, self.start
            if not (buffer and self.is_untouched and self._has_room(buffer, new)):
                spare = max(MIN_SPARE_ROOM, length // 2) if self.length else 0  # A first segment may be the only one.
                buffer, start = self._copy(new, 0, length + spare), 0
            elif buffer.used != start + self.length:
                # Rounding depends on alignment, so the same layout makes a repeated call agree to the last bit.
                buffer = self._copy(new, start, buffer.data.shape[self.dim])
            buffer.data.narrow(self.dim, buffer.used, new.shape[self.dim]).copy_(new)
            buffer.used, buffer.version = start + length, buffer.data._version
        return Track(buffer.data.narrow(self.dim, start, length), self.dim, buffer, start)

    def narrowed(self, start: int, stop: int) -> "Track":
        """The part from `start` to `stop`."""
        part = self.data.narrow(self.dim, start, stop - start)
        if self.buffer and self.buffer.data.shape[self.dim] > 4 * (stop - start + MIN_SPARE_ROOM):
            return Track.holding(part, self.dim)  # Do not keep a long segment alive for a short memory.
        return Track(part, self.dim, self.buffer, self.start + start)

    @classmethod
    def holding(cls, data: Tensor, dim: int) -> "Track":
        """A track with a buffer of its own, which holds a copy of `data`."""
        return cls(data.narrow(dim, 0, 0), dim).extended(data)

    def _has_room(self, buffer: _Buffer, new: Tensor) -> bool:
        fits = self.start + self.length + new.shape[self.dim] <= buffer.data.shape[self.dim]
        return fits and (buffer.data.dtype, buffer.data.device) == (new.dtype, new.device)

    def _copy(self, like: Tensor, start: int, capacity: int) -> _Buffer:
        shape = list(like.shape)
        shape[self.dim] = capacity
        with torch.inference_mode(False):  # An inference tensor has no version, and is read-only elsewhere.
            data = torch.empty(shape, dtype=like.dtype, device=like.device)
        data.narrow(self.dim, start, self.length).copy_(self.data)
        return _Buffer(data, start + self.length, data._version)
