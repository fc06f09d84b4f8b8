"""Relative attention as the papers write it. `blocked.py` and `fused.py` compute the same thing quickly."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..tracing import is_tracing, size
from .masks import Mask


class Keys(NamedTuple):
    """What queries are compared with in one layer. Both of XLNet's streams share it."""

    content: Tensor
    """[B, H, K, D]"""
    values: Tensor
    """[B, H, K, D]"""
    positions: Tensor
    """[G, H, R, D] one key for each distance, from `far` downwards."""
    far: int
    content_bias: Tensor
    """[H, D] the papers' u."""
    position_bias: Tensor
    """[H, D] the papers' v."""
    segments: Tensor | None = None
    """[2, H, D] the keys for "same segment" and "another segment"."""
    segment_bias: Tensor | None = None
    """[H, D] the XLNet paper's b."""
    zero_state: Tensor | None = None
    """[2, B, H, 1, D] the key and the value of a zero state, if the mask has a `zero_reach`."""


def naive_attention(queries: Tensor, keys: Keys, mask: Mask, dropout: float) -> tuple[Tensor, Tensor | None]:
    """Attend from queries [B, H, Q, D]. Returns the result [B, H, Q, D] and the weights [B, H, Q, K]."""
    all_queries = slice(0, mask.query_len)
    scores, values = torch.stack(list(score_terms(queries, keys, mask).values())).sum(dim=0), keys.values
    visible = mask.visible(all_queries, slice(0, mask.key_len))
    if visible is not None:
        scores = scores.masked_fill(~visible[:, None], torch.finfo(scores.dtype).min)
    if keys.zero_state is not None:
        content_term = biased(queries, keys.content_bias) @ keys.zero_state[0].mT
        scores = torch.cat([scores, content_term + zero_states_term(queries, keys, mask, all_queries)], dim=-1)
        values = torch.cat([values, keys.zero_state[1]], dim=2)
    weights = scores.softmax(dim=-1)
    if visible is not None and not mask.sees_self:  # A query that sees nothing would spread its weights evenly.
        weights = weights * visible[:, None]
    weights = F.dropout(weights, dropout)
    return weights @ values, weights if keys.zero_state is None else weights[..., :-1]


def score_terms(queries: Tensor, keys: Keys, mask: Mask) -> dict[str, Tensor]:
    """The content, position and segment terms [B, H, Q, K], whose sum is the attention score.

    Dai et al., section 3.3, has four terms, which factor into two products:
        (a) q . k  and  (c) u . k       what the key holds, for this query and for any
        (b) q . r  and  (d) v . r       how far back it lies, for this query and for any
    """
    everything = slice(0, mask.query_len), slice(0, mask.key_len)
    by_distance = scores_by_distance(biased(queries, keys.position_bias), keys.positions)
    columns = (keys.far - mask.distances(*everything)).clamp(0, size(by_distance, -1) - 1)  # Only if hidden.
    terms = {
        "content": biased(queries, keys.content_bias) @ keys.content.mT,
        "position": by_distance.gather(-1, columns[:, None].expand(*queries.shape[:2], -1, -1)),
    }
    in_other = mask.in_other_segment(*everything)
    if in_other is not None and keys.segments is not None and keys.segment_bias is not None:
        # Yang et al., section 2.5: (q + b) . s, where s says only whether the two share a segment.
        same, other = torch.einsum("bhqd,shd->sbhq", biased(queries, keys.segment_bias), keys.segments).unbind()
        terms["segment"] = torch.where(in_other[:, None], other[..., None], same[..., None])
    return terms


def biased(queries: Tensor, bias: Tensor) -> Tensor:
    """(q + bias) / sqrt(D), for queries [B, H, Q, D] and a bias [H, D], in one pass."""
    scale = size(queries, -1) ** -0.5
    return torch.add(bias.unsqueeze(1).to(queries) * scale, queries, alpha=scale)


def scores_by_distance(queries: Tensor, position_keys: Tensor) -> Tensor:
    """[B, H, Q, D] x [G, H, R, D] -> [B, H, Q, R]. The rows of one direction share its keys, uncopied."""
    if not is_tracing() and queries.shape[0] == position_keys.shape[0]:
        return queries @ position_keys.mT
    by_direction = queries.view(position_keys.shape[0], -1, *queries.shape[1:])
    return torch.einsum("gbhqd,ghrd->gbhqr", by_direction, position_keys).flatten(0, 1)


def segment_step(queries: Tensor, keys: Keys) -> Tensor:
    """[B, H, Q, 1] what another segment scores over the query's own. Softmax ignores the rest of the segment term."""
    assert keys.segments is not None and keys.segment_bias is not None
    difference = (keys.segments[1] - keys.segments[0])[:, None].to(queries.dtype)
    return (biased(queries, keys.segment_bias) * difference).sum(dim=-1, keepdim=True, dtype=queries.dtype)


def zero_states_term(queries: Tensor, keys: Keys, mask: Mask, block: slice) -> Tensor:
    """[B, H, Q, 1] the position term of all the zero states after a reset. They share a key, so they act as one."""
    assert mask.query_reach is not None and mask.zero_reach is not None
    farthest = mask.distance_range[0] if mask.reach is None else torch.sym_min(mask.reach, mask.distance_range[0])
    position_keys = keys.positions.narrow(2, keys.far - farthest, farthest + 1)
    scores = scores_by_distance(biased(queries, keys.position_bias), position_keys)
    distances = farthest - torch.arange(farthest + 1, device=queries.device)
    nearer, farther = (mask.at_queries(end, block)[:, None, :, None] for end in (mask.query_reach, mask.zero_reach))
    hidden = (distances <= nearer) | (distances > farther)
    total = scores.masked_fill(hidden, torch.finfo(scores.dtype).min / 2).logsumexp(dim=-1, keepdim=True)
    return total.to(scores.dtype)
