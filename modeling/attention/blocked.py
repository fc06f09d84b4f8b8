"""The default attention core: `naive_attention`, a block of queries at a time, so that memory is linear in length."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..processor import block_shape, drop
from ..tracing import is_tracing
from .masks import BlockMasks, Scope
from .positions import shift_to_keys
from .scores import Keys, biased, pick_distances, scores_by_distance, segment_step

MAX_SHARED_MASK = 2**22
"""Up to this many mask entries (B x Q x K), the layers share their expanded masks."""
MAX_STORED_SCORES = 2**20
"""Beyond this many scores per row and head (Q x K), the backward pass recomputes each block instead of storing it."""


def blocked_attention(queries: Tensor, keys: Keys, scope: Scope, dropout: float) -> tuple[Tensor, Tensor | None]:
    """Attend from queries [B, H, Q, D]. Returns the result [B, H, Q, D] and no weights."""
    if is_tracing():  # A loop over blocks would fix the length in the graph.
        return _attend_block(queries, keys, scope, 0, queries.shape[1], dropout), None
    heads, size = block_shape(queries, scope.key_len)
    recompute = torch.is_grad_enabled() and scope.query_len * scope.key_len > MAX_STORED_SCORES
    attend = partial(checkpoint, _attend_block, use_reentrant=False) if recompute else _attend_block
    blocks = enumerate(queries.split(size, dim=2))
    return _joined([attend(block, keys, scope, index * size, heads, dropout) for index, block in blocks], dim=1), None


def _attend_block(queries: Tensor, keys: Keys, scope: Scope, first: int, heads: int, dropout: float) -> Tensor:
    """Attend from the block of queries [B, H, Q, D] that starts at query `first`, `heads` heads at a time."""
    block = slice(first, first + queries.shape[2])
    masks = _block_masks(scope, block, queries)
    if heads >= queries.shape[1]:
        return _attend(queries, keys, scope, block, masks, dropout)
    groups = [slice(start, start + heads) for start in range(0, queries.shape[1], heads)]
    return _joined([_attend(queries[:, g], keys.of_heads(g), scope, block, masks, dropout) for g in groups], dim=2)


def _joined(results: list[Tensor], dim: int) -> Tensor:
    """Join results [B, H, Q, D] along `dim` of [B, Q, H, D], the layout that the output projection wants."""
    if len(results) == 1:
        return results[0]
    return torch.cat([result.transpose(1, 2) for result in results], dim=dim).transpose(1, 2)


def _attend(queries: Tensor, keys: Keys, scope: Scope, block: slice, masks: BlockMasks, dropout: float) -> Tensor:
    reached = scope.keys_in_reach(block)
    content_queries = biased(queries, keys.content_bias)
    content_keys, values = _narrow(keys.content, reached), _narrow(keys.values, reached)
    position_scores = _position_scores(biased(queries, keys.position_bias), keys, scope, block, reached)

    # The fused kernel cannot differentiate its mask on a CPU, and its fallback there has slow dropout.
    fused = queries.device.type != "cpu" or not (dropout or torch.is_grad_enabled())
    scores = position_scores if fused else (content_queries @ content_keys.mT).add_(position_scores)
    # The shifted scores are a view, and autograd would answer an edit of it with a copy of its whole base.
    in_place = not (is_tracing() or fused and torch.is_grad_enabled())
    if masks.other_segment is not None:
        scores = (Tensor.addcmul_ if in_place else Tensor.addcmul)(
            scores, segment_step(queries, keys), masks.other_segment
        )
    if masks.penalty is not None:
        scores = (Tensor.add_ if in_place else Tensor.add)(scores, masks.penalty)

    if fused:
        result = F.scaled_dot_product_attention(content_queries, content_keys, values, scores, dropout, scale=1.0)
    else:
        result = drop(scores.softmax(dim=-1), dropout) @ values
    return result if masks.sighted is None else result * masks.sighted


def _position_scores(queries: Tensor, keys: Keys, scope: Scope, block: slice, reached: slice) -> Tensor:
    """The position term [B, H, Q, K] of a block, from just the distances that it needs."""
    if not scope.evenly_spaced:
        return pick_distances(scores_by_distance(queries, keys.positions), scope.distances(block, reached), keys.far)
    key_len = reached.stop - reached.start
    farthest = scope.memory_len + block.stop - 1 - reached.start
    distance_len = key_len + (1 if scope.causal else queries.shape[2])
    position_keys = keys.positions.narrow(2, keys.far - farthest, distance_len)
    return shift_to_keys(scores_by_distance(queries, position_keys), key_len)


def _block_masks(scope: Scope, block: slice, queries: Tensor) -> BlockMasks:
    if is_tracing() or queries.shape[0] * scope.query_len * scope.key_len > MAX_SHARED_MASK:
        return BlockMasks.expand(scope, block, queries.dtype)
    if (block.start, block.stop) not in scope.blocks:
        scope.blocks[block.start, block.stop] = BlockMasks.expand(scope, block, queries.dtype)
    return scope.blocks[block.start, block.stop]


def _narrow(by_key: Tensor, reached: slice) -> Tensor:
    """Slice [B, H, K, D] by key. Even a slice that takes everything would cost a copy in the backward pass."""
    if not is_tracing() and reached.stop - reached.start == by_key.shape[2]:
        return by_key
    return by_key.narrow(2, reached.start, reached.stop - reached.start)
