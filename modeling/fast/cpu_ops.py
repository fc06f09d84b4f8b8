"""Faster forms of a matmul and of dropout for CPUs. Each function falls back to the plain PyTorch call."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..checks import is_tracing
from .extensions import Extensions
from .large_table import MIN_WEIGHTS
from .layer_kinds import is_bare

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_IS_AMD = "AMD" in str(getattr(torch.cpu, "get_capabilities", dict[str, str])().get("cpu_name"))
# PyTorch multiplies float32 matrices with MKL, which leaves an AMD processor's AVX-512 units idle and reads its
# memory slowly. oneDNN does neither. With AVX2 alone it loses on transposed weights, unless the tokens are few.
USES_ONEDNN = _HAS_ONEDNN and _IS_AMD
USES_ONEDNN_TRANSPOSED = USES_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"
FEW_TOKENS = 256
LARGE_WEIGHT, LARGE_PRODUCT = 2**17, 2**23
"""With fewer weights, a special matmul costs more than it gains, unless oneDNN has this many multiplications to do."""
DROPOUT_LEVELS = 2**16


class FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class FastDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return drop(input, self.p) if self.training else input


def _is_plain(layer: nn.Module) -> bool:
    return type(layer) in (nn.Linear, FastLinear) and is_bare(layer)


def all_outputs(layer: Any, inputs: Tensor) -> Tensor:
    """`layer(inputs)`, through `linear` if it is a plain linear layer."""
    return linear(inputs, layer.weight, layer.bias) if _is_plain(layer) else layer(inputs)


def linear_in_parts(layer: nn.Linear, inputs: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """Cut a layer's outputs into parts of the given sizes, and compute each part from its own inputs."""
    can_be_cut = _is_plain(layer) and layer.bias is not None
    # One matmul serves one row best. The parts of many rows would be strided, and so be copied later.
    if all(rows is inputs[0] for rows in inputs) and (not can_be_cut or inputs[0].numel() == layer.in_features):
        return list(all_outputs(layer, inputs[0]).split_with_sizes(sizes, dim=-1))
    if not can_be_cut:
        return [layer(rows).split(sizes, dim=-1)[part] for part, rows in enumerate(inputs)]
    is_large_table = torch.is_grad_enabled() and layer.weight.numel() >= MIN_WEIGHTS
    if is_large_table and all(_is_large_matmul(rows, layer.weight) for rows in inputs):
        return list(_LinearParts.apply(sizes, layer.weight, layer.bias, *inputs))
    # One split joins the parts' gradients once, where each slice would fill a gradient of the whole size.
    return list(map(linear, inputs, layer.weight.split(sizes), layer.bias.split(sizes)))


def last_outputs(layer: nn.Linear, inputs: Tensor, parts: int, count: int) -> Sequence[Tensor]:
    """The last `count` of the equal `parts` of a layer's outputs. Only a plain linear layer can skip the others."""
    if _is_plain(layer) and layer.bias is None:
        return linear(inputs, layer.weight[layer.out_features // parts * (parts - count) :]).chunk(count, dim=-1)
    return cast(Tensor, layer(inputs)).chunk(parts, dim=-1)[-count:]


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through the faster matrix library."""
    if not (_is_large_matmul(inputs, weight) and _is_dense(inputs, weight, bias)):
        return F.linear(inputs, weight, bias)
    if not torch.is_grad_enabled() and (outputs := Extensions.linear(inputs, weight, bias)) is not None:
        return cast(Tensor, outputs)
    suits_avx2 = weight.is_contiguous() or inputs.numel() <= FEW_TOKENS * weight.shape[1]
    uses_onednn = (USES_ONEDNN if suits_avx2 else USES_ONEDNN_TRANSPOSED) and torch.backends.mkldnn.enabled
    if not uses_onednn or torch.is_autocast_enabled("cpu"):
        return F.linear(inputs, weight, bias)
    if torch.is_grad_enabled():
        return cast(Tensor, _OneDnnLinear.apply(inputs, weight, bias))
    return _onednn_linear(inputs, weight, bias)


def drop(inputs: Tensor, probability: float) -> Tensor:
    """Dropout. A CPU spends most of `F.dropout` drawing one number per element, so this cuts each draw in four."""
    if probability and (outputs := Extensions.dropout(inputs, probability)) is not None:
        return cast(Tensor, outputs)
    dropped = round(probability * DROPOUT_LEVELS)
    if is_tracing() or not 0 < dropped < DROPOUT_LEVELS or not _is_plain_cpu_tensor(inputs):
        return F.dropout(inputs, probability) if probability else inputs
    draws = torch.empty(-(-inputs.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    levels = draws.view(torch.int16)[: inputs.numel()].view(inputs.shape)
    # Clamping to two neighbouring levels compares without a boolean tensor, whose kernels are not vectorised.
    last_dropped = dropped - DROPOUT_LEVELS // 2 - 1
    kept = levels.clamp_(last_dropped, last_dropped + 1).sub_(last_dropped).to(inputs.dtype)
    return inputs * kept.mul_(DROPOUT_LEVELS / (DROPOUT_LEVELS - dropped))


def _is_plain_cpu_tensor(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu


def is_large(inputs: Tensor, outputs: int) -> bool:
    """Whether a special matmul can pay, from `inputs` [..., C] to this many outputs."""
    is_large_product = USES_ONEDNN_TRANSPOSED and inputs.numel() * outputs >= LARGE_PRODUCT
    return is_large_product or inputs.shape[-1] * outputs >= LARGE_WEIGHT


def _is_large_matmul(inputs: Tensor, weight: Tensor) -> bool:
    """With float32 weights, and either in float32 or as inference under bfloat16 autocast."""
    is_autocast = torch.is_autocast_enabled("cpu")
    if is_tracing() or (is_autocast and (torch.is_grad_enabled() or torch.get_autocast_dtype("cpu") != torch.bfloat16)):
        return False
    return (
        is_large(inputs, len(weight))
        and _is_plain_cpu_tensor(inputs)
        and _is_plain_cpu_tensor(weight)
        and weight.dtype == torch.float32
        and inputs.dtype in (torch.float32, torch.bfloat16 if is_autocast else torch.float32)
    )


def _is_dense(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """oneDNN refuses an empty matrix, is 40 times as slow on a weight with gaps, and ignores a bias's stride."""
    has_dense_bias = bias is None or (bias.dtype, bias.shape, bias.stride()) == (weight.dtype, weight.shape[:1], (1,))
    return inputs.numel() > 0 and (weight.is_contiguous() or weight.t().is_contiguous()) and has_dense_bias


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # The public way in, Tensor.to_mkldnn(), copies the inputs and the outputs.
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        wants_inputs, wants_weight, wants_bias = ctx.needs_input_grad
        rows = _rows(grad)
        return (
            linear(grad, weight.T) if wants_inputs else None,
            linear(rows.T, _rows(inputs).T) if wants_weight else None,
            rows.sum(dim=0) if wants_bias else None,
        )


class _LinearParts(torch.autograd.Function):
    """Writes each part's gradient straight into the whole: allocating a second one costs more than the matmul."""

    @staticmethod
    def forward(ctx: Any, sizes: list[int], weight: Tensor, bias: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.sizes = sizes
        ctx.save_for_backward(weight, *inputs)
        return tuple(map(linear, inputs, weight.split(sizes), bias.split(sizes)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, *inputs = ctx.saved_tensors
        d_weight = None
        if ctx.needs_input_grad[1]:
            d_weight, start = torch.empty_like(weight), 0
            for size, grad, rows in zip(ctx.sizes, grads, inputs, strict=True):
                d_weight.narrow(0, start, size).addmm_(_rows(grad).T, _rows(rows), beta=0)
                start += size
        d_bias = torch.cat([_rows(grad).sum(dim=0) for grad in grads])
        return None, d_weight, d_bias, *map(torch.matmul, grads, weight.split(ctx.sizes))
