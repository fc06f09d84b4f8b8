"""One step of the recurrence: each layer reads its memory, and its last inputs become the next (Dai et al., 3.2)."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ..attention.masks import Mask
from ..attention.segment import Segment, split_heads
from ..checks import is_tracing
from ..layers import Attention
from ..padding import padding_first
from .mems import Memory, memory_of


class LayerMemory:
    """One layer's earlier inputs [B, M, C], used as the paper says. fast/memories.py has two kinds that save work."""

    def __init__(self, states: Tensor) -> None:
        self.states = states

    def context(self, hidden: Tensor) -> Tensor:
        """The states whose keys and values the layer has to project. Here it is all: [B, M + T, C]."""
        return torch.cat([self.states.to(hidden), hidden], dim=1)

    def all_states(self, context: Tensor, segment: Segment) -> Tensor:
        """[B, M + T, C] the memory and then the segment, given the `context`."""
        return context

    def all_keys(
        self, attention: Attention, hidden: Tensor, keys: Tensor, values: Tensor, segment: Segment
    ) -> tuple[Tensor, Tensor, Tensor]:
        """All keys and values [B, H, M + T, D], given those of the `context`, and the position keys [G, H, R, D]."""
        keys, values = (split_heads(segment.unpack(part), attention.n_head) for part in (keys, values))
        return keys, values, self.position_keys(attention, hidden, segment)

    def position_keys(self, attention: Attention, hidden: Tensor, segment: Segment) -> Tensor:
        assert segment.encodings is not None
        return split_heads(attention.position_keys(segment.encodings.to(hidden)), attention.n_head)


class Recurrence:
    """Collects the `mems` of the next call.

    Args:
        mem_len: How many tokens each row keeps. None keeps all.
        reuse_len: If positive, at most this many of them come from the segment, counted from its start.
        detach: The papers' SG: no gradient flows back into an earlier segment.
    """

    def __init__(self, mask: Mask, mem_len: int | None, reuse_len: int, detach: bool) -> None:
        self.mask, self.detach, self.keeps_memory = mask, detach, mem_len != 0
        self.kept: list[Tensor] = []

        # Without padding, a layer keeps the last `count` slots before `stop`. With it, `slots` may index others.
        self.stop: int | None = None
        self.slots: tuple[Tensor, Tensor] | None = None
        self.host_next_mask: NDArray[np.bool_] | None = None
        self.next_mask = mask.key_mask
        if mask.after_reset is not None:
            self.next_mask = mask.after_reset if self.next_mask is None else self.next_mask & mask.after_reset
        if reuse_len > 0:
            mem_len = self._reuse_only(reuse_len, mem_len)
        if mem_len is None and mask.host_key_mask is not None:  # Drop the slots that are padding in every row.
            mem_len = max(1, int(mask.host_key_mask.sum(axis=1).max()))
        self.start = 0 if mem_len is None else -mem_len
        if self.keeps_memory and self.next_mask is not None:
            self._move_padding_left(self.next_mask)

    def keep(self, memory: LayerMemory, context: Tensor, segment: Segment) -> None:
        """Take the next layer's context, and keep the last tokens of each row."""
        if not self.keeps_memory:
            return
        context = memory.all_states(context.detach() if self.detach else context, segment)
        kept = context[:, : self.stop][:, self.start :] if self.slots is None else self.take_slots(context)
        if self.slots is None and not is_tracing() and 2 * kept.shape[1] < context.shape[1]:
            kept = kept.clone()  # A view would keep all of a long segment alive.
        self.kept.append(kept.transpose(0, 1))

    def take_slots(self, by_slot: Tensor) -> Tensor:
        """[B, K, ...] -> [B, M, ...]"""
        assert self.slots is not None
        return by_slot[self.slots[0].to(by_slot.device), self.slots[1].to(by_slot.device)]

    def next_mems(self, is_from_list: bool = False) -> Memory | None:
        if not self.keeps_memory:
            return None
        mems = memory_of(self.kept, self.next_mask, self.host_next_mask)
        if not torch.jit.is_tracing():  # type: ignore[attr-defined]
            return mems
        # TorchScript's outputs can only be tensors. A graph that takes no list of mems has no use for padded ones.
        return torch.stack(list(mems)) if self.next_mask is None or is_from_list else None  # type: ignore[return-value]

    def _reuse_only(self, reuse_len: int, mem_len: int | None) -> int | None:
        """Leave out the segment's later tokens. Returns how many slots are kept at most."""
        memory_len = self.mask.memory_len
        if self.next_mask is None:
            self.stop = memory_len + reuse_len
            return mem_len
        past, new = self.next_mask[:, :memory_len], self.next_mask[:, memory_len:]
        self.next_mask = torch.cat([past, new & (new.long().cumsum(dim=1) <= reuse_len)], dim=1)
        return memory_len + reuse_len if mem_len is None else min(memory_len + reuse_len, mem_len)

    def _move_padding_left(self, is_kept: Tensor) -> None:
        """Choose each row's last tokens among those where `is_kept` [B, K] is true."""
        mask, is_all_tokens = self.mask, False
        if mask.host_key_mask is not None and is_kept is mask.key_mask:
            on_the_left = np.sort(mask.host_key_mask, axis=1)
            self.host_next_mask = on_the_left[:, self.start :]
            is_all_tokens = bool(self.host_next_mask.all())
            if np.array_equal(on_the_left, mask.host_key_mask):
                self.next_mask = None if is_all_tokens else is_kept[:, self.start :]
                return
        slots = padding_first(is_kept)[:, self.start :]
        is_token = is_kept.gather(1, slots)
        if mask.zero_windows is not None:
            # A row that was reset goes on as a first call does: zero states, from slot 0, and then its tokens.
            slots, is_token = (F.pad(part, (mask.zero_len, 0))[:, -mask.zero_len :] for part in (slots, is_token))
            is_zero_state = ~is_token & (mask.zero_windows[:, -1:] >= 0)
            slots, is_token = slots.masked_fill(is_zero_state, 0), is_token | is_zero_state
        self.slots = torch.arange(slots.shape[0], device=slots.device)[:, None], slots
        self.next_mask = None if is_all_tokens else is_token
