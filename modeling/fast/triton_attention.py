"""Attention through the kernels of `triton_kernels.py`."""

import os
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..attention.masks import Mask
from ..attention.relative import Biases
from .blocked_attention import blocked_attention
from .fused_attention import KERNELS, Call, Kernel, constant, fused_attention, needs_plain_operators

MIN_QUERIES, MIN_WIDTH, MAX_WIDTH = 2, 16, 128
SMALLEST_SHARED_MEMORY, HOPPER_SHARED_MEMORY = 99 * 1024, 227 * 1024
"""Of the L4, A10 and RTX cards, which is the least since Ampere, and of the H100."""
WINNING_QUERIES, WINNING_WIDTH = 2048, 64
"""On an H200, with heads of this width, the kernel ties with the blocked attention at 512 queries and wins at 4,096."""
PROGRAMS = ("forward_kernel", "query_gradients_kernel", "key_gradients_kernel")


class Tile(NamedTuple):
    """How many queries and keys a program takes at a time, and Triton's options for it."""

    size: int
    warps: int
    stages: int


def choose_tiles(row_bytes: int, shared_memory: int) -> tuple[Tile, ...]:
    """A tile for each kernel, for heads of `row_bytes` on a card with this much memory."""
    if row_bytes > 128:
        return (Tile(32, 8, 1) if row_bytes <= 256 else Tile(16, 4, 1),) * 3
    narrow = Tile(32, 4, 2)
    return Tile(64, 4, 2) if shared_memory >= HOPPER_SHARED_MEMORY else narrow, narrow, narrow


def triton_attention(
    queries: Tensor, keys: Tensor, values: Tensor, position_keys: Tensor, biases: Biases, mask: Mask, dropout: float
) -> tuple[Tensor, None]:
    """What `naive_attention` computes. An input that the kernels do not cover goes to the blocked attention."""
    if not (queries.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"):
        raise ValueError(f'attn_implementation="triton" needs a GPU, and the model is on {queries.device}.')
    is_covered = mask.is_evenly_spaced and mask.zero_windows is None and queries.dtype != torch.float64 and dropout < 1
    fits_tiles = queries.shape[3] <= MAX_WIDTH and shared_memory(queries.device) >= SMALLEST_SHARED_MEMORY
    if needs_plain_operators() or not (is_covered and fits_tiles and queries.shape[2] >= MIN_QUERIES):
        return blocked_attention(queries, keys, values, position_keys, biases, mask, dropout)
    steps = queries.new_zeros(queries.shape[:3]) if mask.segment_ids is None else _segment_step(queries, biases)
    by_key = (tensor.to(queries.dtype) for tensor in (keys, values, position_keys))
    inputs = _biased(queries, biases.content), _biased(queries, biases.position), steps.float(), *by_key
    heads = fused_attention("triton", [tensor.contiguous() for tensor in inputs], mask, dropout)
    return heads.transpose(1, 2).flatten(2), None


def _biased(queries: Tensor, bias: Tensor) -> Tensor:
    """(q + bias) / sqrt(D), for queries [B, H, Q, D] and a bias [H, D], in one pass over the queries."""
    scale = int(queries.shape[-1]) ** -0.5
    return torch.add(bias.unsqueeze(1).to(queries) * scale, queries, alpha=scale)


def _segment_step(queries: Tensor, biases: Biases) -> Tensor:
    """[B, H, Q] how much more another segment scores than the query's own. Softmax ignores the rest of that term."""
    assert biases.segment is not None and biases.segment_keys is not None
    difference = (biases.segment_keys[1] - biases.segment_keys[0])[:, None].to(queries.dtype)
    return (_biased(queries, biases.segment) * difference).sum(dim=-1, dtype=queries.dtype)


def triton_attention_if_faster(queries: Tensor, *others: Any) -> Tensor | None:
    """Only for queries [B, H, Q, D] of the kind on which the kernel was measured to beat the blocked attention."""
    wins = (
        queries.element_size() == 2
        and type(queries) is Tensor
        and _is_hopper(queries.device)
        and not needs_plain_operators()
        and queries.shape[3] == WINNING_WIDTH
        and queries.shape[2] >= WINNING_QUERIES
        and not torch.are_deterministic_algorithms_enabled()  # Its backward pass adds in no fixed order.
        and _triton_starts()
    )
    return triton_attention(queries, *others)[0] if wins else None


@constant
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9


@constant
def _triton_starts() -> bool:
    """It needs a C compiler and Python's headers, which many images lack."""
    try:
        _kernels().triton.runtime.driver.active.get_current_target()
    except Exception:
        return False
    return True


def _kernels() -> ModuleType:
    """Imported on first use, since triton is optional."""
    return import_module("transformers_xl.modeling.fast.triton_kernels")


@constant
def shared_memory(device: torch.device) -> int:
    """The bytes that one program may use."""
    if device.type != "cuda":
        return HOPPER_SHARED_MEMORY  # The interpreter has no limit.
    return int(getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", 0))


class Launch(NamedTuple):
    """The arguments that the three kernels share."""

    masks: tuple[Tensor, ...]
    sizes: tuple[int, ...]
    dropout: float
    constants: dict[str, int]
    tiles: tuple[Tile, ...]

    @classmethod
    def plan(cls, call: Call) -> "Launch":
        (queries, *_, position_keys), _, mask, dropout, seed = call
        batch, heads, query_len, head_width = queries.shape
        width = max(MIN_WIDTH, 1 << (head_width - 1).bit_length())
        tiles = choose_tiles(width * queries.element_size(), shared_memory(queries.device))
        if "kernels" not in mask.shared:
            mask.shared["kernels"] = _mask_arguments(mask, batch)
        masks, features = mask.shared["kernels"]
        masks = *masks, masks[-1] if seed is None else seed
        flags = sum(on << bit for bit, on in enumerate((*features, dropout > 0)))
        directions, _, distance_len, _ = position_keys.shape
        farthest = mask.key_len if mask.window is None else mask.window
        sizes = heads, query_len, mask.key_len, distance_len, mask.distance_range[0], batch // directions, farthest
        return cls(masks, sizes, dropout, {"FLAGS": flags, "D": head_width, "WIDTH": width}, tiles)

    def run(self, kernel: int, tiled: Tensor, inputs: tuple[Tensor, ...], *others: object) -> None:
        """Start one of `PROGRAMS`, with a program for each head and each tile of `tiled` [B, H, length, D]."""
        size, warps, stages = self.tiles[kernel]
        grid = tiled.shape[0] * tiled.shape[1], -(-tiled.shape[2] // size)
        options = {"BLOCK": size, "num_warps": warps, "num_stages": stages, **self.constants}
        with torch.cuda.device_of(tiled):
            getattr(_kernels(), PROGRAMS[kernel])[grid](
                inputs, self.masks, self.sizes, self.dropout, *others, **options
            )


def _mask_arguments(mask: Mask, batch: int) -> tuple[tuple[Tensor, ...], tuple[bool, ...]]:
    """The kernels' masks, with a stand-in for each that is unset, and their flags up to that of dropout."""
    windows = mask.query_windows
    if windows is None and mask.window is not None:
        windows = torch.full((batch, mask.segment_len + 1), mask.window, device=mask.device)
    given = (mask.key_mask, mask.perm_mask, mask.segment_ids, windows)
    tensors = tuple(
        torch.empty(1, dtype=dtype, device=mask.device) if part is None else part.to(dtype).contiguous()
        for part, dtype in zip(given, (torch.int8, torch.int8, torch.int32, torch.int32), strict=True)
    )
    return tensors, (mask.causal, *(part is not None for part in (windows, *given[:3])), mask.sees_self)


def _empty_outputs(inputs: Sequence[Tensor]) -> list[Tensor]:
    """The heads' results, and the log of each softmax's sum."""
    return [like.new_empty(like.shape) for like in (inputs[0], inputs[2])]


def _forward(call: Call) -> None:
    Launch.plan(call).run(0, call.inputs[0], tuple(call.inputs), *call.outputs)


@torch.autograd.function.once_differentiable
def _backward(call: Call, d_output: Tensor) -> tuple[Tensor, ...]:
    (output, log_sums), inputs, launch = call.outputs, tuple(call.inputs), Launch.plan(call)
    upstream = d_output.contiguous(), log_sums, (d_output.float() * output).sum(dim=-1).contiguous()
    # Every tile adds to the position keys' gradient, so that one is summed in float32.
    gradients = *map(torch.empty_like, inputs[:5]), torch.zeros_like(inputs[5], dtype=torch.float32)
    launch.run(1, inputs[0], inputs, upstream, gradients)
    launch.run(2, inputs[3], inputs, upstream, gradients)
    return gradients


KERNELS["triton"] = Kernel(_empty_outputs, _forward, _backward)
