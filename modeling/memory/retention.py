"""Which positions of the memory and the segment become the next memory (Dai et al., section 3.2)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..attention.masks import Scope
from ..padding import padding_first, take_positions
from ..tracing import is_tracing
from .recurrence import LayerMemory
from .track import Track


@dataclass(frozen=True)
class Retention:
    """The slots to keep, out of the K of memory and segment. They are the same in every layer."""

    start: int
    stop: int
    slots: Tensor | None
    """[B, M] the slots of each row, if padding makes the rows differ."""
    mask: Tensor | None
    """[B, M] false at the padding among them."""

    @classmethod
    def plan(cls, scope: Scope, mem_len: int | None, reuse_len: int | None) -> "Retention":
        """Keep each row's last `mem_len` real tokens, of which at most the first `reuse_len` come from the segment."""
        if not reuse_len or reuse_len < 0:
            return cls._last(mem_len, scope.key_len, scope.key_mask)
        if scope.key_mask is None:
            return cls._last(mem_len, scope.memory_len + torch.sym_min(reuse_len, scope.segment_len), None)
        past, real = scope.key_mask[:, : scope.memory_len], scope.key_mask[:, scope.memory_len :]
        reused = torch.cat([past, real & (real.long().cumsum(dim=1) <= reuse_len)], dim=1)
        limit = scope.memory_len + reuse_len
        return cls._last(torch.sym_min(limit, mem_len or limit), scope.key_len, reused)

    @classmethod
    def _last(cls, count: int | None, stop: int, key_mask: Tensor | None) -> "Retention":
        """Each row's last `count` real tokens before slot `stop`, with any padding on their left."""
        start = 0 if count is None else torch.sym_max(0, stop - count)
        if key_mask is None:
            return cls(start, stop, None, None)
        real = key_mask[:, :stop]
        if not is_tracing() and not (real[:, :-1] > real[:, 1:]).any():
            return cls(start, stop, None, real[:, start:])
        slots = padding_first(real)[:, start:]
        return cls(start, stop, slots, real.gather(1, slots))

    def next_memory(self, memory: LayerMemory, inputs: Tensor) -> LayerMemory:
        """Add a layer's detached inputs [B, T, C] to its past ones, and keep the chosen slots."""
        states, slots = inputs.transpose(0, 1), self.slots
        if memory.keys is None:
            memory = LayerMemory(Track(torch.cat([memory.states.data.to(states), states]), 0))
        else:  # The cached keys and values already include the segment's.
            memory = replace(memory, states=memory.states.extended(states))
        if slots is None:
            return memory.narrowed(self.start, self.stop)
        return memory.rearranged(lambda tensor: take_positions(tensor, slots))
