"""The attention mask. Every masking rule of both models is in `Mask.visible`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ..checks import HostCopy

ALL = slice(None)
"""Every query, or every key. It is no argument's default, because `torch.compile` in 2.10 cannot trace that."""


@dataclass
class Mask:
    """Where one stream's queries sit among the keys, and which keys they may see.

    The keys fill slots 0 to K - 1: first the memory, then the segment. The fields are linear in length, apart from the
    caller's own `perm_mask`. The methods expand them for all queries and keys, or for one block of each.
    """

    memory_len: int
    segment_len: int
    device: torch.device
    causal: bool = False
    window: int | None = None
    """The largest distance that any query sees (`same_length`)."""
    clamp_len: int = -1
    """If positive, all greater distances are encoded as this one."""
    query_windows: Tensor | None = None
    """[B, T + 1] a smaller window for each position, and for the position after the segment."""
    key_mask: Tensor | None = None
    """[B, K] false at padding."""
    host_key_mask: NDArray[np.bool_] | None = None
    """Its values, if Python may know them. They only serve to skip needless work."""
    position_ids: Tensor | None = None
    """[B, K + 1] the number of tokens before each slot. It is set when padding must not count as distance."""
    segment_ids: Tensor | None = None
    """[B, K] XLNet's `token_type_ids`."""
    perm_mask: Tensor | None = None
    """[B, T, T] true where a position may not see another."""
    targets: Tensor | None = None
    """[B, P] the queries' positions in the segment. None means one query for each position."""
    target_mask: Tensor | None = None
    """[B, P] false at a target that is only padding."""
    sees_self: bool = True
    """The content stream always sees its own token, even if that is padding. The query stream does not."""
    after_reset: Tensor | None = None
    """[B, K] false before a row's last reset."""
    zero_len: int = 0
    """The number of zero states that a row starts from after a reset."""
    zero_windows: Tensor | None = None
    """[B, T + 1] a position sees those zero states beyond its `query_windows` and up to this distance.

    If this is set, slot 0 is not part of the memory. It holds one zero state, which stands for all of them.
    """

    def __post_init__(self) -> None:
        self.key_len = self.memory_len + self.segment_len
        self.query_len = self.segment_len if self.targets is None else self.targets.shape[1]
        if isinstance(self.memory_len, Tensor):  # TorchScript's tracer gives sizes as tensors, and keeps no branch.
            past_len = self.memory_len.clamp(min=self.zero_len)
        else:
            past_len = self.zero_len if self.zero_len > self.memory_len else self.memory_len
        self.distance_range = past_len + self.segment_len, -1 if self.causal else -self.segment_len
        """The largest and the smallest distance that needs a position key. A later key has a negative distance."""
        self.shared: dict[object, Any] = {}
        """What the first layer derives from this mask and leaves for the other layers."""

    @classmethod
    def of_padding(
        cls,
        hidden: Tensor,
        attention_mask: Tensor | None,
        memory_len: int,
        memory_mask: Tensor | None,
        host_memory_mask: NDArray[np.bool_] | None,
        transfer: list[HostCopy],
    ) -> "Mask":
        """The mask that hides only the padding of a segment [B, T, C] and of its memory."""
        (batch, length), device = hidden.shape[:2], hidden.device
        if attention_mask is None and memory_mask is None:
            return cls(memory_len, length, device)
        parts = [
            torch.ones(batch, count, dtype=torch.bool, device=device) if part is None else part.to(device)
            for part, count in ((memory_mask, memory_len), (attention_mask, length))
        ]
        key_mask = torch.cat(parts, dim=1)
        on_host: NDArray[np.bool_] | None
        if attention_mask is None and host_memory_mask is not None:
            on_host = np.concatenate([host_memory_mask, np.ones((batch, length), dtype=bool)], axis=1)
        else:
            on_host = HostCopy(key_mask, transfer).read()
        if on_host is not None and on_host.all():
            return cls(memory_len, length, device)
        return cls(memory_len, length, device, key_mask=key_mask, host_key_mask=on_host)

    def skipping_padding(self, only_after_memory: bool = False) -> "Mask":
        """Do not count padding as distance, in all rows or only in those that have a memory."""
        assert self.key_mask is not None
        known, counted = self.host_key_mask, self.key_mask
        if known is not None and ((known[:, 1:] > known[:, :-1]).sum(axis=1) + known[:, 0] <= 1).all():
            return self  # No padding lies between two tokens.
        if only_after_memory:
            counted = counted | ~counted[:, : self.memory_len].any(dim=1, keepdim=True)
        return replace(self, position_ids=F.pad(counted.long().cumsum(dim=1), (1, 0)))

    def within_memory_length(self) -> "Mask":
        """`same_length` as the TensorFlow code defines it: each query sees as far back as the first query can."""
        if self.key_mask is None:
            return replace(self, window=self.memory_len)
        lengths = self.key_mask[:, : self.memory_len].sum(dim=1, keepdim=True)
        return replace(self, window=self.memory_len, query_windows=lengths.expand(-1, self.segment_len + 1))

    def for_queries_at(self, targets: Tensor | None, sees_self: bool) -> "Mask":
        """The same keys, seen from the positions `targets` [B, P]. A target of -1 is padding."""
        if targets is None:
            return replace(self, sees_self=sees_self)
        targets = targets.to(self.device)
        target_mask = None if sees_self else targets >= 0
        return replace(self, targets=targets.clamp(min=0), target_mask=target_mask, sees_self=sees_self)

    def without_first(self, count: int) -> "Mask":
        """This mask without the oldest slots of its memory. Any slot for the zero states stays."""
        first, names = int(self.zero_windows is not None), ("key_mask", "position_ids", "segment_ids", "after_reset")
        by_slot = {name: one for name in names if (one := getattr(self, name)) is not None}
        cut: Any = {name: torch.cat([one[:, :first], one[:, first + count :]], dim=1) for name, one in by_slot.items()}
        return replace(self, memory_len=self.memory_len - count, host_key_mask=None, **cut)

    def on(self, device: torch.device) -> "Mask":
        """This mask, for a layer that a `device_map` has put on another GPU."""
        if device not in self.shared:
            moved: Any = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)}
            self.shared[device] = replace(self, device=device, **moved)
        mask: Mask = self.shared[device]
        return mask

    @property
    def is_evenly_spaced(self) -> bool:
        """Whether the distance changes by exactly one from query to query and from key to key."""
        return self.targets is None and self.position_ids is None

    def visible(self, queries: slice, keys: slice) -> Tensor | None:
        """[B or 1, Q or 1, K] true where a query may see a key, or None if nothing is hidden."""
        rules = []
        if self.causal:
            rules.append(self._slot_offsets(queries, keys) >= 0)
        if self.query_windows is not None:
            rules.append(self.distances(queries, keys) <= self.at_queries(self.query_windows, queries)[:, :, None])
        elif self.window is not None:
            rules.append(self.distances(queries, keys) <= self.window)
        if self.key_mask is not None:
            rules.append(self.key_mask[:, None, keys])
        if self.perm_mask is not None:
            rules.append(~self._permutation_rows(self.perm_mask, queries)[:, :, keys])
        if self.target_mask is not None:
            rules.append(self.target_mask[:, queries, None].expand(-1, -1, self.key_len)[:, :, keys])
        if not rules:
            return None
        visible = rules[0]
        for rule in rules[1:]:
            visible = visible & rule
        if self.zero_windows is not None and self.query_windows is not None:
            sees_zeros = self.at_queries(self.zero_windows > self.query_windows, queries)[:, :, None]
            visible = visible | (sees_zeros & (torch.arange(self.key_len, device=self.device)[keys] == 0))
        return visible.logical_or(self._slot_offsets(queries, keys) == 0) if self.sees_self else visible

    def distances(self, queries: slice, keys: slice) -> Tensor:
        """[B or 1, Q, K] the papers' i - j: how far each key lies before each query."""
        if self.position_ids is None:
            return self._slot_offsets(queries, keys)
        of_queries = self.at_queries(self.position_ids[:, self.memory_len :], queries)
        return of_queries[:, :, None] - self.position_ids[:, None, :-1][:, :, keys]

    def in_other_segment(self, queries: slice, keys: slice) -> Tensor:
        """[B, Q, K] true where query and key have different segment ids."""
        assert self.segment_ids is not None
        of_queries = self.at_queries(self.segment_ids[:, self.memory_len :], queries)
        return of_queries[:, :, None] != self.segment_ids[:, None, keys]

    def at_queries(self, by_position: Tensor, queries: slice) -> Tensor:
        """The queries' entries [B, Q] of a tensor [B, T or T + 1]. A query past its end takes the last entry."""
        if self.targets is None:
            return by_position[:, : self.segment_len][:, queries]
        return by_position.gather(1, self.targets[:, queries].clamp(max=by_position.shape[1] - 1))

    def _slot_offsets(self, queries: slice, keys: slice) -> Tensor:
        """[B or 1, Q, K] each query's slot minus each key's slot."""
        slots = torch.arange(self.memory_len + self.segment_len, device=self.device)
        query_slots = slots[None, self.memory_len :] if self.targets is None else self.memory_len + self.targets
        return query_slots[:, queries, None] - slots[keys]

    def _permutation_rows(self, perm_mask: Tensor, queries: slice) -> Tensor:
        """[B, Q, K] the queries' rows of the permutation mask, which never hides the memory."""
        if self.targets is None:
            rows = perm_mask[:, queries]
        else:
            targets = self.targets[:, queries, None]
            rows = perm_mask.gather(1, targets.clamp(max=self.segment_len - 1).expand(-1, -1, self.segment_len))
            rows = rows & (targets < self.segment_len)
        return torch.cat([rows.new_zeros(rows.shape[0], rows.shape[1], self.memory_len), rows], dim=-1)


def with_resets(mask: Mask, flags: HostCopy | None, zero_len: int, window_follows_memory: bool) -> Mask:
    """Hide from each position everything before its latest reset. `flags` [B, T] is true at each new start.

    From there on, a row computes what a first call on the rest of it would.
    A model that starts from `zero_len` zero states sees those instead. It also sees them in a row whose memory is all
    padding, as `Memory.reset_rows` leaves it.
    """
    memory_len, length = mask.memory_len, mask.segment_len
    resets = None if flags is None or ((known := flags.read()) is not None and not known.any()) else flags.tensor
    all_rows_remember = mask.host_key_mask is not None and mask.host_key_mask[:, :memory_len].any(axis=1).all()
    if zero_len and memory_len and mask.key_mask is not None and not all_rows_remember:
        is_empty = ~mask.key_mask[:, :memory_len].any(dim=1, keepdim=True)
        at_start = is_empty & (torch.arange(length, device=mask.device) == 0)
        resets = at_start if resets is None else resets | at_start
    if resets is None:
        return mask

    # One more position, because XLNet may predict the token after the segment.
    starts = F.pad(resets.long(), (0, 1))
    is_token = torch.ones_like(starts[:, 1:]) if mask.key_mask is None else mask.key_mask[:, memory_len:].long()
    resets_so_far, tokens_before = starts.cumsum(dim=1), F.pad(is_token.cumsum(dim=1), (1, 0))
    # Entry n is the number of tokens before the n-th reset. A running maximum would not export to ONNX.
    at_resets = F.pad(torch.zeros_like(starts), (0, 1)).scatter_add(1, resets_so_far, tokens_before * starts)
    since_reset, follows_reset = tokens_before - at_resets.gather(1, resets_so_far), resets_so_far > 0

    old_window = mask.key_len + zero_len if mask.window is None else mask.window
    new_window = zero_len if window_follows_memory else old_window
    old_windows = torch.full_like(starts, old_window) if mask.query_windows is None else mask.query_windows
    mask = replace(
        mask,
        window=zero_len if window_follows_memory and zero_len > memory_len else mask.window,
        query_windows=torch.where(follows_reset, since_reset.clamp(max=new_window), old_windows),
        after_reset=F.pad(resets_so_far[:, :-1], (memory_len, 0)) == resets_so_far[:, -1:],
    )
    if not zero_len:
        return mask
    zero_windows = (since_reset + zero_len).clamp(max=new_window).masked_fill(~follows_reset, -1)
    return replace(_with_slot_for_zeros(mask), zero_len=zero_len, zero_windows=zero_windows)


def _with_slot_for_zeros(mask: Mask) -> Mask:
    """Put one slot of padding before the memory."""
    assert mask.after_reset is not None
    key_mask = torch.ones_like(mask.after_reset) if mask.key_mask is None else mask.key_mask
    return replace(
        mask,
        memory_len=mask.memory_len + 1,
        key_mask=F.pad(key_mask, (1, 0)),
        host_key_mask=None if mask.host_key_mask is None else np.pad(mask.host_key_mask, ((0, 0), (1, 0))),
        after_reset=F.pad(mask.after_reset, (1, 0)),
        position_ids=None if mask.position_ids is None else F.pad(mask.position_ids, (1, 0)),
    )
