"""The keys and values that inference keeps beside a layer's states. A reader after the equations can skip this file.

Nothing here knows how a model may change. Beside the keys lies what the layer's own projections answered to a fixed
probe when they made them. Each call asks again, and the keys serve only while the answer is the same.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..attention.positions import Positions
from ..processor import empty_to_be_kept, is_bare_linear
from ..tracing import has_values

ROUNDING_STEPS = 32
"""Two answers may differ by this many roundings of float32, as those for batches of two sizes do."""
MIN_SPARE_SLOTS, SPARE_SHARE, TURNS = 32, 4, 4
SLOT_DIMS = (0, 2, 2)
"""Where the slots are in states [M, B, C], keys and values [B, H, M, D]."""
_CLAIM = threading.Lock()
_LAST_POSITION_KEYS: WeakKeyDictionary[nn.Module, tuple[object, Tensor, Tensor]] = WeakKeyDictionary()
"""For each projection: what was asked of it, its answer to the probe, and the keys. No copy of a model has these."""


def make_probe(hidden: Tensor) -> Tensor:
    """A state [B, 1, C] without a pattern or a small entry, so that every weight shows in the answer.

    It has a row for each of the input's, since an adapter may treat each row differently.
    """
    wave = torch.arange(1, hidden.shape[2] + 1, device=hidden.device, dtype=torch.float32).square().sin()
    return (wave + wave.sign() / 2).to(hidden.dtype).expand(hidden.shape[0], 1, -1)


def same_answer(new: Tensor, old: Tensor) -> bool:
    if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
        return False
    if not has_values(new) or torch.equal(new, old):
        return True
    tolerance = ROUNDING_STEPS * min(torch.finfo(new.dtype).eps, torch.finfo(torch.float32).eps)
    return bool(((new - old).abs() <= tolerance * old.abs().amax(dim=-1, keepdim=True)).all())


def shared_position_keys(
    projection: nn.Module, answer: Tensor, positions: Positions, make: Callable[[], Tensor]
) -> Tensor:
    """`make()`, or what it last gave for these distances: position keys are the same for any text.

    Leaving out `mems` must be a sure way to a fresh result, so this trusts only a bare product and an equal answer.
    """
    layer: Any = getattr(projection, "r_net", None) or projection.r
    if not ((isinstance(layer, nn.Parameter) or is_bare_linear(layer)) and has_values(answer)):
        return make()
    asked, last = (positions, answer.dtype, answer.device), _LAST_POSITION_KEYS.get(projection)
    if last is None or last[0] != asked or not torch.equal(last[1], answer):
        last = _LAST_POSITION_KEYS[projection] = asked, answer, make()
    return last[2]


class Room:
    """Buffers for a layer's states, keys and values, with slots to spare. A filled slot is never written again."""

    def __init__(self, like: Sequence[Tensor], capacity: int, start: int) -> None:
        with torch.inference_mode(False):  # An inference tensor has no version, and is read-only elsewhere.
            self.buffers = [
                empty_to_be_kept(part, (*part.shape[:dim], capacity, *part.shape[dim + 1 :]))
                for part, dim in zip(like, SLOT_DIMS, strict=True)
            ]
            # Writes through these count as no edit: neither autograd nor `Cache.version` need know of them.
            self._aliases = [buffer.data for buffer in self.buffers]
        self.capacity, self.filled = capacity, start

    def append(self, parts: Sequence[Tensor]) -> None:
        count = parts[0].shape[0]
        for alias, part, dim in zip(self._aliases, parts, SLOT_DIMS, strict=True):
            alias.narrow(dim, self.filled, count).copy_(part)
        self.filled += count

    def window(self, start: int, stop: int) -> list[Tensor]:
        return [buffer.narrow(dim, start, stop - start) for buffer, dim in zip(self.buffers, SLOT_DIMS, strict=True)]


class Cache(NamedTuple):
    """What tells whether a layer's keys still hold, and where they lie."""

    answer: Tensor
    """[B, 3, H * D] the key, the value and the position key of the probe."""
    version: int = -1
    """Of the states, whose edit in place must not go unnoticed."""
    positions: Positions | None = None
    """The distances that have position keys."""
    room: Room | None = None
    stop: int = 0
    """The slot of the room before which this memory ends."""


def appended(
    past: Sequence[Tensor] | None, new: Sequence[Tensor], cache: Cache, turn: int
) -> tuple[list[Tensor], Room, int]:
    """States, keys and values followed by `new`, with their room and their end in it. The past stays as it is.

    Only the first memory to go on from a slot can use the spare ones after it; another gets a copy.
    """
    past_len, new_len = 0 if past is None else past[0].shape[0], new[0].shape[0]
    room, start = cache.room, cache.stop - past_len
    with _CLAIM:
        if room is None or cache.stop + new_len > room.capacity:
            spare = max(MIN_SPARE_SLOTS, (past_len + new_len) // SPARE_SHARE) if past_len else 0  # It may stay alone.
            # Layers outgrow their first rooms in turns, so that few exist twice, and the next can take a freed one.
            start = spare * (turn % TURNS) // TURNS if room is None else 0
            room = Room(new, past_len + new_len + spare, start)
        elif room.filled != cache.stop:
            # Rounding depends on alignment, so the same layout makes a repeated call agree to the last bit.
            room = Room(new, room.capacity, start)
        if past is not None and room is not cache.room:
            room.append(past)
        room.append(new)
    stop = start + past_len + new_len
    return room.window(start, stop), room, stop
