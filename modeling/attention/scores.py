"""Relative attention as the papers write it. `blocked_attention` computes the same thing quickly."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from .masks import Scope


@dataclass(frozen=True)
class Keys:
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

    def of_heads(self, heads: slice) -> "Keys":
        """The part that belongs to some of the heads."""
        return Keys(
            self.content[:, heads],
            self.values[:, heads],
            self.positions[:, heads],
            self.far,
            self.content_bias[heads],
            self.position_bias[heads],
            None if self.segments is None else self.segments[:, heads],
            None if self.segment_bias is None else self.segment_bias[heads],
        )


def biased(queries: Tensor, bias: Tensor) -> Tensor:
    """(q + bias) / sqrt(D), for queries [B, H, Q, D] and a bias [H, D], in one pass."""
    scale = queries.shape[-1] ** -0.5
    return torch.add(scale * bias[:, None].to(queries.dtype), queries, alpha=scale)


def segment_step(queries: Tensor, keys: Keys) -> Tensor:
    """[B, H, Q, 1] what another segment scores over the query's own. Softmax ignores the rest of the segment term."""
    assert keys.segments is not None and keys.segment_bias is not None
    difference = (keys.segments[1] - keys.segments[0])[:, None].to(queries.dtype)
    return (biased(queries, keys.segment_bias) * difference).sum(dim=-1, keepdim=True, dtype=queries.dtype)


def scores_by_distance(queries: Tensor, position_keys: Tensor) -> Tensor:
    """[B, H, Q, D] x [G, H, R, D] -> [B, H, Q, R]. The rows of one direction share its keys, uncopied."""
    by_direction = queries.unflatten(0, (position_keys.shape[0], -1))
    return torch.einsum("gbhqd,ghrd->gbhqr", by_direction, position_keys).flatten(0, 1)


def pick_distances(scores: Tensor, distances: Tensor, far: int) -> Tensor:
    """Look up each key's distance [B or 1, Q, K] in scores [B, H, Q, R]. Only hidden keys are out of range."""
    columns = (far - distances).clamp(0, scores.shape[-1] - 1)
    return scores.gather(-1, columns[:, None].expand(scores.shape[0], scores.shape[1], -1, -1))


def score_terms(queries: Tensor, keys: Keys, scope: Scope) -> dict[str, Tensor]:
    """The content, position and segment terms [B, H, Q, K], whose sum is the attention score."""
    everything = slice(0, scope.query_len), slice(0, scope.key_len)

    # Dai et al., section 3.3: terms (a) + (c), then (b) + (d).
    by_distance = scores_by_distance(biased(queries, keys.position_bias), keys.positions)
    terms = {
        "content": biased(queries, keys.content_bias) @ keys.content.mT,
        "position": pick_distances(by_distance, scope.distances(*everything), keys.far),
    }
    # Yang et al., section 2.5.
    in_other = scope.in_other_segment(*everything)
    if in_other is not None and keys.segments is not None and keys.segment_bias is not None:
        same, other = torch.einsum("bhqd,shd->sbhq", biased(queries, keys.segment_bias), keys.segments).unbind()
        terms["segment"] = torch.where(in_other[:, None], other[..., None], same[..., None])
    return terms


def naive_attention(queries: Tensor, keys: Keys, scope: Scope, dropout: float) -> tuple[Tensor, Tensor | None]:
    """Attend from queries [B, H, Q, D]. Returns the result [B, H, Q, D] and the weights [B, H, Q, K]."""
    scores = torch.stack(list(score_terms(queries, keys, scope).values())).sum(dim=0)
    visible = scope.visible(slice(0, scope.query_len), slice(0, scope.key_len))
    if visible is None:
        weights = scores.softmax(dim=-1)
    else:
        # The product gives a query that sees nothing no weights at all, where softmax would spread them evenly.
        visible = visible[:, None]
        weights = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(dim=-1) * visible
    weights = F.dropout(weights, dropout)
    return weights @ keys.values, weights
