"""Fused relative attention, forward and backward. It computes in float32, in memory that is linear in length."""

from typing import Any

import torch
from torch import Tensor

from ..modeling.attention.masks import Mask
from ..modeling.attention.relative import Biases, naive_attention
from . import library
from .attention_mask import KernelMask
from .elementwise import draw_dropout, dropout_factors
from .library import DTYPES, address, can_read


def native_attention(
    queries: Tensor, keys: Tensor, values: Tensor, position_keys: Tensor, biases: Biases, mask: Mask, dropout: float
) -> Tensor | None:
    """The result of `naive_attention`, or None for an input that the kernel does not cover."""
    by_head = queries, keys, values, position_keys
    is_covered = mask.zero_windows is None and dropout < 1 and queries.numel() > 0
    if not (is_covered and can_read(*by_head, biases.content) and all(tensor.dtype in DTYPES for tensor in by_head)):
        return None
    if mask.segment_ids is not None and mask.segment_ids.is_floating_point():
        return None
    if "native" not in mask.shared:
        mask.shared["native"] = KernelMask.of(mask, len(queries))
    if mask.segment_ids is None or biases.segment is None or biases.segment_keys is None:
        segment_terms = [torch.zeros_like(biases.content)] * 2
    else:
        segment_terms = [biases.segment, biases.segment_keys[1] - biases.segment_keys[0]]
    with torch.autocast("cpu", enabled=False):
        all_biases = torch.stack([biases.content, biases.position, *segment_terms]).float()
    rows = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (queries.float(), *by_head[1:])]
    result: Tensor = _Attention.apply(*rows, all_biases, mask, draw_dropout(dropout))
    return result.flatten(2).to(queries.dtype)


def _heads(tensor: Tensor, *shape: int) -> Any:
    if tensor.shape != shape or (tensor.stride(-1) != 1 and shape[-1] > 1):
        raise ValueError(
            f"Attention needs a tensor of shape {list(shape)} with contiguous rows, not {list(tensor.shape)}."
        )
    return library.Heads(tensor.data_ptr(), DTYPES[tensor.dtype], *tensor.stride()[:3])


def _arguments(tensors: tuple[Tensor, ...], mask: Mask, dropout: Any) -> Any:
    queries, keys, values, position_keys, biases, output, log_sums = tensors
    (batch, heads, _, width), (largest, smallest) = queries.shape, mask.distance_range
    directions, distances = len(position_keys), largest - smallest + 1
    if batch % directions:
        raise ValueError(f"A batch of {batch} rows cannot have {directions} reading directions.")
    by_query, by_key = (batch, heads, mask.query_len, width), (batch, heads, mask.key_len, width)
    kernel_mask: KernelMask = mask.shared["native"]
    return library.AttentionArguments(
        _heads(queries, *by_query),
        _heads(keys, *by_key),
        _heads(values, *by_key),
        _heads(position_keys, directions, heads, distances, width),
        _heads(output.transpose(1, 2), *by_query),
        address(biases, torch.float32, 4, heads, width),
        *kernel_mask.addresses(mask, batch),
        address(log_sums, torch.float32, *by_query[:3]),
        *by_query[:3],
        mask.key_len,
        kernel_mask.key_penalties.shape[1],
        mask.segment_len,
        distances,
        directions,
        width,
        dropout,
    )


def _empty_heads(like: Tensor) -> Tensor:
    """Float32 [B, H, length, D], in the layout [B, length, H, D] of the projections."""
    return like.new_empty(like.transpose(1, 2).shape, dtype=torch.float32).transpose(1, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, ctx.mask, ctx.dropout = arguments
        queries = inputs[0]
        tensors = *inputs, queries.new_empty(queries.transpose(1, 2).shape), queries.new_empty(queries.shape[:3])
        library.call("attention_forward", _arguments(tensors, ctx.mask, ctx.dropout))
        ctx.save_for_backward(*tensors)
        return tensors[-2]  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        if torch.is_grad_enabled() or not can_read(gradient):  # For a second derivative, or a batch of gradients.
            return *_gradients_by_autograd(tensors[:5], ctx.mask, ctx.dropout, gradient), None, None
        queries, position_keys, biases = tensors[0], tensors[3], tensors[4]
        (batch, heads), directions = queries.shape[:2], len(position_keys)
        # The fewest groups of rows that keep all threads busy. A group lies within one reading direction.
        counts = [count for count in range(directions, batch + 1, directions) if batch % count == 0]
        groups = next((count for count in counts if count * heads >= 2 * torch.get_num_threads()), batch)
        by_row = [gradient.contiguous().transpose(1, 2), *map(_empty_heads, tensors[:3])]
        d_position_keys, d_biases = (
            biases.new_empty(groups, *position_keys.shape[1:]),
            biases.new_zeros(groups, *biases.shape),
        )
        arguments = library.GradientArguments(
            _arguments(tensors, ctx.mask, ctx.dropout),
            *(_heads(own, *like.shape) for own, like in zip(by_row, (queries, *tensors[:3]), strict=True)),
            d_position_keys.data_ptr(),
            d_biases.data_ptr(),
            groups,
        )
        library.call("attention_backward", arguments)
        if groups > directions:
            d_position_keys = d_position_keys.unflatten(0, (directions, -1)).sum(dim=1)
        return *by_row[1:], d_position_keys, d_biases.sum(dim=0), None, None


def _gradients_by_autograd(inputs: tuple[Tensor, ...], mask: Mask, dropout: Any, gradient: Tensor) -> list[Any]:
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        own = [tensor.float() if tensor.requires_grad else tensor.float().detach() for tensor in inputs]
        queries, keys, values, position_keys, (content, position, segment, difference) = own
        biases = Biases(content, position, segment, torch.stack([torch.zeros_like(difference), difference]))
        weights: Any = naive_attention(queries, keys, values, position_keys, biases, mask, 0.0)[1]
        output = ((weights * dropout_factors(weights.shape, dropout)) @ values).transpose(1, 2)
    wanted = [tensor for tensor in own if tensor.requires_grad]
    found = iter(torch.autograd.grad(output, wanted, gradient, create_graph=keeps_graph))
    return [next(found) if tensor.requires_grad else None for tensor in own]
