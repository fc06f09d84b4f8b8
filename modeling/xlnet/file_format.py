"""XLNet's attention projections are `nn.Linear` in memory, so that adapters and quantisers reach them.

On disk they stay the stock [C, H, D] tensors. The conversion is attached to these classes and not registered with
transformers, whose registry goes by name and would apply it to the stock classes too.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter

PROJECTIONS = ("q", "k", "v", "r", "o")


def to_linear(name: str, kernel: Tensor) -> Tensor:
    """[C, H, D] -> [H * D, C], or [C, H * D] for the output projection."""
    return (kernel.flatten(1) if name == "o" else kernel.flatten(1).T).contiguous()


def to_kernel(name: str, weight: Tensor, n_head: int) -> Tensor:
    """The inverse of `to_linear`."""
    return torch.unflatten(weight if name == "o" else weight.T, 1, (n_head, -1)).contiguous()


class _Reshape(ConversionOps):
    def __init__(self, name: str, loading: bool) -> None:
        self.name, self.loading = name, loading

    def convert(
        self, input_dict: dict[str, Any], source_patterns: list[str], target_patterns: list[str], **kwargs: Any
    ) -> dict[str, Any]:
        (tensors,) = input_dict.values()
        tensor = tensors[0] if isinstance(tensors, list) else tensors
        if not self.loading:
            return {target_patterns[0]: to_kernel(self.name, tensor, kwargs["config"].n_head)}
        return {target_patterns[0]: to_linear(self.name, tensor)}

    @property
    def reverse_op(self) -> ConversionOps:
        return _Reshape(self.name, not self.loading)


def weight_converters() -> list[WeightConverter]:
    """For `from_pretrained` and, in reverse, `save_pretrained`."""
    return [
        WeightConverter(rf"rel_attn.{name}(?![\w.])", f"rel_attn.{name}.weight", [_Reshape(name, loading=True)])
        for name in PROJECTIONS
    ]


def accept_stock_tensors(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *unused: Any) -> None:
    """A hook for `load_state_dict`, which is how Trainer resumes and reloads its best model."""
    for name in PROJECTIONS:
        if prefix + name in state_dict:
            state_dict[f"{prefix}{name}.weight"] = to_linear(name, state_dict.pop(prefix + name))
