"""Telling whether cached projections still match the weights that made them."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
"""The attributes by which PEFT changes a layer's output without touching a tensor."""
MAX_SAMPLE = 1024


@dataclass(frozen=True, eq=False)
class WeightStamp:
    """The state of some modules: their identity, adapter switches, tensor versions and a sample of their values.

    The sample catches what versions miss, namely writes through `.data` and fused optimizers. It runs along each
    matrix's diagonal, so an edit of a whole row or column shows. An edit of single elements through `.data` may not.
    """

    facts: tuple[object, ...]
    sample: Tensor

    @classmethod
    def of(cls, roots: Iterable[nn.Module], device: torch.device) -> "WeightStamp | None":
        """None if the weights are offloaded or sharded, and so cannot be watched."""
        facts: list[object] = [device, torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)]
        samples = [torch.empty(0, device=device)]
        for module in (module for root in roots for module in root.modules()):
            facts.append(id(module))
            if hasattr(type(module), "active_adapters"):
                facts.append(repr([getattr(module, name, None) for name in ADAPTER_STATE]))
            for weight in module.parameters(recurse=False):
                if weight.is_meta or hasattr(weight, "device_mesh"):
                    return None
                facts.append((id(weight), weight.dtype, weight.is_inference() or weight._version))
                if type(weight) is nn.Parameter:
                    samples.append(_diagonal_sample(weight).to(device))
        return cls(tuple(facts), torch.cat(samples))

    def matches(self, other: "WeightStamp | None") -> bool:
        return other is not None and self.facts == other.facts and torch.equal(self.sample, other.sample)


def _diagonal_sample(weight: Tensor) -> Tensor:
    if weight.dim() != 2:
        return weight.reshape(-1)[:MAX_SAMPLE]
    return weight.reshape(-1)[:: weight.shape[1] + 1]
