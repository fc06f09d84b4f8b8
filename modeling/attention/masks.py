"""Who may attend to whom. Every masking rule of both models is in `Scope.visible`."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scope:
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
    row_reach: Tensor | None = None
    """[B] a tighter reach for each row."""
    key_mask: Tensor | None = None
    """[B, K] false at padding."""
    places: Tensor | None = None
    """[B, K + 1] the number of real tokens before each slot. Set when padding must not count as distance."""
    segments: Tensor | None = None
    """[B, K] segment ids."""
    perm_mask: Tensor | None = None
    """[B, T, T] true where a position may not see another."""
    targets: Tensor | None = None
    """[B, P] the queries' positions in the segment, -1 if unused. None means one query for each position."""
    sees_self: bool = True
    """The content stream always sees its own token, even if that is padding. The query stream need not."""
    blocks: dict[tuple[int, int], "BlockMasks"] = field(default_factory=dict, repr=False)
    """Expanded blocks, which the first layer leaves for the others."""

    @property
    def key_len(self) -> int:
        return self.memory_len + self.segment_len

    @property
    def query_len(self) -> int:
        return self.segment_len if self.targets is None else self.targets.shape[1]

    @property
    def evenly_spaced(self) -> bool:
        """Whether the distance grows by exactly one from query to query and from key to key."""
        return self.targets is None and self.places is None

    def at(self, targets: Tensor | None, sees_self: bool) -> "Scope":
        """The same keys, seen from the positions `targets`."""
        return replace(self, targets=targets, sees_self=sees_self, blocks={})

    def keys_in_reach(self, queries: slice) -> slice:
        """The keys that the causal mask and the window leave to a block of queries."""
        if not (self.causal and self.evenly_spaced):
            return slice(0, self.key_len)
        start = 0 if self.reach is None else torch.sym_max(0, self.memory_len + queries.start - self.reach)
        return slice(start, self.memory_len + queries.stop)

    def distances(self, queries: slice, keys: slice) -> Tensor:
        """[B or 1, Q, K] how far each key lies before each query."""
        if self.places is None:
            return self._query_slots(queries)[:, :, None] - self._key_slots(keys)
        return self._at_queries(self.places, queries)[:, :, None] - self.places[:, None, keys]

    def visible(self, queries: slice, keys: slice) -> Tensor | None:
        """[B or 1, Q or 1, K] true where a query may see a key, or None if nothing is hidden."""
        query_slots, key_slots = self._query_slots(queries)[:, :, None], self._key_slots(keys)
        rules = []
        if self.causal:
            rules.append(key_slots <= query_slots)
        if self.row_reach is not None:
            rules.append(self.distances(queries, keys) <= self.row_reach[:, None, None])
        elif self.reach is not None:
            rules.append(self.distances(queries, keys) <= self.reach)
        if self.key_mask is not None:
            rules.append(self.key_mask[:, None, keys])
        if self.perm_mask is not None:
            rules.append(~self._permutation_rows(self.perm_mask, queries)[:, :, keys])
        if self.targets is not None and not self.sees_self:
            rules.append((self.targets[:, queries, None] >= 0).expand(-1, -1, key_slots.shape[0]))
        if not rules:
            return None
        visible = rules[0]
        for rule in rules[1:]:
            visible = visible & rule
        return visible | (key_slots == query_slots) if self.sees_self else visible

    def in_other_segment(self, queries: slice, keys: slice) -> Tensor | None:
        """[B, Q, K] true where query and key belong to different segments."""
        if self.segments is None:
            return None
        return self._at_queries(self.segments, queries)[:, :, None] != self.segments[:, None, keys]

    def _key_slots(self, keys: slice) -> Tensor:
        return torch.arange(keys.start, keys.stop, device=self.device)

    def _query_slots(self, queries: slice) -> Tensor:
        if self.targets is None:
            return self.memory_len + torch.arange(queries.start, queries.stop, device=self.device)[None]
        return self.memory_len + self.targets[:, queries].clamp(min=0)

    def _at_queries(self, by_slot: Tensor, queries: slice) -> Tensor:
        """Pick the queries' entries [B, Q] from a tensor by slot. A query past its end takes the last one."""
        slots = self._query_slots(queries).clamp(max=by_slot.shape[1] - 1)
        return by_slot.gather(1, slots.expand(by_slot.shape[0], -1))

    def _permutation_rows(self, perm_mask: Tensor, queries: slice) -> Tensor:
        """[B, Q, K] the queries' rows of the permutation mask, which never hides the memory."""
        if self.targets is None:
            rows = perm_mask[:, queries]
        else:
            targets = self.targets[:, queries, None]
            rows = perm_mask.gather(1, targets.clamp(0, self.segment_len - 1).expand(-1, -1, self.segment_len))
            rows = rows & (targets < self.segment_len)
        return torch.cat([rows.new_zeros(rows.shape[0], rows.shape[1], self.memory_len), rows], dim=-1)


@dataclass(frozen=True)
class BlockMasks:
    """A block of a scope as tensors that broadcast over scores [B, H, Q, K]. None stands for "no effect"."""

    penalty: Tensor | None
    """Minus infinity at hidden keys, zero elsewhere."""
    other_segment: Tensor | None
    """One at the keys of another segment, zero elsewhere."""
    sighted: Tensor | None
    """[B, 1, Q, 1] zero for a query that sees nothing. Such a row carries no penalty, which would make it NaN."""

    @classmethod
    def expand(cls, scope: Scope, queries: slice, dtype: torch.dtype) -> "BlockMasks":
        keys = scope.keys_in_reach(queries)
        visible, other = scope.visible(queries, keys), scope.in_other_segment(queries, keys)
        penalty = sighted = None
        if visible is not None:
            hidden = ~visible[:, None]
            if not scope.sees_self:
                sees_any = visible[:, None].any(dim=-1, keepdim=True)
                hidden, sighted = hidden & sees_any, sees_any.to(dtype)
            penalty = torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, -torch.inf)
        return cls(penalty, None if other is None else other[:, None].to(dtype), sighted)
