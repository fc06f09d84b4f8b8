"""One step of the recurrence: each layer reads its memory, and its last inputs become the next (Dai et al., 3.2)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..attention.masks import Mask
from ..checks import check_shape, is_tracing, size
from ..padding import padding_first
from .mems import Memory
from .padding_marks import mask_from_marks


def as_memory(
    mems: Sequence[Tensor] | None, depth: int, hidden: Tensor
) -> tuple[Memory | None, tuple[int, Tensor | None, Any]]:
    """Check `mems` against the embedded input [B, T, C]. None and a list of None mean that there is no memory.

    Returns a `Memory`, and what `Mask.of_padding` needs to know about it.
    """
    memory = mems if isinstance(mems, Memory) else Memory(() if mems is None else mems)
    layers = memory._states
    if not layers or (layers[0] is None and all(states is None for states in layers)):
        return None, (0, None, None)
    if len(layers) != depth:
        raise ValueError(f"mems has {len(layers)} layers, but the model has {depth}.")
    batch, _, width = hidden.shape
    for states in layers:
        if not isinstance(states, Tensor) or states.dim() != 3:
            found = list(states.shape) if isinstance(states, Tensor) else type(states).__name__
            raise ValueError(f"Each entry of mems must be a tensor [length, batch, d_model], but one is {found}.")
        if states.shape == (layers[0].shape[0], batch, width):
            continue
        if states.shape[1] != batch:
            raise ValueError(
                f"mems has batch size {states.shape[1]}, but the input has batch size {batch}. "
                "Use mems.select_rows(...) to keep some rows, or mems=None to start again."
            )
        if states.shape[2] != width:
            raise ValueError(f"mems has width {states.shape[2]}, but the model has width {width}.")
        raise ValueError(f"The layers of mems differ in length: {layers[0].shape[0]} and {states.shape[0]}.")
    length, mask = size(layers[0], 0), memory._mask if memory._knows_mask else mask_from_marks(layers)
    if mask is not None:
        check_shape("The attention_mask of mems", mask, batch, length)
    return memory, (length, mask, None if is_tracing() else memory._host_mask)


class Recurrence:
    """Hands each layer its memory, and collects the `mems` of the next call.

    Args:
        hidden: [B, T, C] the embedded segment.
        mem_len: How many tokens each row keeps. None keeps all.
        reuse_len: If positive, at most this many of them come from the segment, counted from its start.
        detach: The papers' SG: no gradient flows back into an earlier segment.
    """

    def __init__(
        self,
        memory: Memory | None,
        hidden: Tensor,
        depth: int,
        mask: Mask,
        mem_len: int | None,
        reuse_len: int | None,
        detach: bool,
    ) -> None:
        self.memory, self.mask, self.detach, self.keeps_memory = memory, mask, detach, mem_len != 0
        self.memories: list[Tensor] = []
        """[B, M, C] for each layer."""
        for states in (
            [hidden.new_empty(0, hidden.shape[0], hidden.shape[2])] * depth if memory is None else memory._states
        ):
            past = states.transpose(0, 1)
            self.memories.append(past if mask.zero_windows is None else F.pad(past, (0, 0, 1, 0)))
        self.kept: list[Tensor] = []

        # Without padding, each layer keeps the slots from `start` to `stop`. With it, `slots` may index others.
        self.stop = mask.memory_len + mask.segment_len
        self.slots: tuple[Tensor, Tensor] | None = None
        self.host_next_mask: Any = None
        self.next_mask = mask.key_mask
        if mask.after_reset is not None:
            self.next_mask = mask.after_reset if self.next_mask is None else self.next_mask & mask.after_reset
        if reuse_len and reuse_len > 0:
            mem_len = self._reuse_only(reuse_len, mem_len)
        if mem_len is None and mask.host_key_mask is not None:  # Drop the slots that are padding in every row.
            mem_len = max(1, int(mask.host_key_mask.sum(axis=1).max()))
        self.start = 0 if mem_len is None else max(0, self.stop - mem_len)
        if self.keeps_memory and self.next_mask is not None:
            self._move_padding_left(self.next_mask)

    def keep(self, context: Tensor) -> None:
        """Take the next layer's memory and segment [B, K, C], and keep the last tokens of each row."""
        if not self.keeps_memory:
            return
        context = context.detach() if self.detach else context
        kept = context[:, self.start : self.stop] if self.slots is None else self.take_slots(context)
        if self.slots is None and not is_tracing() and 2 * kept.shape[1] < context.shape[1]:
            kept = kept.clone()  # A view would keep all of a long segment alive.
        self.kept.append(kept.transpose(0, 1))

    def take_slots(self, by_slot: Tensor) -> Tensor:
        """[B, K, ...] -> [B, M, ...]"""
        assert self.slots is not None
        return by_slot[self.slots[0].to(by_slot.device), self.slots[1].to(by_slot.device)]

    def next_mems(self) -> Memory | None:
        if not self.keeps_memory:
            return None
        mems = Memory._private(self.kept, self.next_mask, None, self.host_next_mask)
        if not torch.jit.is_tracing():  # type: ignore[attr-defined]
            return mems
        # TorchScript's outputs can only be tensors. A graph that takes no list of mems has no use for padded ones.
        takes_list = self.memory is not None and not self.memory._knows_mask
        return torch.stack(list(mems)) if self.next_mask is None or takes_list else None  # type: ignore[return-value]

    def _reuse_only(self, reuse_len: int, mem_len: int | None) -> int:
        """Leave out the segment's later tokens. Returns how many slots are kept at most."""
        memory_len = self.mask.memory_len
        limit = memory_len + min(reuse_len, self.mask.segment_len)
        if self.next_mask is None:
            self.stop = limit
        else:
            past, new = self.next_mask[:, :memory_len], self.next_mask[:, memory_len:]
            self.next_mask = torch.cat([past, new & (new.long().cumsum(dim=1) <= reuse_len)], dim=1)
        return min(limit, mem_len or limit)

    def _move_padding_left(self, is_kept: Tensor) -> None:
        """Choose each row's last tokens among those where `is_kept` [B, K] is true."""
        mask = self.mask
        known = mask.host_key_mask if is_kept is mask.key_mask else None
        if known is not None:
            on_the_left = np.sort(known, axis=1)
            self.host_next_mask = on_the_left[:, self.start :]
            if np.array_equal(on_the_left, known):
                self.next_mask = None if self.host_next_mask.all() else is_kept[:, self.start :]
                return
        slots = padding_first(is_kept)[:, self.start :]
        is_token = is_kept.gather(1, slots)
        if mask.zero_windows is not None:
            # A row that was reset goes on as a first call does: zero states, from slot 0, and then its tokens.
            missing = (max(0, mask.zero_len - mask.key_len), 0)
            slots, is_token = F.pad(slots, missing), F.pad(is_token, missing)
            is_zero_state = ~is_token & (mask.zero_windows[:, -1:] >= 0)
            slots, is_token = slots.masked_fill(is_zero_state, 0), is_token | is_zero_state
        self.slots = torch.arange(slots.shape[0], device=slots.device)[:, None], slots
        self.next_mask = None if known is not None and self.host_next_mask.all() else is_token
