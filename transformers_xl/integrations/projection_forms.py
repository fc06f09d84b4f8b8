"""Making `from_pretrained` open weights that hold XLNet's projections in the other form than the model does.

In the folders of models that held an XLNet in format 1 they were `nn.Linear`. A model that is quantized while it loads
has the opposite need. transformers' public registry goes by class name and `model_type`, which the stock classes share
with ours, and it reverses each step on saving. So the two functions that consult it are wrapped.
"""

from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter

from ..modeling.xlnet.model import attention_modules
from ..modeling.xlnet.projections import PROJECTIONS, to_kernel, to_linear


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


def add_converters(look_up: Any, model: nn.Module, *args: object, **kwargs: object) -> list[WeightConverter]:
    """The steps that loading needs, whichever model our XLNet is a part of."""
    converters, attentions = list(look_up(model, *args, **kwargs)), list(attention_modules(model).values())
    for name in PROJECTIONS if attentions else ():
        kernel, weight = f"rel_attn.{name}", f"rel_attn.{name}.weight"
        is_module = isinstance(getattr(attentions[0], name), nn.Module)
        source, target = (rf"{kernel}(?![\w.])", weight) if is_module else (weight, kernel)
        converters.append(WeightConverter(source, target, [ChangeForm(name)]))
    return converters


def revert_all_but_ours(revert: Any, model: Any, state_dict: dict[str, Tensor]) -> object:
    if used := getattr(model, "_weight_conversions", None):  # What loading used, for transformers to reverse.
        model._weight_conversions = [step for step in used if not _is_ours(step)]
    return revert(model, state_dict)


def _is_ours(converter: object) -> bool:
    return any(isinstance(step, ChangeForm) for step in getattr(converter, "operations", ()))
