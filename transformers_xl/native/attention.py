"""Fused relative attention, forward and backward, in memory that is linear in length.

It computes in float32. With position keys in bfloat16, the forward pass may round its matmuls' operands to that.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from ..modeling.attention.masks import ALL, Mask
from ..modeling.attention.relative import Biases, naive_attention
from ..modeling.fast.blocked_attention import blocked_attention
from ..modeling.fast.fused_attention import KERNELS, Call, Kernel, fused_attention, needs_plain_operators
from . import library
from .elementwise import dropout_factors
from .library import DTYPES, FLOAT_DTYPES, address, can_read

KEY_ALIGNMENT = 16
"""The kernel reads whole vectors, and the widest has this many numbers."""
LONG_WORK = 2**26
"""With more scores than this for each thread, a kernel may take a second, and must let Ctrl-C through."""


def native_attention(
    queries: Tensor, keys: Tensor, values: Tensor, position_keys: Tensor, biases: Biases, mask: Mask, dropout: float
) -> Tensor | None:
    """The result of `naive_attention`, or None for an input that the kernel does not cover."""
    by_head = queries, keys, values, position_keys
    is_compiled = torch.compiler.is_compiling() and not needs_plain_operators()
    if not can_read(*by_head, biases.content, as_operator=is_compiled):
        return None
    # A graph cannot know whether any row starts from zero states, so its operator has to look.
    is_covered = (mask.zero_windows is None or is_compiled) and dropout < 1 and queries.numel() > 0
    has_float_ids = mask.segment_ids is not None and mask.segment_ids.is_floating_point()
    if not is_covered or has_float_ids or any(tensor.dtype == torch.float64 for tensor in by_head):
        return None
    if mask.segment_ids is None or biases.segment is None or biases.segment_keys is None:
        segment_terms = [torch.zeros_like(biases.content)] * 2
    else:
        segment_terms = [biases.segment, biases.segment_keys[1] - biases.segment_keys[0]]
    all_biases = torch.stack([bias.float() for bias in (biases.content, biases.position, *segment_terms)])
    floats = [tensor if tensor.dtype in FLOAT_DTYPES else tensor.float() for tensor in by_head]
    rows = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in floats]
    result: Tensor = fused_attention("cpu", [*rows, all_biases], mask, dropout)
    return result.flatten(2).to(queries.dtype)


def _mask_tensors(mask: Mask, batch: int) -> tuple[Any, ...]:
    """A rule for each query, and a few numbers for each key. `AttentionArguments` in csrc/ describes them."""
    key_len, extra = mask.key_len, -mask.key_len % KEY_ALIGNMENT
    slots = torch.arange(key_len + 1, device="cpu").expand(batch, -1)
    positions = slots if mask.position_ids is None else mask.position_ids
    key_positions = positions[:, :key_len].contiguous()
    own_slot = mask.at_queries(slots[:, mask.memory_len :], ALL)
    own_position = mask.at_queries(positions[:, mask.memory_len :], ALL)
    zeros = torch.zeros_like(own_slot)

    first_key, end_key = zeros, (own_slot + 1).clamp(max=key_len) if mask.causal else zeros + key_len
    window = mask.window if mask.query_windows is None else mask.at_queries(mask.query_windows, ALL)
    if window is not None:
        first_key = torch.searchsorted(key_positions, own_position - window).minimum(end_key)
    if mask.target_mask is not None:
        end_key = end_key.where(mask.target_mask, first_key)
    has_permutation_row = (own_slot < key_len) & (mask.perm_mask is not None)
    fields = [
        first_key,
        end_key,
        own_slot if mask.sees_self else zeros - 1,
        mask.distance_range[0] - own_position,
        zeros if mask.segment_ids is None else mask.at_queries(mask.segment_ids[:, mask.memory_len :], ALL).long(),
        (own_slot - mask.memory_len).where(has_permutation_row, -1),
    ]

    is_token = torch.ones_like(key_positions, dtype=torch.bool) if mask.key_mask is None else mask.key_mask
    after_the_keys = key_positions[:, -1:] + torch.arange(1, extra + 1, device="cpu")
    return (
        torch.stack(fields, dim=-1).int().contiguous(),
        F.pad(is_token, (0, extra)).float().log().contiguous(),
        torch.cat([key_positions, after_the_keys], dim=1).int(),
        None if mask.segment_ids is None else F.pad(mask.segment_ids, (0, extra)).int().contiguous(),
        None if mask.perm_mask is None else F.pad(mask.perm_mask, (mask.memory_len, extra)).contiguous(),
    )


def _heads(tensor: Tensor, *shape: int) -> Any:
    if tensor.shape != shape or (tensor.stride(-1) != 1 and shape[-1] > 1):
        raise ValueError(
            f"Attention needs a tensor of shape {list(shape)} with contiguous rows, not {list(tensor.shape)}."
        )
    return library.Heads(tensor.data_ptr(), DTYPES[tensor.dtype], *tensor.stride()[:3])


def _run(call: Call, *gradients: Any) -> None:
    """The forward pass, or the backward pass if it gets the other fields of `GradientArguments`."""
    (queries, keys, values, position_keys, biases), (output,), mask, dropout, seed = call
    if mask.zero_windows is not None and _sees_zero_states(mask):
        output.copy_(_in_pytorch(call._replace(inputs=[tensor.detach().float() for tensor in call.inputs])))
        return
    (batch, heads, _, width), (largest, smallest) = queries.shape, mask.distance_range
    directions, distances = len(position_keys), largest - smallest + 1
    if batch % directions:
        raise ValueError(f"A batch of {batch} rows cannot have {directions} reading directions.")
    if "native" not in mask.shared:
        mask.shared["native"] = _mask_tensors(mask, batch)
    rules, key_penalties, key_positions, key_segments, permutation = mask.shared["native"]
    by_query, by_key = (batch, heads, mask.query_len, width), (batch, heads, mask.key_len, width)
    padded_keys = mask.key_len + -mask.key_len % KEY_ALIGNMENT
    forward = library.AttentionArguments(
        _heads(queries, *by_query),
        _heads(keys, *by_key),
        _heads(values, *by_key),
        _heads(position_keys, directions, heads, distances, width),
        _heads(output.transpose(1, 2), *by_query),
        address(biases, torch.float32, 4, heads, width),
        address(rules, torch.int32, batch, mask.query_len, 6),
        address(key_penalties, torch.float32, batch, padded_keys),
        address(key_positions, torch.int32, batch, padded_keys),
        address(key_segments, torch.int32, batch, padded_keys),
        address(permutation, torch.bool, batch, mask.segment_len, padded_keys),
        *by_query[:3],
        *(mask.key_len, padded_keys, mask.segment_len, distances, directions, width),
        library.Dropout(dropout, 0 if seed is None else int(seed)),
    )
    arguments = library.GradientArguments(forward, *gradients)
    is_long = batch * heads * mask.query_len * mask.key_len > LONG_WORK * torch.get_num_threads()
    cancel = partial(setattr, arguments.forward, "is_cancelled", 1) if is_long else None
    library.call(*("attention_backward", arguments) if gradients else ("attention_forward", arguments.forward), cancel)


def _empty_outputs(inputs: Sequence[Tensor]) -> list[Tensor]:
    """[B, Q, H, D]"""
    return [inputs[0].new_empty(inputs[0].transpose(1, 2).shape)]


def _sees_zero_states(mask: Mask) -> bool:
    return mask.zero_windows is not None and bool((mask.zero_windows >= 0).any())


def _backward(call: Call, gradient: Tensor) -> Sequence[Tensor]:
    call = call._replace(inputs=[tensor.float() for tensor in call.inputs], outputs=[gradient.float().contiguous()])
    is_twice = torch.is_grad_enabled()
    if is_twice or not can_read(gradient) or _sees_zero_states(call.mask):  # A batch of gradients has no storage.
        with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False):  # Off in operators.
            own = [each if is_twice and each.requires_grad else each.detach().requires_grad_() for each in call.inputs]
            output = _in_pytorch(call._replace(inputs=own))
            return torch.autograd.grad(output, own, call.outputs, create_graph=is_twice, materialize_grads=True)
    queries, _, _, position_keys, biases = call.inputs
    (batch, heads), directions = queries.shape[:2], len(position_keys)
    # The fewest groups of rows that keep all threads busy. A group lies within one reading direction.
    counts = [count for count in range(directions, batch + 1, directions) if batch % count == 0]
    groups = next((count for count in counts if count * heads >= 2 * torch.get_num_threads()), batch)
    by_row = [_empty_outputs([like])[0].transpose(1, 2) for like in call.inputs[:3]]  # Laid out as the projections are.
    d_position_keys = biases.new_empty(groups, *position_keys.shape[1:])
    d_biases = biases.new_zeros(groups, *biases.shape)
    _run(call, *(_heads(own, *own.shape) for own in by_row), d_position_keys.data_ptr(), d_biases.data_ptr(), groups)
    if groups > directions:
        d_position_keys = d_position_keys.unflatten(0, (directions, -1)).sum(dim=1)
    return *by_row, d_position_keys, d_biases.sum(dim=0)


@torch.enable_grad()
def _in_pytorch(call: Call) -> Tensor:
    """[B, Q, H, D] for what the kernel lacks. The same seed gives the same dropout."""
    (queries, keys, values, position_keys, (content, position, segment, difference)), _, mask, dropout, seed = call
    biases = Biases(content, position, segment, torch.stack([torch.zeros_like(difference), difference]))
    number = 0 if seed is None else int(seed)
    if not _sees_zero_states(mask):  # The kernel ran the forward pass.
        weights: Any = naive_attention(queries, keys, values, position_keys, biases, mask, 0.0)[1]
        return cast(
            Tensor, (weights * dropout_factors(weights.shape, library.Dropout(dropout, number))) @ values
        ).transpose(1, 2)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(number)
        result = blocked_attention(queries, keys, values, position_keys, biases, mask, dropout)[0]
    return torch.unflatten(result, 2, content.shape)


KERNELS["cpu"] = Kernel(_empty_outputs, _run, _backward)
