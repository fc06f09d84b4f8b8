"""Relative attention as the papers write it (Dai et al., section 3.3; Yang et al., section 2.5)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .masks import ALL, Mask

WAVELENGTH_BASE = 10_000


class Biases(NamedTuple):
    """The learned vectors that are added to a query, one for each term of the score."""

    content: Tensor
    """[H, D] the papers' u."""
    position: Tensor
    """[H, D] the papers' v."""
    segment: Tensor | None = None
    """[H, D] the XLNet paper's b."""
    segment_keys: Tensor | None = None
    """[2, H, D] its s: one key for "the same segment", and one for "another segment"."""
    stacked: tuple[Tensor, Tensor] | None = None
    """The first three as [3, H, D], and the difference of the two keys, if that was done for all layers at once."""


Attend = Callable[[Tensor, Tensor, Tensor, Tensor, Biases, Mask, float], tuple[Tensor, Tensor | None]]
"""The signature of `naive_attention`. The faster kernels have it too, but they return no weights."""


def frequencies(width: int, device: torch.device | None = None) -> Tensor:
    """The angular frequencies [C / 2] of the sinusoids."""
    return 1 / torch.pow(WAVELENGTH_BASE, torch.arange(0, width, 2, device=device, dtype=torch.float32) / width)


def encode_distances(distance_range: tuple[int, int], like: Tensor, clamp_len: int, bi_data: bool = False) -> Tensor:
    """The papers' R: sinusoids [G, R, C] for each distance from the largest down to the smallest.

    They are computed in float32, because a 16-bit float cannot count past a few hundred.
    """
    largest, smallest = distance_range
    distances = largest - torch.arange(largest - smallest + 1, device=like.device)
    if clamp_len > 0:
        distances = distances.clamp(-clamp_len, clamp_len)
    # With `bi_data`, half of the rows hold reversed text, where every distance has the other sign.
    distances = torch.stack([distances, -distances]) if bi_data else distances[None]
    angles = distances[..., None].float() * frequencies(int(like.shape[-1]), like.device)
    return torch.cat([angles.sin(), angles.cos()], dim=-1).to(like.dtype)


def naive_attention(
    queries: Tensor, keys: Tensor, values: Tensor, position_keys: Tensor, biases: Biases, mask: Mask, dropout: float
) -> tuple[Tensor, Tensor | None]:
    """softmax(scores) V, with the whole matrix of scores in memory.

    Args:
        queries: [B, H, Q, D]
        keys, values: [B, H, K, D]
        position_keys: [G, H, R, D] one for each distance in the mask's `distance_range`.

    Returns the result [B, Q, H * D], with the heads side by side, and the attention weights [B, H, Q, K].
    """
    scores = torch.stack(list(score_terms(queries, keys, position_keys, biases, mask).values())).sum(dim=0)
    visible = mask.visible(ALL, ALL)
    if visible is not None:
        scores = scores.masked_fill(~visible[:, None], -torch.inf)
    if visible is None or mask.sees_self:
        weights = scores.softmax(dim=-1)
    else:  # A query that sees no key gets weights of zero, where the softmax would give NaN.
        sees_any = visible[:, None].any(dim=-1, keepdim=True)
        weights = scores.where(sees_any, 0).softmax(dim=-1) * sees_any
    weights = F.dropout(weights, dropout)
    result = (weights @ values).transpose(1, 2).flatten(2)
    return result, weights if mask.zero_windows is None else weights[..., 1:]


def score_terms(queries: Tensor, keys: Tensor, position_keys: Tensor, biases: Biases, mask: Mask) -> dict[str, Tensor]:
    """The content, position and segment terms [B, H, Q, K], whose sum is the attention score.

    Dai et al. have four terms, which factor into two matmuls:
        content:  (a) q . k + (c) u . k     what the key holds
        position: (b) q . r + (d) v . r     how far back the key lies
    """
    scale = int(queries.shape[-1]) ** -0.5
    content_queries = (queries + biases.content[:, None].to(queries)) * scale
    position_queries = (queries + biases.position[:, None].to(queries)) * scale

    # Score each query against each distance once, then pick the distance of each key. This is what the shift of
    # appendix B computes. The clamp only changes keys that are hidden.
    by_distance = scores_by_distance(position_queries, position_keys)
    columns = (mask.distance_range[0] - mask.distances(ALL, ALL)).clamp(0, by_distance.shape[-1] - 1)
    position_term = by_distance.gather(-1, columns[:, None].expand(*queries.shape[:2], -1, -1))
    if mask.zero_windows is not None:
        position_term = torch.cat([zero_states_term(by_distance, mask, ALL), position_term[..., 1:]], dim=-1)
    terms = {"content": content_queries @ keys.transpose(-1, -2), "position": position_term}

    if mask.segment_ids is not None and biases.segment is not None and biases.segment_keys is not None:
        # Yang et al.: (q + b) . s, where s says only whether query and key are in the same segment.
        segment_queries = (queries + biases.segment[:, None].to(queries)) * scale
        same, other = torch.einsum("bhqd,shd->sbhq", segment_queries, biases.segment_keys.to(queries)).unbind()
        terms["segment"] = torch.where(mask.in_other_segment(ALL, ALL)[:, None], other[..., None], same[..., None])
    return terms


def scores_by_distance(queries: Tensor, position_keys: Tensor) -> Tensor:
    """[B, H, Q, D] x [G, H, R, D] -> [B, H, Q, R]. All rows of one reading direction share its position keys."""
    by_direction = queries.view(position_keys.shape[0], -1, *queries.shape[1:])
    return torch.einsum("gbhqd,ghrd->gbhqr", by_direction, position_keys).flatten(0, 1)


def zero_states_term(by_distance: Tensor, mask: Mask, queries: slice) -> Tensor:
    """The position term [B, H, Q, 1] of all the zero states after a reset, from the scores [B, H, Q, R].

    Those states have the same key and value. So in the softmax they act as one key, whose term is their logsumexp.
    """
    assert mask.query_windows is not None and mask.zero_windows is not None
    distances = mask.distance_range[0] - torch.arange(by_distance.shape[-1], device=by_distance.device)
    tokens_end = mask.at_queries(mask.query_windows, queries)[:, None, :, None]
    zeros_end = mask.at_queries(mask.zero_windows, queries)[:, None, :, None]
    is_hidden = (distances <= tokens_end) | (distances > zeros_end)
    total = by_distance.masked_fill(is_hidden, torch.finfo(by_distance.dtype).min / 2).logsumexp(dim=-1, keepdim=True)
    return total.to(by_distance.dtype)
