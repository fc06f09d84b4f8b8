"""Where importing the package reaches into the private parts of transformers and PEFT, each with its reason."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import Tensor, nn
from transformers import core_model_loading, modeling_utils
from transformers.models.auto import configuration_auto, tokenization_auto

from ..modeling.xlnet.file_format import FromStockTensor, to_stock_tensors
from ..modeling.xlnet.model import XLNetAttention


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
def use_stock_file_format() -> None:
    """Convert our XLNet's projections on loading and saving, whichever model it is a part of.

    transformers' registry of conversions goes by class name and `model_type`, which the stock classes share with ours.
    So the two functions that consult it are wrapped. A model that holds no XLNet of ours passes through unchanged.
    """
    look_up = vars(modeling_utils)["get_model_conversion_mapping"]
    revert = core_model_loading.revert_weight_conversion

    def attentions(model: nn.Module) -> dict[str, XLNetAttention]:
        modules = model.named_modules(remove_duplicate=False)
        return {name: module for name, module in modules if isinstance(module, XLNetAttention)}

    @wraps(look_up)
    def look_up_with_xlnet(model: nn.Module, *args: object, **kwargs: object) -> list[object]:
        return [*look_up(model, *args, **kwargs), *(FromStockTensor.converters() if attentions(model) else [])]

    @wraps(revert)
    def revert_with_xlnet(model: Any, state_dict: dict[str, Tensor]) -> object:
        if found := attentions(model):
            state_dict = to_stock_tensors(found, state_dict)
            if used := getattr(model, "_weight_conversions", None):  # What loading used, for transformers to reverse.
                model._weight_conversions = [step for step in used if not FromStockTensor.is_in(step)]
        return revert(model, state_dict)

    vars(modeling_utils).update(get_model_conversion_mapping=look_up_with_xlnet)
    for module in (modeling_utils, core_model_loading):
        vars(module).update(revert_weight_conversion=revert_with_xlnet)


def before_adapting(tuner_class: Any, callback: Callable[[nn.Module, Any], None]) -> None:
    """Show `callback` each model and adapter config. PEFT has no table of heads to extend, and no hook."""
    prepare = tuner_class._prepare_adapter_config

    @wraps(prepare)
    def prepare_after_callback(tuner: Any, config: object, *args: object, **kwargs: object) -> object:
        callback(tuner.model, config)
        return prepare(tuner, config, *args, **kwargs)

    tuner_class._prepare_adapter_config = prepare_after_callback
