"""How much the fast path may assume about a model's layers. It must do nothing that a hook or a custom layer sees."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any

from torch import nn
from torch._subclasses import FakeTensor
from torch.nn.modules import module as torch_module

from ..remote_code import is_shipped


class LayerKind(IntEnum):
    CUSTOM = 0
    """There is a hook, or a module that we do not know."""
    POSITION_WISE = 1
    """Apart from attention, each module treats every position alone, as LoRA and dropout do."""
    BARE = 2
    """The output depends only on the input and on plain weights."""


_PLAIN_MODULES = (nn.Linear, nn.LayerNorm, nn.Dropout, nn.Sequential, nn.Identity, nn.ReLU, nn.SiLU, nn.Tanh, nn.GELU)
_PLAIN_FORWARDS = frozenset(cls.forward for cls in _PLAIN_MODULES)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterDict)
_PLAIN_PARAMETERS = frozenset([nn.Parameter, FakeTensor, type(None)])
_SHARDING, _FLOP_COUNTER = "torch.distributed.fsdp", "torch.utils.module_tracker"
"""FSDP's hooks and those of the FLOP counter do not look at a layer's states."""


def kind_of(modules: Iterable[nn.Module]) -> LayerKind:
    """The lowest kind among these modules and all that they contain."""
    if has_global_hooks():
        return LayerKind.CUSTOM
    kind, unvisited = LayerKind.BARE, list(modules)
    while unvisited and kind:
        module = unvisited.pop()
        kind = min(kind, _own_kind(module))
        if module._modules:
            unvisited += [child for child in module._modules.values() if child is not None]
    return kind


def is_bare(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward` on plain parameters, and nothing else."""
    return not (_hooks(module) or _is_patched(module) or has_global_hooks()) and _has_plain_parameters(module)


def has_global_hooks() -> bool:
    if not torch_module._has_any_global_hook():
        return False
    tables = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    hooks = [hook for table in tables for hook in getattr(torch_module, f"_global_{table}").values()]
    return not _all_from(_FLOP_COUNTER, hooks)


def _own_kind(module: nn.Module) -> LayerKind:
    cls, hooks = type(module), _hooks(module)
    if _is_patched(module) or (hooks and not _all_from(_SHARDING, hooks)):
        return LayerKind.CUSTOM
    forward = cls.forward
    if not (forward in _PLAIN_FORWARDS or is_shipped(forward) or cls in _CONTAINERS):
        if forward.__module__.startswith((_SHARDING, "peft.tuners.lora.")):
            return LayerKind.POSITION_WISE
        if forward.__module__ != "transformers.activations":
            return LayerKind.CUSTOM
    is_random = module.training and isinstance(module, nn.Dropout) and module.p > 0
    return LayerKind.BARE if _has_plain_parameters(module) and not (hooks or is_random) else LayerKind.POSITION_WISE


def _hooks(module: nn.Module) -> list[Any]:
    tables = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return [hook for table in tables for hook in table.values()] if any(tables) else []


def _is_patched(module: nn.Module) -> bool:
    """accelerate's offloading replaces `forward`, and `Module.compile` replaces the call."""
    return "forward" in vars(module) or module._compiled_call_impl is not None


def _has_plain_parameters(module: nn.Module) -> bool:
    """Quantizers and FSDP put tensors of their own classes there."""
    return _PLAIN_PARAMETERS.issuperset(map(type, module._parameters.values()))


def _all_from(package: str, hooks: list[Any]) -> bool:
    return all((getattr(hook, "__module__", None) or "").startswith(package) for hook in hooks)
