"""The attention core for `attn_implementation="triton"`, which hands its work to `attention_kernels`."""

import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .blocked import blocked_attention
from .masks import Mask
from .scores import Keys, biased, segment_step

MIN_QUERIES, MAX_HEAD_WIDTH = 2, 128
MIN_TILE = 16


def fused_attention(queries: Tensor, keys: Keys, mask: Mask, dropout: float) -> tuple[Tensor, Tensor | None]:
    """Attend from queries [B, H, Q, D]. Single or scattered queries fill no tile, and go to the blocked core."""
    if not (queries.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"):
        raise ValueError(f'attn_implementation="triton" needs a GPU, and the model is on {queries.device}.')
    suits = (
        mask.evenly_spaced
        and keys.zero_state is None
        and queries.shape[2] >= MIN_QUERIES
        and queries.shape[3] <= MAX_HEAD_WIDTH
    )
    if not suits or queries.dtype == torch.float64 or dropout >= 1 or torch.compiler.is_compiling():
        return blocked_attention(queries, keys, mask, dropout)
    steps = queries.new_zeros(queries.shape[:3]) if mask.segments is None else segment_step(queries, keys)[..., 0]
    by_key = (tensor.to(queries.dtype) for tensor in (keys.content, keys.values, keys.positions))
    inputs = biased(queries, keys.content_bias), biased(queries, keys.position_bias), steps.float(), *by_key
    launch = Launch.plan(queries, keys, mask, dropout)
    return _FusedAttention.apply(launch, *(tensor.contiguous() for tensor in inputs)), None  # type: ignore[no-untyped-call]


def _kernels() -> Any:
    """Imported on first use, since triton is optional. Remote code takes them from the package."""
    return import_module("transformers_xl.modeling.attention.kernels")


@dataclass(frozen=True)
class Launch:
    """The arguments that the three kernels share."""

    masks: tuple[Tensor, ...]
    sizes: tuple[int, ...]
    dropout: float
    constants: dict[str, int]

    @classmethod
    def plan(cls, queries: Tensor, keys: Keys, mask: Mask, dropout: float) -> "Launch":
        batch, heads, query_len, head_width = queries.shape
        device, reach = queries.device, mask.query_reach
        if reach is None and mask.reach is not None:
            reach = torch.full((batch, query_len + 1), mask.reach, device=device)
        seed = torch.randint(2**62, (1,), device=device) if dropout else None
        given = (mask.key_mask, mask.perm_mask, mask.segments, reach, seed)
        dtypes = (torch.int8, torch.int8, torch.int32, torch.int32, torch.int64)
        masks = tuple(
            torch.empty(1, dtype=dtype, device=device) if part is None else part.to(dtype).contiguous()
            for part, dtype in zip(given, dtypes, strict=True)
        )
        # In the order of the kernels' flags.
        optional = (reach, mask.key_mask, mask.perm_mask, mask.segments)
        features = (mask.causal, *(part is not None for part in optional), mask.sees_self, dropout > 0)
        width = max(MIN_TILE, 1 << (head_width - 1).bit_length())
        # A tile's keys, values and window must fit an A100's shared memory.
        block = 64 if width * queries.element_size() <= 128 else 32
        constants = {
            "FLAGS": sum(on << bit for bit, on in enumerate(features)),
            "D": head_width,
            "WIDTH": width,
            "BLOCK": block,
        }
        directions, _, distance_len, _ = keys.positions.shape
        farthest = mask.key_len if mask.reach is None else mask.reach
        sizes = heads, query_len, mask.key_len, distance_len, keys.far, batch // directions, farthest
        return cls(masks, sizes, dropout, constants)

    def run(self, kernel: Any, tiled: Tensor, inputs: tuple[Tensor, ...], *others: Any) -> None:
        """Start one program for each head and each tile of `tiled` [B, H, length, D]."""
        grid = tiled.shape[0] * tiled.shape[1], -(-tiled.shape[2] // self.constants["BLOCK"])
        with torch.cuda.device_of(tiled):
            kernel[grid](inputs, self.masks, self.sizes, self.dropout, *others, **self.constants, num_stages=2)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Launch, *inputs: Tensor) -> Tensor:
        forward_kernel = _kernels().forward_kernel

        output, log_sums = torch.empty_like(inputs[0]), torch.empty_like(inputs[2])
        launch.run(forward_kernel, output, inputs, output, log_sums)
        ctx.launch = launch
        ctx.save_for_backward(output, log_sums, *inputs)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        output, log_sums, *saved = ctx.saved_tensors
        inputs = tuple(saved)
        upstream = d_output.contiguous(), log_sums, (d_output.float() * output).sum(dim=-1).contiguous()
        # Every tile adds to the position keys' gradient, so that one is summed in float32.
        gradients = *map(torch.empty_like, inputs[:5]), torch.zeros_like(inputs[5], dtype=torch.float32)
        ctx.launch.run(_kernels().query_gradients_kernel, inputs[0], inputs, upstream, gradients)
        ctx.launch.run(_kernels().key_gradients_kernel, inputs[3], inputs, upstream, gradients)
        return None, *gradients[:5], gradients[5].to(inputs[5].dtype)
