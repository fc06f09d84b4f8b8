"""Opening what holds XLNet's projections in the other form than the model does.

In formats 1 and 2 they were `nn.Linear`, and the parameters of a layer had another order. That shows in the optimizer
state of every training checkpoint, and in the folders of models that held an XLNet in format 1. A model that is
quantized while it loads has the opposite need. `load_state_dict` is handled by the model itself.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from transformers.core_model_loading import ConversionOps, WeightConverter

from ..modeling.xlnet.model import LIVE_LAYERS, XLNetRelativeAttention
from ..modeling.xlnet.projections import PROJECTIONS, to_kernel, to_linear

EARLIER_ORDER = (
    *(f"rel_attn.{name}" for name in ("r_w_bias", "r_r_bias", "r_s_bias", "seg_embed", *PROJECTIONS, "layer_norm")),
    *("ff.layer_1", "ff.layer_2", "ff.layer_norm"),
)


def attention_modules(model: nn.Module) -> dict[str, XLNetRelativeAttention]:
    return {name: module for name, module in model.named_modules() if isinstance(module, XLNetRelativeAttention)}


class ChangeForm(ConversionOps):
    """A step of `from_pretrained` that brings one saved projection into the form that the model has."""

    def __init__(self, name: str) -> None:
        self.name = name

    def convert(
        self, input_dict: dict[str, Any], source_patterns: list[str], target_patterns: list[str], **context: Any
    ) -> dict[str, Any]:
        ((saved,),) = input_dict.values()
        if saved.dim() == 3:
            tensor = to_linear(self.name, saved).contiguous()
        else:
            tensor = to_kernel(self.name, saved, context["model"].get_parameter(context["full_layer_name"]).shape[1])
        return {target_patterns[0]: [tensor]}  # A quantizer that comes next expects a list.


def weight_converters(model: nn.Module) -> list[WeightConverter]:
    """The steps that `from_pretrained` needs for this model. There are none if it holds no XLNet of ours."""
    attentions = list(attention_modules(model).values())
    converters = []
    for name in PROJECTIONS if attentions else ():
        kernel, weight = f"rel_attn.{name}", f"rel_attn.{name}.weight"
        is_module = isinstance(getattr(attentions[0], name), nn.Module)
        source, target = (rf"{kernel}(?![\w.])", weight) if is_module else (weight, kernel)
        converters.append(WeightConverter(source, target, [ChangeForm(name)]))
    return converters


@cache
def accept_earlier_optimizer_states() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_check_loaded_state))


def _check_loaded_state(optimizer: Optimizer, *unused: object) -> None:
    """`load_state_dict` matches by position and checks no shape, so a fused optimizer would crash in its next step."""
    if vars(optimizer).get("_checked_state") is optimizer.state:  # Loading replaces that object.
        return
    if optimizer.state:
        names = {parameter: (layer, name) for layer in LIVE_LAYERS for name, parameter in layer.named_parameters()}
        if not all(_fits(state, parameter) for parameter, state in optimizer.state.items() if parameter in names):
            _reorder(optimizer, names)
    vars(optimizer)["_checked_state"] = optimizer.state


def _fits(state: Mapping[str, object], parameter: Tensor) -> bool:
    """Only the moments of Adam and SGD are judged. The shapes of a factored or 8-bit state are its own."""
    moments = [state.get(name) for name in ("exp_avg", "exp_avg_sq", "momentum_buffer")]
    sizes = [moment for moment in moments if isinstance(moment, Tensor) and moment.is_floating_point()]
    is_factored = "exp_avg_sq_row" in state and state["exp_avg_sq_row"].shape != parameter.shape[:-1]  # type: ignore[attr-defined]
    return not is_factored and ("projector" in state or all(moment.shape == parameter.shape for moment in sizes))


def _reorder(optimizer: Optimizer, names: Mapping[Any, tuple[Any, str]]) -> None:
    """Give each parameter the state that was saved for it in format 1 or 2."""

    def earlier_place(parameter: Tensor) -> int:
        name = names[parameter][1] + "."
        return next(place for place, start in enumerate(EARLIER_ORDER) if name.startswith(start + "."))

    moved = {}
    for group in optimizer.param_groups:
        by_layer: dict[nn.Module, list[Tensor]] = {}
        for parameter in filter(names.__contains__, group["params"]):
            by_layer.setdefault(names[parameter][0], []).append(parameter)
        for parameters in by_layer.values():
            for slot, owner in zip(parameters, sorted(parameters, key=earlier_place), strict=True):
                name = names[owner][1].removeprefix("rel_attn.")
                moved[owner] = {key: _like(owner, name, value) for key, value in optimizer.state.get(slot, {}).items()}
    if not all(_fits(state, parameter) for parameter, state in moved.items()):
        raise ValueError(
            "The optimizer's loaded state does not fit XLNet's parameters. A factored state from transformers-xl 0.1 "
            "cannot be translated. Load only the weights, and start a new optimizer."
        )
    optimizer.state.update(moved)


def _like(parameter: Tensor, name: str, value: object) -> object:
    is_matrix = name in PROJECTIONS and isinstance(value, Tensor) and value.shape == to_linear(name, parameter).shape
    return to_kernel(name, value, parameter.shape[1]) if is_matrix and isinstance(value, Tensor) else value
