"""The usual attention core: `naive_attention`, a block of queries at a time, so that memory is linear in length."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..processor import block_shape, drop, prefers_fused_attention
from ..tracing import is_tracing
from .masks import Mask
from .positions import shift_to_keys
from .scores import Keys, biased, scores_by_distance, segment_step, zero_states_term

MAX_SHARED_MASK = 2**22
"""Up to this many mask entries (B x Q x K), the layers share their expanded masks."""
MAX_STORED_SCORES = 2**20
"""Beyond this many scores per row and head (Q x K), the backward pass recomputes each block instead of storing it."""


class _Block(NamedTuple):
    """A block of a mask, as tensors that broadcast over scores [B, H, Q, K]. None stands for "no effect"."""

    queries: tuple[int, int]
    keys: tuple[int, int]
    """Start and stop. `torch.compile` would fix the length of a slice that is kept."""
    penalty: Tensor | None = None
    """Minus infinity at hidden keys, zero elsewhere."""
    other_segment: Tensor | None = None
    """One at the keys of another segment, zero elsewhere."""
    sighted: Tensor | None = None
    """[B, 1, Q, 1] zero for a query that sees nothing. Such a row carries no penalty, which would make it NaN."""
    columns: Tensor | None = None
    """Each key's place in the mask's range of distances, if no shift finds it."""


def blocked_attention(queries: Tensor, keys: Keys, mask: Mask, dropout: float) -> tuple[Tensor, Tensor | None]:
    """Attend from queries [B, H, Q, D]. Returns the result [B, H, Q, D] and no weights."""
    if is_tracing():  # A loop over blocks would fix the length in the graph.
        return _attend(queries, keys, mask, _expand(mask, slice(0, mask.query_len), queries.dtype), dropout), None
    heads, size = block_shape(queries, mask.key_len)
    recompute = torch.is_grad_enabled() and mask.query_len * mask.key_len > MAX_STORED_SCORES
    attend = partial(checkpoint, _attend_block, use_reentrant=False) if recompute else _attend_block
    blocks = enumerate(queries.split(size, dim=2) if size < queries.shape[2] else [queries])
    return _joined([attend(block, keys, mask, index * size, heads, dropout) for index, block in blocks], dim=1), None


def _attend_block(queries: Tensor, keys: Keys, mask: Mask, first: int, heads: int, dropout: float) -> Tensor:
    """Attend from the block of queries [B, H, Q, D] that starts at query `first`, `heads` heads at a time."""
    stop = first + queries.shape[2]
    block = mask.memo.get((first, stop)) or _expand(mask, slice(first, stop), queries.dtype)
    if queries.shape[0] * mask.query_len * mask.key_len <= MAX_SHARED_MASK:
        mask.memo[first, stop] = block
    if heads >= queries.shape[1]:
        return _attend(queries, keys, mask, block, dropout)
    groups = [slice(start, start + heads) for start in range(0, queries.shape[1], heads)]
    return _joined([_attend(queries[:, g], _of_heads(keys, g), mask, block, dropout) for g in groups], dim=2)


def _attend(queries: Tensor, keys: Keys, mask: Mask, block: _Block, dropout: float) -> Tensor:
    content_queries = biased(queries, keys.content_bias)
    content_keys, values = _narrow(keys.content, *block.keys), _narrow(keys.values, *block.keys)
    shifted = _position_scores(biased(queries, keys.position_bias), keys, mask, block)

    fused = keys.zero_state is not None or prefers_fused_attention(queries, content_keys, dropout)
    scores = shifted if fused else (content_queries @ content_keys.mT).add_(shifted)
    # The shifted scores are a view. Autograd would answer an edit of it with a copy of its whole base, and it starts
    # Q - 1 elements into its storage, where CUDA's kernels need a multiple of 16 bytes.
    may_edit_view = queries.is_cpu and not (torch.is_grad_enabled() or is_tracing())
    if block.other_segment is not None:
        add = Tensor.addcmul_ if may_edit_view or not (fused or is_tracing()) else Tensor.addcmul
        scores = add(scores, segment_step(queries, keys), block.other_segment)
    if block.penalty is not None:
        in_place = may_edit_view or not (scores is shifted or is_tracing())
        scores = scores.add_(block.penalty) if in_place else scores + block.penalty
    if keys.zero_state is not None:
        scores = torch.cat([scores, zero_states_term(queries, keys, mask, slice(*block.queries))], dim=-1)
        content_keys, values = (
            torch.cat([content_keys, keys.zero_state[0]], 2),
            torch.cat([values, keys.zero_state[1]], 2),
        )
    if scores is shifted and not may_edit_view:
        scores = scores.clone(memory_format=torch.contiguous_format)

    if fused:
        result = F.scaled_dot_product_attention(content_queries, content_keys, values, scores, dropout, scale=1.0)
    else:
        result = drop(scores.softmax(dim=-1), dropout) @ values
    return result if block.sighted is None else result * block.sighted


def _position_scores(queries: Tensor, keys: Keys, mask: Mask, block: _Block) -> Tensor:
    """The position term [B, H, Q, K] of a block, from just the distances that it needs."""
    if block.columns is not None:
        far, near = mask.distance_range
        scores = scores_by_distance(queries, _narrow(keys.positions, keys.far - far, keys.far - near + 1))
        return scores.gather(-1, block.columns.expand(*queries.shape[:2], -1, -1))
    (query_start, query_stop), (key_start, key_stop) = block.queries, block.keys
    key_len, query_len = key_stop - key_start, query_stop - query_start
    first = keys.far - (mask.memory_len + query_stop - 1 - key_start)
    if not is_tracing() and query_len == 1:  # One query's distances are in the order of its keys.
        return scores_by_distance(queries, keys.positions.narrow(2, first, key_len))
    position_keys = keys.positions.narrow(2, first, key_len + (1 if mask.causal else query_len))
    return shift_to_keys(scores_by_distance(queries, position_keys), key_len)


def _expand(mask: Mask, queries: slice, dtype: torch.dtype) -> _Block:
    keys = slice(0, mask.key_len)
    if mask.causal and mask.evenly_spaced:  # Leave out the keys that the causal mask and the window hide from all.
        start = 0 if mask.reach is None else torch.sym_max(0, mask.memory_len + queries.start - mask.reach)
        keys = slice(start, mask.memory_len + queries.stop)
        others = (mask.query_reach, mask.key_mask, mask.perm_mask, mask.segments)
        if not is_tracing() and queries.stop - queries.start == 1 and all(rule is None for rule in others):
            return _Block((queries.start, queries.stop), (keys.start, keys.stop))

    visible, other = mask.visible(queries, keys), mask.in_other_segment(queries, keys)
    penalty = sighted = columns = None
    if visible is not None:
        hidden = ~visible[:, None]
        if not mask.sees_self:
            sees_any = visible[:, None].any(dim=-1, keepdim=True)
            hidden, sighted = hidden & sees_any, sees_any.to(dtype)
        penalty = torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, -torch.inf)
    if not mask.evenly_spaced:
        far, near = mask.distance_range
        columns = (far - mask.distances(queries, keys)).clamp(0, far - near)[:, None]
    bounds = (queries.start, queries.stop), (keys.start, keys.stop)
    return _Block(*bounds, penalty, None if other is None else other[:, None].to(dtype), sighted, columns)


def _of_heads(keys: Keys, heads: slice) -> Keys:
    return Keys(
        keys.content[:, heads],
        keys.values[:, heads],
        keys.positions[:, heads],
        keys.far,
        keys.content_bias[heads],
        keys.position_bias[heads],
        None if keys.segments is None else keys.segments[:, heads],
        None if keys.segment_bias is None else keys.segment_bias[heads],
        None if keys.zero_state is None else keys.zero_state[:, :, heads],
    )


def _joined(results: list[Tensor], dim: int) -> Tensor:
    """Join results [B, H, Q, D] along `dim` of [B, Q, H, D], the layout that the output projection wants."""
    if len(results) == 1:
        return results[0]
    return torch.cat([result.transpose(1, 2) for result in results], dim=dim).transpose(1, 2)


def _narrow(by_key: Tensor, start: int, stop: int) -> Tensor:
    """Slice [B, H, K, D] by key. Even a slice that takes everything would cost a copy in the backward pass."""
    if not is_tracing() and stop - start == by_key.shape[2]:
        return by_key
    return by_key.narrow(2, start, stop - start)
