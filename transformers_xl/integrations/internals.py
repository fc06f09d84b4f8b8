"""Where importing the package reaches into the private parts of transformers, each with its reason."""

from functools import cache, wraps
from typing import Any

from torch import Tensor, nn
from transformers import core_model_loading, modeling_utils
from transformers.models.auto import configuration_auto, tokenization_auto

from .linear_format import ChangeForm, weight_converters


def set_auto_class(auto_class: Any, config: type, model: type | None) -> None:
    """`auto_class.register` ignores a stock config in some releases, and has no inverse. None removes the entry."""
    entries = auto_class._model_mapping._extra_content
    if model is None:
        entries.pop(config, None)
    else:
        entries[config] = model


def forget_config_and_tokenizer(config: Any, tokenizer: type) -> None:
    """Nothing public undoes `AutoConfig.register` and `AutoTokenizer.register`."""
    configuration_auto.CONFIG_MAPPING._extra_content.pop(config.model_type, None)
    tokenization_auto.REGISTERED_TOKENIZER_CLASSES.pop(tokenizer.__name__, None)
    tokenization_auto.TOKENIZER_MAPPING._extra_content.pop(config, None)


@cache
def convert_projections_on_loading() -> None:
    """Add `weight_converters` to `from_pretrained`, whichever model our XLNet is a part of.

    transformers' public registry goes by class name and `model_type`, which the stock classes share with ours, and it
    reverses each step on saving. So the two functions that consult it are wrapped.
    """
    look_up = vars(modeling_utils)["get_model_conversion_mapping"]
    revert = core_model_loading.revert_weight_conversion

    @wraps(look_up)
    def look_up_with_xlnet(model: nn.Module, *args: object, **kwargs: object) -> list[object]:
        return [*look_up(model, *args, **kwargs), *weight_converters(model)]

    @wraps(revert)
    def revert_all_but_xlnet(model: Any, state_dict: dict[str, Tensor]) -> object:
        if used := getattr(model, "_weight_conversions", None):  # What loading used, for transformers to reverse.
            model._weight_conversions = [step for step in used if not _is_ours(step)]
        return revert(model, state_dict)

    vars(modeling_utils).update(get_model_conversion_mapping=look_up_with_xlnet)
    for module in (modeling_utils, core_model_loading):
        vars(module).update(revert_weight_conversion=revert_all_but_xlnet)


def _is_ours(converter: object) -> bool:
    return any(isinstance(step, ChangeForm) for step in getattr(converter, "operations", ()))
