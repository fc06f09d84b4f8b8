"""Dropout that stores no mask, because the backward pass repeats its draws. And activations that work in place."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation, GELUTanh, NewGELUActivation

from . import library
from .library import ACTIVATIONS, DTYPES, FLOAT_DTYPES, address, can_read


def activation_number(module: nn.Module) -> int | None:
    """The kernels' number for the function that this module computes, if they have it."""
    if type(module) is nn.GELU:
        return ACTIVATIONS["gelu" if module.approximate == "none" else "gelu_tanh"]
    names = {nn.ReLU: "relu", GELUActivation: "gelu", GELUTanh: "gelu_tanh", NewGELUActivation: "gelu_tanh"}
    return ACTIVATIONS.get(names.get(type(module), ""))


def activate_in_place(activation: nn.Module, inputs: Tensor) -> Tensor | None:
    number = activation_number(activation)
    is_covered = inputs.dtype in FLOAT_DTYPES and can_read(inputs) and inputs.is_contiguous()
    if number is None or inputs.requires_grad or not is_covered:
        return None
    library.call(
        "activate", library.ActivationArguments(inputs.data_ptr(), DTYPES[inputs.dtype], inputs.numel(), number)
    )
    return inputs


def draw_dropout(probability: float) -> Any:
    """The seed comes from PyTorch's generator, which gradient checkpointing and a resumed run restore."""
    return library.Dropout(probability, torch.randint(2**62, (1,), device="cpu").tolist()[0])


def dropout_factors(shape: torch.Size, dropout: Any) -> Tensor:
    """What these draws multiply a tensor of `shape` with."""
    factors: Tensor = _Dropout.apply(torch.ones(shape, dtype=torch.float32, device="cpu"), dropout)
    return factors


def native_dropout(inputs: Tensor, probability: float) -> Tensor | None:
    is_covered = inputs.dtype == torch.float32 and inputs.dim() > 0 and inputs.numel() > 0 and can_read(inputs)
    return _Dropout.apply(inputs, draw_dropout(probability)) if probability < 1 and is_covered else None


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, dropout: Any) -> Tensor:
        ctx.dropout, dense, width = dropout, inputs.contiguous(), inputs.shape[-1]
        output = dense.new_empty(dense.shape)
        tensors = [address(tensor, torch.float32, *inputs.shape) for tensor in (dense, output)]
        library.call("drop", library.DropoutArguments(*tensors, inputs.numel() // width, width, dropout))
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if can_read(gradient):
            return _Dropout.apply(gradient, ctx.dropout), None
        return gradient * dropout_factors(gradient.shape, ctx.dropout), None  # A batch of gradients has no storage.
