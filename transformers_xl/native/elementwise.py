"""Dropout, alone or fused with an activation. It stores no mask: the backward pass repeats the draws from the seed."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import GELUActivation, GELUTanh, NewGELUActivation

from . import library
from .library import ACTIVATIONS, address, can_read

_IN_PYTORCH: dict[str | None, Any] = {
    None: lambda inputs: inputs,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda inputs: F.gelu(inputs, approximate="tanh"),
}


def activation_name(module: nn.Module) -> str | None:
    """The key in `ACTIVATIONS` of the function that this module computes, if there is one."""
    if type(module) is nn.GELU:
        return "gelu" if module.approximate == "none" else "gelu_tanh"
    names = {nn.ReLU: "relu", GELUActivation: "gelu", GELUTanh: "gelu_tanh", NewGELUActivation: "gelu_tanh"}
    return names.get(type(module))


def draw_dropout(probability: float) -> Any:
    """The seed comes from PyTorch's generator, which gradient checkpointing and a resumed run restore."""
    return library.Dropout(probability, torch.randint(2**62, (1,), device="cpu").tolist()[0] if probability else 0)


def dropout_factors(shape: torch.Size, dropout: Any) -> Tensor:
    """What these draws multiply a tensor of `shape` with."""
    return _run(torch.ones(shape, dtype=torch.float32, device="cpu"), None, None, dropout)


def activate_and_drop(inputs: Tensor, probability: float, activation: nn.Module | None = None) -> Tensor | None:
    name = None if activation is None else activation_name(activation)
    is_covered = inputs.dtype == torch.float32 and inputs.dim() and inputs.numel() and probability < 1
    if not (is_covered and can_read(inputs)) or (activation is not None and name is None):
        return None
    result: Tensor = _ActivateAndDrop.apply(inputs.contiguous(), name, draw_dropout(probability))
    return result


def _run(inputs: Tensor, output_gradient: Tensor | None, activation: str | None, dropout: Any) -> Tensor:
    result, width = torch.empty_like(inputs), inputs.shape[-1]
    tensors = [address(tensor, torch.float32, *inputs.shape) for tensor in (inputs, output_gradient, result)]
    function = activation is not None, ACTIVATIONS[activation or "relu"]
    library.call(
        "elementwise", library.ElementwiseArguments(*tensors, inputs.numel() // width, width, *function, dropout)
    )
    return result


class _ActivateAndDrop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, activation: str | None, dropout: Any) -> Tensor:
        ctx.activation, ctx.dropout = activation, dropout
        if activation is not None:
            ctx.save_for_backward(inputs)
        return _run(inputs, None, activation, dropout)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled() or not can_read(gradient):  # For a second derivative, or a batch of gradients.
            gradient = gradient * dropout_factors(gradient.shape, ctx.dropout)
            if ctx.activation is not None:
                (inputs,), keeps_graph = ctx.saved_tensors, torch.is_grad_enabled()
                with torch.enable_grad():
                    activated = _IN_PYTORCH[ctx.activation](inputs)
                (gradient,) = torch.autograd.grad(activated, inputs, gradient, create_graph=keeps_graph)
            return gradient, None, None
        if ctx.activation is None:
            return _run(gradient.contiguous(), None, None, ctx.dropout), None, None
        return _run(ctx.saved_tensors[0].contiguous(), gradient.contiguous(), ctx.activation, ctx.dropout), None, None
