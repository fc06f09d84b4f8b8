"""All that depends on the processor. Each function here falls back to the plain PyTorch call."""

import math
import mmap
from contextlib import suppress
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import module as torch_module

from .tracing import is_jit_tracing, is_tracing

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_IS_AMD = "AMD" in str(getattr(torch.cpu, "get_capabilities", dict[str, str])().get("cpu_name"))
# PyTorch multiplies float32 matrices with MKL, which leaves an AMD processor's AVX-512 units idle and reads its
# memory slowly. oneDNN does neither. With AVX2 alone it loses on the transposed products of the backward pass.
ONEDNN_FORWARD = _HAS_ONEDNN and _IS_AMD
ONEDNN_BACKWARD = ONEDNN_FORWARD and torch.backends.cpu.get_cpu_capability() == "AVX512"
LARGE_WEIGHT = 2**17
"""Below this many weights, the overhead of a special product outweighs its gain."""
FEW_ROWS = 16
"""Up to this many rows of inputs, a product only waits for memory."""
STRIPS, WIDE_INPUT = 64, 512
"""From this width on, MKL reads a strip of weights faster as the right operand than as the left."""

CPU_BLOCK_SCORES, GPU_BLOCK_SCORES = 2**21, 2**27
"""Scores per block of queries: few enough for a CPU's last cache, and enough to fill a GPU."""
MIN_BLOCK, CPU_BLOCK = 32, 128
DECODING_QUERIES, MANY_KEY_ENTRIES = 2, 2**18
LARGE_BUFFER_BYTES = 2**22
DROPOUT_LEVELS = 2**16


def block_shape(queries: Tensor, key_len: int) -> tuple[int, int]:
    """How many heads and how many queries of [B, H, Q, D] to take at a time."""
    batch, heads, query_len, _ = queries.shape
    rows = (CPU_BLOCK_SCORES if queries.is_cpu else GPU_BLOCK_SCORES) // (batch * key_len)
    if not queries.is_cpu:
        return heads, _even_size(query_len, max(MIN_BLOCK, rows // heads))
    if torch.is_grad_enabled():  # Autograd would keep a copy of the keys for each block of a group of heads.
        return heads, _even_size(query_len, max(MIN_BLOCK, min(CPU_BLOCK, rows // heads)))
    # Tall blocks of few heads multiply faster than flat ones, but score as many spare distances as they are tall.
    size = _even_size(query_len, max(MIN_BLOCK, min(2 * CPU_BLOCK if key_len >= 8 * CPU_BLOCK else CPU_BLOCK, rows)))
    return _even_size(heads, max(1, rows // size)), size


def _even_size(total: int, size: int) -> int:
    """The size near `size` that cuts `total` into equal parts."""
    return max(1, -(-total // max(1, round(total / size))))


def prefers_fused_attention(queries: Tensor, keys: Tensor, dropout: float) -> bool:
    """Whether PyTorch's attention kernel beats two products and a softmax, for [B, H, Q, D] and [B, H, K, D]."""
    if not queries.is_cpu:
        return True
    if is_jit_tracing():  # `torch.jit.trace` checks its graph against one that it records without gradients.
        return False
    if dropout or torch.is_grad_enabled():  # It cannot differentiate its mask here, and its fallback has slow dropout.
        return False
    # A decoding step only waits for a long memory's keys, which the products read faster on AMD.
    return not _IS_AMD or is_tracing() or queries.shape[2] > DECODING_QUERIES or keys.numel() < MANY_KEY_ENTRIES


def laid_out_to_be_kept(position_keys: Tensor) -> Tensor:
    """[G, H, R, D] in the layout that a single query reads fastest, which on a CPU has the distances innermost."""
    return position_keys.mT.contiguous().mT if position_keys.is_cpu else position_keys.contiguous()


def empty_to_be_kept(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`like.new_empty(shape)`. On Linux a large one has its own pages, since malloc would keep them after it."""
    size = math.prod(shape) * like.element_size()
    if size < LARGE_BUFFER_BYTES or not (_is_plain_cpu_tensor(like) and hasattr(mmap, "MADV_HUGEPAGE")):
        return like.new_empty(shape)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # A kernel may lack huge pages, which only make the first write faster.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)


def project(layer: nn.Module, inputs: Tensor, part: slice | None = None) -> Tensor:
    """`layer(inputs)[..., part]`. A bare `nn.Linear` takes a short cut; one that is adapted or hooked is called."""
    if not is_bare_linear(layer):
        outputs: Tensor = layer(inputs)
        return outputs if part is None else outputs[..., part]
    assert isinstance(layer, nn.Linear)
    if part is None:
        return linear(inputs, layer.weight, layer.bias)
    return linear(inputs, layer.weight[part], None if layer.bias is None else layer.bias[part])


def project_parts(layer: nn.Module, inputs: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """Cut a layer's outputs into parts of the given sizes, and compute each part from its own inputs."""
    if not is_bare_linear(layer):
        return [layer(rows).split(sizes, dim=-1)[part] for part, rows in enumerate(inputs)]
    assert isinstance(layer, nn.Linear)
    if torch.is_grad_enabled() and all(_is_large_float32_product(rows, layer.weight) for rows in inputs):
        return list(_LinearParts.apply(sizes, layer.weight, layer.bias, *inputs))
    # One split joins the parts' gradients once, where each slice would fill a gradient of the whole size.
    return list(map(linear, inputs, layer.weight.split(sizes), layer.bias.split(sizes)))


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through the faster matrix library."""
    suits_onednn = ONEDNN_FORWARD and _is_large_float32_product(inputs, weight) and torch.backends.mkldnn.enabled
    if not (suits_onednn and inputs.numel()):  # oneDNN refuses an empty matrix.
        return F.linear(inputs, weight, bias)
    if torch.is_grad_enabled():
        return cast(Tensor, _OneDnnLinear.apply(inputs, weight, bias))
    if inputs.numel() <= FEW_ROWS * inputs.shape[-1] and weight.is_contiguous():
        return _linear_of_few_rows(inputs, weight, bias)
    return _onednn_linear(inputs, weight, bias)


def drop(inputs: Tensor, probability: float) -> Tensor:
    """Dropout. A CPU spends most of `F.dropout` drawing one number per element, so this cuts each draw in four."""
    dropped = round(probability * DROPOUT_LEVELS)
    if is_tracing() or not 0 < dropped < DROPOUT_LEVELS or not _is_plain_cpu_tensor(inputs):
        return F.dropout(inputs, probability) if probability else inputs
    draws = torch.empty(-(-inputs.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    levels = draws.view(torch.int16)[: inputs.numel()].view(inputs.shape)
    # Clamping to two neighbouring levels compares without a boolean tensor, whose kernels are not vectorised.
    last_dropped = dropped - DROPOUT_LEVELS // 2 - 1
    kept = levels.clamp_(last_dropped, last_dropped + 1).sub_(last_dropped).to(inputs.dtype)
    return inputs * kept.mul_(DROPOUT_LEVELS / (DROPOUT_LEVELS - dropped))


class Dropout(nn.Dropout):
    """`nn.Dropout` through `drop`."""

    def forward(self, input: Tensor) -> Tensor:
        return drop(input, self.p) if self.training else input


def is_bare_linear(layer: nn.Module) -> bool:
    """Whether calling it is a product with its weight, and nothing more."""
    return type(layer) is nn.Linear and not (
        "forward" in vars(layer)  # accelerate's offloading replaces it
        or type(layer.weight) is not nn.Parameter
        or layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or torch_module._has_any_global_hook()
    )


def _is_plain_cpu_tensor(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and not torch._C._are_functorch_transforms_active()


def _is_large_float32_product(inputs: Tensor, weight: Tensor) -> bool:
    return (
        not is_tracing()
        and weight.numel() >= LARGE_WEIGHT
        and _is_plain_cpu_tensor(inputs)
        and _is_plain_cpu_tensor(weight)
        and inputs.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # The public way in, Tensor.to_mkldnn(), copies the inputs and the outputs.
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


def _linear_of_few_rows(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Both libraries would first copy the weights into their own layout. Here threads read strips of them in place."""
    outputs, width = weight.shape
    count = math.gcd(outputs, STRIPS)
    strips, rows = weight.view(count, -1, width), inputs.reshape(-1, width).expand(count, -1, -1)
    products = torch.bmm(rows, strips.mT).mT if width >= WIDE_INPUT else torch.bmm(strips, rows.mT)
    if inputs.numel() > width:
        products = products.permute(2, 0, 1).contiguous()
    products = products.view(*inputs.shape[:-1], outputs)
    return products if bias is None else products.add_(bias)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        wants_inputs, wants_weight, wants_bias = ctx.needs_input_grad
        rows, product = _rows(grad), linear if ONEDNN_BACKWARD else F.linear
        return (
            product(grad, weight.T) if wants_inputs else None,
            product(rows.T, _rows(inputs).T) if wants_weight else None,
            rows.sum(dim=0) if wants_bias else None,
        )


class _LinearParts(torch.autograd.Function):
    """Writes each part's gradient straight into the whole: a vocabulary's fresh pages cost more than its product."""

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
