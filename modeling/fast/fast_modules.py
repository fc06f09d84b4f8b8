"""Stand-ins for modules, which share their parameters and compute the same with faster operations on a CPU."""

from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..checks import is_tracing
from .cpu_ops import USES_ONEDNN, FastDropout, FastLinear, linear
from .extensions import Extensions
from .layer_kinds import is_bare

AnyModule = TypeVar("AnyModule", bound=nn.Module)
LARGE_INPUT = 2**15
"""With fewer numbers than this, an activation in place saves less time than the stand-ins take to build."""
_LINEAR_AND_ACTIVATION = (("layer_1", "activation_function"), ("0", "1"))
"""Their names in the feed-forward networks of XLNet and of Transformer-XL."""


def with_fast_ops(module: AnyModule, inputs: Tensor) -> AnyModule:
    """A stand-in to call in place of `module`, or the module itself where there is nothing to gain."""
    if is_tracing() or not inputs.is_cpu or not (module.training or USES_ONEDNN or inputs.numel() >= LARGE_INPUT):
        return module
    stand_in: AnyModule = _stand_in(module)
    return stand_in


def _stand_in(module: Any) -> Any:
    # PEFT's wrapper of a parameter swaps that parameter during the call, which a stand-in would miss.
    if module is None or not is_bare(module) or "parameter_name" in vars(module):
        return module
    classes: dict[type, type] = {nn.Linear: FastLinear, nn.Dropout: FastDropout}
    copy: Any = object.__new__(classes.get(type(module), type(module)))
    children = {name: _stand_in(child) for name, child in module._modules.items()}
    vars(copy).update(vars(module), _modules=children)
    for first, second in () if torch.is_grad_enabled() else _LINEAR_AND_ACTIVATION:
        # Nobody else holds the output of a linear layer without hooks.
        if (
            second in children
            and hasattr(children.get(first), "in_features")
            and is_bare(children[first])
            and is_bare(children[second])
        ):
            children[second] = _InPlace(children[second])
    if USES_ONEDNN and "seg_embed" in module._parameters:  # XLNet's attention also accepts callable projections.
        for name in module._parameters.keys() & "qkvro":
            matrix = module._parameters[name].flatten(1)
            vars(copy)[name] = partial(linear, weight=matrix if name == "o" else matrix.t())
    return copy


class _InPlace(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, inputs: Tensor) -> Any:
        outputs = Extensions.activate_in_place(self.activation, inputs)
        return self.activation(inputs) if outputs is None else outputs
