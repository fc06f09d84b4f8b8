"""XLNet's attention projections are `nn.Linear` in memory, so that adapters and quantisers reach them.

On disk they stay the stock [C, H, D] tensors. integrations/internals.py has transformers convert them.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter

PROJECTIONS = ("q", "k", "v", "r", "o")
FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def to_linear(name: str, kernel: Tensor) -> Tensor:
    """[C, H, D] -> [H * D, C], or [C, H * D] for the output projection."""
    return (kernel.flatten(1) if name == "o" else kernel.flatten(1).T).contiguous()


def to_kernel(name: str, weight: Tensor, n_head: int) -> Tensor:
    """The inverse of `to_linear`."""
    return torch.unflatten(weight if name == "o" else weight.T, 1, (n_head, -1)).contiguous()


class FromStockTensor(ConversionOps):
    """`to_linear` as a step of `from_pretrained`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def convert(
        self, input_dict: dict[str, Any], source_patterns: list[str], target_patterns: list[str], **kwargs: object
    ) -> dict[str, Any]:
        ((kernel,),) = input_dict.values()
        return {target_patterns[0]: [to_linear(self.name, kernel)]}  # A quantiser that comes next expects a list.

    @classmethod
    def converters(cls) -> list[WeightConverter]:
        return [
            WeightConverter(rf"rel_attn.{name}(?![\w.])", f"rel_attn.{name}.weight", [cls(name)])
            for name in PROJECTIONS
        ]

    @classmethod
    def is_in(cls, converter: object) -> bool:
        return any(isinstance(step, cls) for step in getattr(converter, "operations", ()))


def to_stock_tensors(attentions: Mapping[str, nn.Module], state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict as it is saved, given its attention modules by name. A quantised projection has no stock form."""
    stock = dict(state_dict)
    for prefix, attention in attentions.items():
        for name in PROJECTIONS:
            key = f"{prefix}.{name}"
            if f"{key}.weight" in stock and stock[f"{key}.weight"].dtype in FLOAT_TYPES:
                stock[key] = to_kernel(name, stock.pop(f"{key}.weight"), vars(attention)["n_head"])
    return stock


def accept_stock_tensors(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *unused: object) -> None:
    """A hook for `load_state_dict`, which is how Trainer resumes and reloads its best model."""
    for name in PROJECTIONS:
        if prefix + name in state_dict:
            state_dict[f"{prefix}{name}.weight"] = to_linear(name, state_dict.pop(prefix + name))
