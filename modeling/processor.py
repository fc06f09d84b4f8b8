"""All that depends on the processor. Each function here falls back to the plain PyTorch call."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import module as torch_module

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_IS_AMD = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name", ""))
# PyTorch multiplies float32 matrices with MKL, which leaves an AMD processor's AVX-512 units idle and reads its
# memory slowly. oneDNN does neither. With AVX2 alone it wins only in inference.
ONEDNN_INFERENCE = _HAS_ONEDNN and _IS_AMD
ONEDNN_TRAINING = ONEDNN_INFERENCE and torch.backends.cpu.get_cpu_capability() == "AVX512"
MIN_ONEDNN_WEIGHTS = 2**17
"""Below this many weights, oneDNN's overhead per call outweighs its gain."""

CPU_BLOCK_SCORES, GPU_BLOCK_SCORES = 2**21, 2**27
"""Scores per block of queries: few enough for a CPU's last cache, and enough to fill a GPU."""
MIN_BLOCK, MAX_CPU_BLOCK = 32, 128
DROPOUT_LEVELS = 2**16


def is_tracing() -> bool:
    """Whether a graph is being recorded, so that nothing may be cached or depend on a tensor's values."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def queries_per_block(queries: Tensor, key_len: int) -> int:
    """The size of the equal blocks in which to take queries [B, H, Q, D]."""
    batch, heads, query_len, _ = queries.shape
    if queries.device.type == "cpu":
        size = min(MAX_CPU_BLOCK, CPU_BLOCK_SCORES // (batch * heads * key_len))
    else:
        size = GPU_BLOCK_SCORES // (batch * heads * key_len)
    blocks = max(1, round(query_len / max(size, MIN_BLOCK)))
    return max(1, -(-query_len // blocks))


def project(layer: nn.Module, inputs: Tensor, part: slice | None = None) -> Tensor:
    """`layer(inputs)[..., part]`. A bare `nn.Linear` takes a short cut; one that is adapted or hooked is called."""
    if not _is_bare_linear(layer):
        outputs: Tensor = layer(inputs)
        return outputs if part is None else outputs[..., part]
    assert isinstance(layer, nn.Linear)
    if part is None:
        return linear(inputs, layer.weight, layer.bias)
    return linear(inputs, layer.weight[part], None if layer.bias is None else layer.bias[part])


def project_parts(layer: nn.Module, inputs: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """Cut a layer's outputs into parts of the given sizes, and compute each part from its own inputs."""
    if not _is_bare_linear(layer):
        return [layer(rows).split(sizes, dim=-1)[part] for part, rows in enumerate(inputs)]
    assert isinstance(layer, nn.Linear)
    # One split joins the parts' gradients once, where each slice would fill a gradient of the whole size.
    return list(map(linear, inputs, layer.weight.split(sizes), layer.bias.split(sizes)))


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through the faster matrix library."""
    training = torch.is_grad_enabled()
    if (
        not is_tracing()
        and (ONEDNN_TRAINING if training else ONEDNN_INFERENCE)
        and torch.backends.mkldnn.enabled
        and weight.numel() >= MIN_ONEDNN_WEIGHTS
        and _is_plain_cpu_tensor(inputs)
        and _is_plain_cpu_tensor(weight)
        and inputs.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    ):
        outputs: Tensor = (_OneDnnLinear.apply if training else _onednn_linear)(inputs, weight, bias)
        return outputs
    return F.linear(inputs, weight, bias)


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


def _is_bare_linear(layer: nn.Module) -> bool:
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
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.numel() > 0
        and not torch._C._are_functorch_transforms_active()
    )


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
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            linear(grad, weight.T) if wants_inputs else None,
            linear(rows.T, inputs.reshape(-1, inputs.shape[-1]).T) if wants_weight else None,
            rows.sum(dim=0) if wants_bias else None,
        )
