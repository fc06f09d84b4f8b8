"""XLNet's attention projections `q`, `k`, `v`, `o` and `r` are transformers' own [C, H, D] parameters.

Adapters and quantizers can only replace modules. For them, a projection becomes an `nn.Linear` with the same numbers.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

PROJECTIONS = ("q", "k", "v", "r", "o")


def to_linear(name: str, kernel: Tensor) -> Tensor:
    """A view of [C, H, D] as the weight of a linear layer: [H * D, C], or [C, H * D] for the output projection."""
    return kernel.flatten(1) if name == "o" else kernel.flatten(1).T


def to_kernel(name: str, weight: Tensor, n_head: int) -> Tensor:
    """The inverse of `to_linear`."""
    return torch.unflatten(weight if name == "o" else weight.T, 1, (n_head, -1)).contiguous()


def use_linear_layers(attention: nn.Module, names: Iterable[str] = PROJECTIONS) -> None:
    """Turn these projections into `nn.Linear`, unless they are modules already."""
    for name in names:
        if isinstance(kernel := getattr(attention, name), nn.Parameter):
            weight = to_linear(name, kernel.detach()).contiguous()
            layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta").train(attention.training)
            layer.weight = nn.Parameter(weight, kernel.requires_grad)
            delattr(attention, name)
            setattr(attention, name, layer)


def use_parameters(attention: Any) -> None:
    """Undo `use_linear_layers` for each projection that is a plain `nn.Linear` again."""
    for name in PROJECTIONS:
        if type(layer := getattr(attention, name)) is nn.Linear and layer.bias is None:
            kernel = to_kernel(name, layer.weight.detach(), attention.n_head)
            setattr(attention, name, nn.Parameter(kernel, layer.weight.requires_grad))
    # An optimizer's saved state is matched by position, so the parameters must be in transformers' order.
    for name in ("q", "k", "v", "o", "r", "r_r_bias", "r_s_bias", "r_w_bias", "seg_embed"):
        if name in attention._parameters:
            attention._parameters[name] = attention._parameters.pop(name)


def to_form_of_parameters(
    n_head: int, state_dict: dict[str, Tensor], prefix: str, names: Iterable[str] = PROJECTIONS
) -> None:
    """Replace the linear weights of one attention module in a state dict."""
    for name in names:
        if f"{prefix}{name}.weight" in state_dict:
            state_dict[prefix + name] = to_kernel(name, state_dict.pop(f"{prefix}{name}.weight"), n_head)


def accept_either_form(attention: Any, state_dict: dict[str, Tensor], prefix: str, *unused: object) -> None:
    """A hook for `load_state_dict`. State dicts of formats 1 and 2 have the weights of linear layers."""
    for name in PROJECTIONS:
        if isinstance(getattr(attention, name), Tensor):
            to_form_of_parameters(attention.n_head, state_dict, prefix, [name])
        elif prefix + name in state_dict:
            state_dict[f"{prefix}{name}.weight"] = to_linear(name, state_dict.pop(prefix + name)).contiguous()
