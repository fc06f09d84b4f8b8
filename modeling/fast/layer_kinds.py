"""How much the fast path may assume about a model's layers. It must do nothing that a hook or a custom layer sees."""

import operator
from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.modules import module as torch_module

from ..remote_code import SHIPPED_MODULES


class LayerKind(IntEnum):
    CUSTOM = 0
    """There is a hook, or a module that we do not know."""
    POSITION_WISE = 1
    """Apart from attention, each module treats every position alone, as LoRA and dropout do."""
    BARE = 2
    """The output depends only on the input and on plain weights."""


_PLAIN_MODULES = (nn.Linear, nn.LayerNorm, nn.Dropout, nn.Sequential, nn.Identity, nn.ReLU, nn.SiLU, nn.Tanh, nn.GELU)
_PLAIN_FORWARDS = frozenset(cls.forward for cls in (*_PLAIN_MODULES, nn.ModuleList, nn.ModuleDict, nn.ParameterDict))
_PLAIN_PARAMETERS = frozenset([nn.Parameter, FakeTensor, type(None)])
"""Quantizers and FSDP put tensors of their own classes there."""
_OF_A_TENSOR: list[Any] = [Tensor.data_ptr, Tensor.size, Tensor.stride, operator.attrgetter("dtype")]
_FORWARD = operator.attrgetter("__class__.forward")
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SHARDING, _FLOP_COUNTER = "torch.distributed.fsdp", "torch.utils.module_tracker"
"""FSDP's hooks and those of the FLOP counter do not look at a layer's states."""


class Snapshot:
    """What the fast path has found out about some modules and all that they contain. It holds while they are unchanged.

    Looking at them again, and building on that again, would take longer than a small model's decoding step.
    """

    def __init__(self, roots: Sequence[object]) -> None:
        self.modules = [module for root in roots if isinstance(root, nn.Module) for module in root.modules()]
        self.kind = _kind_of(self.modules)
        # Each module's attributes, and among them its tables of parameters, buffers, children and hooks.
        tables = [
            one for module in self.modules for one in (vars(module), *vars(module).values()) if isinstance(one, dict)
        ]
        self.empty_tables, self.tables = [one for one in tables if not one], [one for one in tables if one]
        self.values = [*roots, *chain.from_iterable(map(dict.values, self.tables))]
        self.tensors: list[Any] = [value for value in self.values if type(value) in (nn.Parameter, Tensor)]
        self.description = self._describe() if self.kind == LayerKind.BARE else []

    def is_current(self, roots: Sequence[object]) -> bool:
        values = [*roots, *chain.from_iterable(map(dict.values, self.tables))]
        is_same = len(values) == len(self.values) and all(map(operator.is_, values, self.values))
        return is_same and not any(self.empty_tables) and self._describe() == self.description

    def _describe(self) -> list[object]:
        """What can change while every attribute stays the same object, apart from the numbers in a tensor."""
        of_tensors = (map(read, self.tensors) for read in _OF_A_TENSOR)
        return [torch_module._has_any_global_hook(), *map(_FORWARD, self.modules), *chain(*of_tensors)]


def _kind_of(modules: Iterable[nn.Module]) -> LayerKind:
    """The lowest kind among these modules."""
    kind = LayerKind.BARE
    for module in modules:
        forward = type(module).forward
        if not is_bare(module):
            has_hooks = _has_hooks(module, "", _SHARDING) or _has_hooks(torch_module, "_global", _FLOP_COUNTER)
            if has_hooks or "forward" in vars(module) or module._compiled_call_impl is not None:
                return LayerKind.CUSTOM
            kind = LayerKind.POSITION_WISE
        if forward in _PLAIN_FORWARDS or forward.__module__.startswith((*SHIPPED_MODULES, "transformers.activations")):
            is_random = module.training and isinstance(module, nn.Dropout) and module.p > 0
            kind = LayerKind.POSITION_WISE if is_random else kind
        elif forward.__module__.startswith((_SHARDING, "peft.tuners.lora.")):
            kind = LayerKind.POSITION_WISE
        else:
            return LayerKind.CUSTOM
    return kind


def is_bare(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward` on plain parameters, and nothing else."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return False
    if torch_module._has_any_global_hook() and _has_hooks(torch_module, "_global", _FLOP_COUNTER):
        return False
    # accelerate's offloading replaces `forward`, and `Module.compile` replaces the call.
    is_patched = "forward" in vars(module) or module._compiled_call_impl is not None
    return not is_patched and _PLAIN_PARAMETERS.issuperset(map(type, module._parameters.values()))


def _has_hooks(owner: object, prefix: str, harmless_package: str) -> bool:
    hooks = (hook for table in _HOOK_TABLES for hook in getattr(owner, prefix + table).values())
    return not all((getattr(hook, "__module__", None) or "").startswith(harmless_package) for hook in hooks)
