"""Attention in PyTorch for one block of queries at a time, so that its memory is linear in length."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..attention.masks import Mask
from ..attention.relative import Biases, scores_by_distance, zero_states_term
from ..checks import has_values, is_tracing
from .cpu_ops import drop

MAX_SHARED_MASK = 2**22
"""Up to this many mask entries (B x Q x K), the layers share their expanded masks."""
MAX_STORED_SCORES = 2**20
"""Beyond this many scores per row and head (Q x K), the backward pass recomputes each block instead of storing it."""
CPU_BLOCK_SCORES, GPU_BLOCK_SCORES = 2**21, 2**27
"""Scores per block of queries: few enough for a CPU's last-level cache, and enough to fill a GPU."""
MIN_BLOCK, CPU_BLOCK = 32, 128


class _Block(NamedTuple):
    """A block of a mask, as tensors that broadcast over the scores [B, H, Q, K]. None has no effect."""

    queries: tuple[int, int]
    keys: tuple[int, int]
    """Start and stop. With a `slice`, `torch.compile` would specialise on the length."""
    penalty: Tensor | None = None
    """Minus infinity at hidden keys, and zero elsewhere."""
    other_segment: Tensor | None = None
    """One at the keys of another segment, and zero elsewhere."""
    has_visible_key: Tensor | None = None
    """[B, 1, Q, 1] zero for a query that sees no key. Such a row has no penalty, which would make it NaN."""
    columns: Tensor | None = None
    """Each key's index in the mask's range of distances, where the relative shift cannot find it."""


def blocked_attention(
    queries: Tensor, keys: Tensor, values: Tensor, position_keys: Tensor, biases: Biases, mask: Mask, dropout: float
) -> tuple[Tensor, None]:
    """What `naive_attention` computes, without the weights."""
    keys, values, position_keys = (part.to(queries) for part in (keys, values, position_keys))  # From a 16-bit cache.
    if is_tracing():  # A loop over blocks would fix the length in the graph.
        block = _expand(mask, slice(0, mask.query_len), queries.dtype)
        result = _attend(queries, keys, values, position_keys, biases, mask, block, dropout)
        # A graph must not rely on the layout of the kernel's output, which changes when the graph is lowered.
        return torch.cat([result], dim=1).flatten(2), None
    head_count, block_len = block_shape(queries, mask.key_len)
    recomputes = torch.is_grad_enabled() and mask.query_len * mask.key_len > MAX_STORED_SCORES
    attend = partial(checkpoint, _attend_block, use_reentrant=False) if recomputes else _attend_block
    by_key = keys, values, position_keys
    if queries.is_cpu and block_len < queries.shape[2] and keys.stride(2) != keys.shape[3]:
        by_key = keys.contiguous(), values.contiguous(), position_keys.contiguous()  # Or each block would copy them.
    results = [
        attend(block, *by_key, biases, mask, index * block_len, head_count, dropout)
        for index, block in enumerate(queries.split(block_len, dim=2) if block_len < queries.shape[2] else [queries])
    ]
    return (results[0] if len(results) == 1 else torch.cat(results, dim=1)).flatten(2), None


def block_shape(queries: Tensor, key_len: int) -> tuple[int, int]:
    """How many heads and how many queries of [B, H, Q, D] to take at a time."""
    batch, heads, query_len, _ = queries.shape
    rows = (CPU_BLOCK_SCORES if queries.is_cpu else GPU_BLOCK_SCORES) // (batch * key_len)
    if not queries.is_cpu:
        return heads, _even_size(query_len, max(MIN_BLOCK, rows // heads))
    if torch.is_grad_enabled():  # Autograd would keep a copy of the keys for each block of a group of heads.
        return heads, _even_size(query_len, max(MIN_BLOCK, min(CPU_BLOCK, rows // heads)))
    # Many queries of few heads multiply faster, but each query of a block adds one distance that most do not need.
    count = _even_size(query_len, max(MIN_BLOCK, min(2 * CPU_BLOCK if key_len >= 8 * CPU_BLOCK else CPU_BLOCK, rows)))
    return _even_size(heads, max(1, rows // count)), count


def shift_to_keys(scores: Tensor, key_len: int, first_column: int = 0) -> Tensor:
    """The relative shift (Dai et al., appendix B): from scores by distance [B, H, Q, R] to scores by key [B, H, Q, K].

    `first_column` must be the distance from the last query to the first key, and R must exceed K. Each query needs the
    same run of distances as the one before it, moved by one, so a view with shorter rows does it without a copy.
    A distance past the last column gives a wrong score, which only a causal mask hides.
    """
    query_len, distance_len = scores.shape[-2:]
    if not is_tracing():  # One view in place of three, each of which would have its own backward pass.
        strides, offset = (*scores.stride()[:2], scores.stride(2) - 1, 1), query_len - 1 + first_column
        return scores.as_strided((*scores.shape[:3], key_len), strides, int(scores.storage_offset()) + offset)
    run = scores.flatten(-2)[..., query_len - 1 : -1]
    return run.view(*scores.shape[:2], query_len, distance_len - 1)[..., :key_len]


def _attend_block(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    position_keys: Tensor,
    biases: Biases,
    mask: Mask,
    first: int,
    head_count: int,
    dropout: float,
) -> Tensor:
    """The result [B, Q, H, D] for the block of queries that starts at `first`, `head_count` heads at a time."""
    stop = first + queries.shape[2]
    block = mask.shared.get((first, stop)) or _expand(mask, slice(first, stop), queries.dtype)
    if queries.shape[0] * mask.query_len * mask.key_len <= MAX_SHARED_MASK:
        mask.shared[first, stop] = block
    if head_count >= queries.shape[1]:
        return _attend(queries, keys, values, position_keys, biases, mask, block, dropout)
    results = []
    for start in range(0, queries.shape[1], head_count):
        heads = slice(start, start + head_count)
        tensors = [tensor[:, heads] for tensor in (queries, keys, values, position_keys)]
        own_biases = Biases(*(None if bias is None else bias[..., heads, :] for bias in biases[:4]))  # type: ignore[arg-type]
        results.append(_attend(*tensors, own_biases, mask, block, dropout))  # type: ignore[call-arg, arg-type]
    return torch.cat(results, dim=2)


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    position_keys: Tensor,
    biases: Biases,
    mask: Mask,
    block: _Block,
    dropout: float,
) -> Tensor:
    scale = int(queries.shape[-1]) ** -0.5
    keys, values = (part[:, :, block.keys[0] : block.keys[1]] for part in (keys, values))
    # One kernel adds all the biases. In the layout [B, Q, H, D], the matmuls below need no copy of the queries.
    stacked, difference = biases.stacked or _stack(biases, mask)
    biased_queries = queries.transpose(1, 2) + stacked.to(queries)[:, None, None]
    content_queries, position_queries, *segment_queries = biased_queries.unbind()
    content_queries = content_queries.transpose(1, 2)
    shifted = _position_term(position_queries, position_keys, mask, block, scale)

    uses_sdpa = _prefers_sdpa(content_queries, keys, values, shifted, dropout)
    scores = shifted if uses_sdpa else shifted + (content_queries * scale) @ keys.transpose(-1, -2)
    # The shifted scores are a view. If it is edited, autograd copies its whole base. And it starts Q - 1 elements into
    # its storage, where CUDA's kernels need a multiple of 16 bytes.
    may_edit_view = queries.is_cpu and not (torch.is_grad_enabled() or is_tracing())
    if block.other_segment is not None:
        step = _by_distance(segment_queries[0], difference.to(queries)[None, :, None], scale)
        add = Tensor.addcmul_ if may_edit_view or not uses_sdpa else Tensor.addcmul
        scores = scores + step * block.other_segment if is_tracing() else add(scores, step, block.other_segment)
    if block.penalty is not None:
        in_place = may_edit_view or not (scores is shifted or is_tracing())
        scores = scores.add_(block.penalty) if in_place else scores + block.penalty
    if scores is shifted and not may_edit_view:
        scores = scores.clone()

    if uses_sdpa:
        result = F.scaled_dot_product_attention(content_queries, keys, values, scores, dropout, scale=scale)
        # That gives zeros for a row of minus infinity, which here is an overflow and must show as NaN.
        # Only a CPU can look for them without waiting.
        if result.is_cpu and has_values(result) and not result[..., 0].all():
            result = torch.add(scores, content_queries @ keys.mT, alpha=scale).softmax(dim=-1) @ values
    else:
        result = drop(scores.softmax(dim=-1), dropout) @ values
    return (result if block.has_visible_key is None else result * block.has_visible_key).transpose(1, 2)


def _stack(biases: Biases, mask: Mask) -> tuple[Tensor, Any]:
    """The query biases [2 or 3, H, D] that `mask` needs, and the difference [H, D] between the two segment keys."""
    if mask.segment_ids is None or biases.segment is None or biases.segment_keys is None:
        return torch.stack([biases.content, biases.position]), None
    same, other = biases.segment_keys.unbind()
    return torch.stack([biases.content, biases.position, biases.segment]), other - same


def _prefers_sdpa(queries: Tensor, keys: Tensor, values: Tensor, scores: Tensor, dropout: float) -> bool:
    """Whether PyTorch's attention kernel works here, and is faster than two matmuls and a softmax."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined]  # It checks its graph against one without gradients.
        return False
    if forward_ad._current_level >= 0:  # These kernels have no forward-mode derivative, which `no_grad` leaves on.
        return False
    if queries.device.type in ("cpu", "mps"):  # These kernels have neither dropout nor a gradient for their mask.
        return not (dropout or torch.is_grad_enabled())
    # With frozen projections, a kernel takes the call for inference.
    return queries.requires_grad or keys.requires_grad or values.requires_grad or not (dropout or scores.requires_grad)


def _position_term(queries: Tensor, position_keys: Tensor, mask: Mask, block: _Block, scale: float) -> Tensor:
    """The position term [B, H, Q, K] of a block of queries [B, Q, H, D], from only the distances that it needs."""
    if block.columns is not None:
        by_distance = _by_distance(queries, position_keys, scale)
        term = by_distance.gather(-1, block.columns.expand(*by_distance.shape[:2], -1, -1))
        if mask.zero_windows is None:
            return term
        return torch.cat([zero_states_term(by_distance, mask, slice(*block.queries)), term[..., 1:]], dim=-1)
    (query_start, query_stop), (key_start, key_stop) = block.queries, block.keys
    key_len, query_len = key_stop - key_start, query_stop - query_start
    first = mask.distance_range[0] - (mask.memory_len + query_stop - 1 - key_start)
    count = key_len + (1 if mask.causal else query_len)
    if not is_tracing() and first == 1 and count + 1 == position_keys.shape[2]:
        # One needless distance is cheaper than the backward pass of a slice.
        return shift_to_keys(_by_distance(queries, position_keys, scale), key_len, first_column=1)
    return shift_to_keys(_by_distance(queries, position_keys[:, :, first : first + count], scale), key_len)


def _by_distance(queries: Tensor, position_keys: Tensor, scale: float) -> Tensor:
    """`scores_by_distance` times `scale`, for queries in the layout [B, Q, H, D]."""
    if is_tracing() or len(position_keys) > 1:
        return scores_by_distance(queries.transpose(1, 2) * scale, position_keys)
    by_head = queries.flatten(0, 1).transpose(0, 1)
    ignored = by_head.detach()[..., :1]
    scores = torch.baddbmm(ignored, by_head, position_keys.squeeze(0).mT, beta=0, alpha=scale)
    return torch.unflatten(scores, 1, queries.shape[:2]).transpose(0, 1)


def _expand(mask: Mask, queries: slice, dtype: torch.dtype) -> _Block:
    keys, can_shift = slice(0, mask.key_len), mask.is_evenly_spaced and mask.zero_windows is None
    if mask.causal and can_shift:  # Leave out the keys that the causal mask and the window hide from the whole block.
        start = 0 if mask.window is None or is_tracing() else max(0, mask.memory_len + queries.start - mask.window)
        keys = slice(start, mask.memory_len + queries.stop)

    visible = mask.visible(queries, keys)
    penalty = other_segment = has_visible_key = columns = None
    if visible is not None:
        is_hidden = ~visible[:, None]
        if not mask.sees_self:
            sees_any = visible[:, None].any(dim=-1, keepdim=True)
            is_hidden, has_visible_key = is_hidden & sees_any, sees_any.to(dtype)
        penalty = torch.zeros_like(is_hidden, dtype=dtype).masked_fill(is_hidden, -torch.inf)
    if mask.segment_ids is not None:
        other_segment = mask.in_other_segment(queries, keys)[:, None].to(dtype)
    if not can_shift:
        largest, smallest = mask.distance_range
        columns = (largest - mask.distances(queries, keys)).clamp(0, largest - smallest)[:, None]
    bounds = (queries.start, queries.stop), (keys.start, keys.stop)
    return _Block(*bounds, penalty, other_segment, has_visible_key, columns)


def _even_size(total: int, near: int) -> int:
    """The size close to `near` that cuts `total` into equal parts."""
    return max(1, -(-total // max(1, round(total / near))))
