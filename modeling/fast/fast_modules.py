"""Stand-ins for modules, which share their parameters and compute the same with the operations of `cpu_ops.py`."""

from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from ..checks import is_tracing
from .cpu_ops import ONEDNN_FORWARD, drop, linear
from .layer_kinds import is_bare

AnyModule = TypeVar("AnyModule", bound=nn.Module)


class FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class FastDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return drop(input, self.p) if self.training else input


def with_fast_ops(module: AnyModule, inputs: Tensor, always: bool = False) -> AnyModule:
    """A stand-in to call in place of `module`, or the module itself where there is nothing to gain."""
    if is_tracing() or not inputs.is_cpu or not (module.training or ONEDNN_FORWARD or always):
        return module
    stand_in: AnyModule = _stand_in(module)
    return stand_in


def _stand_in(module: Any) -> Any:
    if module is None or not is_bare(module):
        return module
    classes: dict[type, type] = {nn.Linear: FastLinear, nn.Dropout: FastDropout}
    copy: Any = object.__new__(classes.get(type(module), type(module)))
    vars(copy).update(vars(module), _modules={name: _stand_in(child) for name, child in module._modules.items()})
    if ONEDNN_FORWARD and "seg_embed" in module._parameters:  # XLNet's attention also accepts callable projections.
        for name in module._parameters.keys() & "qkvro":
            matrix = module._parameters[name].flatten(1)
            vars(copy)[name] = partial(linear, weight=matrix if name == "o" else matrix.t())
    return copy
