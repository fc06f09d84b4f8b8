"""XLNet's two streams (Yang et al., section 2.3): what each sees, and how they share one pass over the weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..attention.cores import Attend
from ..attention.masks import Mask
from ..attention.rows import merge_heads
from ..attention.scores import Keys
from ..checks import check_ids, check_shape
from ..tracing import has_values, size


class StreamMasks(NamedTuple):
    content: Mask
    """Sees the tokens before it in the factorization order, and its own."""
    query: Mask | None = None
    """Sees the tokens before it, but not its own."""
    both: Mask | None = None
    """Set in decoding, where the content's one token and the query after it can attend in one call."""

    @classmethod
    def of(cls, content: Mask, targets: Tensor | None, hides_nothing: bool) -> "StreamMasks":
        """With a query stream at `targets` [B, P], or at every position."""
        query = content.at(targets, sees_self=False)
        if targets is None or not (has_values(targets) and hides_nothing and content.segment_len == 1):
            return cls(content, query)
        return cls(content, query, content.at(torch.nn.functional.pad(targets, (1, 0)), sees_self=False))

    def only_query(self) -> "StreamMasks":
        """For the last layer, whose content stream nobody reads."""
        return StreamMasks(self.content.at(torch.empty(1, 0, dtype=torch.long), sees_self=True), self.query)

    def on(self, device: torch.device) -> "StreamMasks":
        return self if device == self.content.device else StreamMasks._make(m and m.on(device) for m in self)


def join_streams(content: Tensor, query: Tensor | None) -> Tensor:
    """[B, T + P, C], so that each weight is read once for both."""
    return content if query is None else torch.cat([content, query], dim=1)


def split_streams(both: Tensor, like: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Undo `join_streams`, given the query stream that went in."""
    if like is None:
        return both, None
    content, query = both.split_with_sizes([size(both, 1) - size(like, 1), size(like, 1)], dim=1)
    return content, query


def attend_streams(
    attend: Attend, queries: Tensor, keys: Keys, masks: StreamMasks, dropout: float
) -> tuple[Tensor, Tensor | tuple[Tensor | None, ...] | None]:
    """Each stream's queries, joined as [B, H, T + P, D], attend under its own mask. Returns rows, and weights."""
    if masks.query is None or masks.both is not None or not masks.content.query_len:
        mask = masks.both or masks.query or masks.content
        heads, weights = attend(queries, keys, mask, dropout)
        return merge_heads(heads, mask), weights
    content_queries, query_queries = queries.split_with_sizes([masks.content.query_len, masks.query.query_len], dim=2)
    content, content_weights = attend(content_queries, keys, masks.content, dropout)
    query, query_weights = attend(query_queries, keys, masks.query, dropout)
    rows = torch.cat([content.transpose(1, 2), query.transpose(1, 2)], dim=1).flatten(2)
    return rows, (content_weights, query_weights)


def positions_to_predict(mapping: Tensor | None, positions: Tensor | None, batch: int, length: int) -> Tensor | None:
    """[B, P], from `target_mapping` or from `target_positions`."""
    if positions is not None:
        if mapping is not None:
            raise ValueError("Pass target_mapping or target_positions, not both.")
        check_shape("target_positions", positions, batch, positions.shape[-1])
        check_ids("target_positions", positions, length + 1, f"the input has {length} tokens", ignored=-1)
        return positions.long()
    if mapping is None:
        return None
    if mapping.dim() != 3 or mapping.shape[0] not in (1, batch) or mapping.shape[2] != length:
        raise ValueError(f"target_mapping must have the shape [{batch}, targets, {length}], not {list(mapping.shape)}.")
    chosen = (mapping == 1).long()
    if has_values(mapping) and ((mapping != 0).sum(dim=-1) > chosen.amax(dim=-1)).any():
        raise ValueError("Each row of target_mapping must hold a single 1, or only zeros.")
    return chosen.argmax(dim=-1).masked_fill(chosen.amax(dim=-1) == 0, -1).expand(batch, -1)
