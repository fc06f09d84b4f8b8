"""Who may attend to whom. Every masking rule of both models is in `Mask.visible`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..tracing import has_values, size


@dataclass(frozen=True)
class Mask:
    """Where one stream's queries sit among the keys, and which keys they may see.

    Keys fill slots 0 to K - 1: the memory, then the segment. Everything here is linear in length, apart from the
    caller's own `perm_mask`; the methods expand one block of queries and keys at a time.
    """

    memory_len: int
    segment_len: int
    device: torch.device
    causal: bool = False
    reach: int | None = None
    """The farthest distance that any query sees (`same_length`)."""
    query_reach: Tensor | None = None
    """[B, T + 1] a tighter reach for each position, and for the one after the segment."""
    key_mask: Tensor | None = None
    """[B, K] false at padding."""
    places: Tensor | None = None
    """[B, K + 1] the number of real tokens before each slot. Set when padding must not count as distance."""
    segments: Tensor | None = None
    """[B, K] segment ids."""
    perm_mask: Tensor | None = None
    """[B, T, T] true where a position may not see another."""
    targets: Tensor | None = None
    """[B, P] the queries' positions in the segment. None means one query for each position."""
    used: Tensor | None = None
    """[B, P] false at a target that only fills its row."""
    sees_self: bool = True
    """The content stream always sees its own token, even if that is padding. The query stream need not."""
    after_reset: Tensor | None = None
    """[B, K] false before a row's last reset."""
    zero_len: int = 0
    zero_reach: Tensor | None = None
    """[B, T + 1] past its `query_reach` and up to this distance, a position sees the zeros that a reset put there."""
    packed: Tensor | None = None
    """[N] set if the hidden states are [N, C]: these positions of the flattened batch alone."""

    @classmethod
    def over(cls, hidden: Tensor, real: Tensor | None, memory_len: int, real_memory: Tensor | None) -> "Mask":
        """Hide only the padding of a segment [B, T, C] and of its memory. `real*` are false there, or None."""
        batch, length = hidden.shape[0], size(hidden, 1)
        if real is None and real_memory is None:
            return cls(memory_len, length, hidden.device)
        parts = (
            hidden.new_ones(batch, count, dtype=torch.bool) if part is None else part.to(hidden.device)
            for part, count in ((real_memory, memory_len), (real, length))
        )
        key_mask = torch.cat(list(parts), dim=1)
        return cls(memory_len, length, hidden.device, key_mask=None if _surely(key_mask) else key_mask)

    def skipping_padding(self, rows: Tensor | None = None) -> "Mask":
        """Let padding take up no distance, in all rows or in the given ones [B]."""
        if self.key_mask is None:
            return self
        runs = (self.key_mask[:, 1:] & ~self.key_mask[:, :-1]).sum(dim=1) + self.key_mask[:, 0]
        if _surely(runs <= 1):  # No padding lies between tokens.
            return self
        counted = self.key_mask if rows is None else self.key_mask | ~rows[:, None]
        return replace(self, places=F.pad(counted.long().cumsum(dim=1), (1, 0)))

    def within_memory_length(self) -> "Mask":
        """`same_length` as TensorFlow has it: each query sees as far back as the first one can."""
        if self.key_mask is None:
            return replace(self, reach=self.memory_len)
        lengths = self.key_mask[:, : self.memory_len].sum(dim=1, keepdim=True)
        return replace(self, reach=self.memory_len, query_reach=lengths.expand(-1, self.segment_len + 1))

    def at(self, targets: Tensor | None, sees_self: bool) -> "Mask":
        """The same keys, seen from the positions `targets` [B, P], of which -1 is unused."""
        if targets is None:
            return replace(self, sees_self=sees_self)
        targets = targets.to(self.device)
        used = None if sees_self or _surely(targets >= 0) else targets >= 0
        return replace(self, targets=targets.clamp(min=0), used=used, sees_self=sees_self)

    def on(self, device: torch.device) -> "Mask":
        """This mask for a layer that may lie on another card."""
        if device == self.device:
            return self
        if device not in self.memo:
            moved: Any = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)}
            self.memo[device] = replace(self, device=device, **moved)
        mask: Mask = self.memo[device]
        return mask

    @cached_property
    def memo(self) -> dict[object, Any]:
        """What the first layer derives from this mask, and leaves for the others."""
        return {}

    @property
    def key_len(self) -> int:
        return self.memory_len + self.segment_len

    @property
    def query_len(self) -> int:
        return self.segment_len if self.targets is None else size(self.targets, 1)

    @property
    def distance_range(self) -> tuple[int, int]:
        """Bounds on the distances that count: the farthest, then the nearest."""
        farthest = self.segment_len + self.zero_len if self.zero_len > self.memory_len else self.key_len
        return farthest, -1 if self.causal else -self.segment_len

    @property
    def evenly_spaced(self) -> bool:
        """Whether the distance grows by exactly one from query to query and from key to key."""
        return self.targets is None and self.places is None

    def visible(self, queries: slice, keys: slice) -> Tensor | None:
        """[B or 1, Q or 1, K] true where a query may see a key, or None if nothing is hidden."""
        rules = []
        if self.causal:
            rules.append(self._key_slots(keys) <= self._query_slots(queries)[:, :, None])
        if self.query_reach is not None:
            rules.append(self.distances(queries, keys) <= self.at_queries(self.query_reach, queries)[:, :, None])
        elif self.reach is not None:
            rules.append(self.distances(queries, keys) <= self.reach)
        if self.key_mask is not None:
            rules.append(self.key_mask[:, None, keys])
        if self.perm_mask is not None:
            rules.append(~self._permutation_rows(self.perm_mask, queries)[:, :, keys])
        if self.used is not None:
            rules.append(self.used[:, queries, None].expand(-1, -1, keys.stop - keys.start))
        if not rules:
            return None
        visible = rules[0]
        for rule in rules[1:]:
            visible = visible & rule
        if not self.sees_self:
            return visible
        return visible | (self._key_slots(keys) == self._query_slots(queries)[:, :, None])

    def distances(self, queries: slice, keys: slice) -> Tensor:
        """[B or 1, Q, K] how far each key lies before each query."""
        if self.places is None:
            return self._query_slots(queries)[:, :, None] - self._key_slots(keys)
        return self.at_queries(self.places[:, self.memory_len :], queries)[:, :, None] - self.places[:, None, keys]

    def in_other_segment(self, queries: slice, keys: slice) -> Tensor | None:
        """[B, Q, K] true where query and key belong to different segments."""
        if self.segments is None:
            return None
        own = self.at_queries(self.segments[:, self.memory_len :], queries)
        return own[:, :, None] != self.segments[:, None, keys]

    def at_queries(self, by_position: Tensor, queries: slice) -> Tensor:
        """Pick the queries' entries [B, Q] from a tensor by position. A query past its end takes the last one."""
        if self.targets is None:
            return by_position[:, queries]
        return by_position.gather(1, self.targets[:, queries].clamp(max=size(by_position, 1) - 1))

    def _key_slots(self, keys: slice) -> Tensor:
        return torch.arange(keys.start, keys.stop, device=self.device)

    def _query_slots(self, queries: slice) -> Tensor:
        if self.targets is None:
            return self.memory_len + torch.arange(queries.start, queries.stop, device=self.device)[None]
        return self.memory_len + self.targets[:, queries]

    def _permutation_rows(self, perm_mask: Tensor, queries: slice) -> Tensor:
        """[B, Q, K] the queries' rows of the permutation mask, which never hides the memory."""
        if self.targets is None:
            rows = perm_mask[:, queries]
        else:
            targets = self.targets[:, queries, None]
            rows = perm_mask.gather(1, targets.clamp(max=self.segment_len - 1).expand(-1, -1, self.segment_len))
            rows = rows & (targets < self.segment_len)
        return torch.cat([rows.new_zeros(rows.shape[0], rows.shape[1], self.memory_len), rows], dim=-1)


def _surely(condition: Tensor) -> bool:
    return has_values(condition) and bool(condition.all())
