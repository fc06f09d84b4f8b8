"""Teaching PEFT where these models' attention and heads are. It has no hooks, so we wrap its public methods.

Adapters on any other model are not affected.
"""

import warnings
from functools import cache, wraps
from importlib.util import find_spec
from typing import Any

from torch import nn

from ..modeling.pretrained import RecurrentPreTrainedModel
from ..modeling.privacy import open_repository
from ..modeling.xlnet.projections import PROJECTIONS, use_linear_layers, use_parameters
from .linear_format import attention_modules

LORA_TARGETS = {"xlnet": ["q", "k", "v", "o"], "transfo-xl": ["qkv_net", "o_net"]}
PRETRAINED_PARTS = ("transformer", "lm_loss", "crit")


@cache
def register_with_peft() -> None:
    if find_spec("peft") is None:
        return
    try:
        from peft import LoraModel, PeftConfig, PeftModel
        from peft.tuners.tuners_utils import BaseTuner, check_target_module_exists

        wrapped = [
            (BaseTuner, "inject_adapter", _preparing_the_model(BaseTuner.inject_adapter, check_target_module_exists)),
            (BaseTuner, "merge_and_unload", _restoring_parameters(BaseTuner.merge_and_unload)),
            (BaseTuner, "unload", _restoring_parameters(BaseTuner.unload)),
            (PeftConfig, "from_pretrained", _marking_as_saved(PeftConfig.from_pretrained)),
            (PeftModel, "push_to_hub", _refusing_public_repository(PeftModel.push_to_hub)),
        ]
        LoraModel.target_module_mapping.update(LORA_TARGETS)
    except Exception as error:  # An optional package may fail to import in any way, and the models work without it.
        message = f"transformers-xl cannot work with the installed PEFT ({error!r}). Adapters need peft>=0.18."
        warnings.warn(message, stacklevel=2)
        return
    for owner, name, method in wrapped:
        setattr(owner, name, method)


def our_model_in(model: Any) -> RecurrentPreTrainedModel | None:
    """The model itself or the one inside PEFT's wrapper, if it is one of ours."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return inner if isinstance(inner, RecurrentPreTrainedModel) else None


def _preparing_the_model(inject_adapter: Any, is_target: Any) -> Any:
    @wraps(inject_adapter)
    def prepare_then_inject(tuner: Any, model: Any, adapter_name: str, *args: object, **kwargs: object) -> Any:
        config, adapts_attention = tuner.peft_config[adapter_name], False
        for prefix, attention in attention_modules(model).items():
            if config.peft_type == "LORA" and config.target_modules is None and not config.target_parameters:
                config.target_modules = set(LORA_TARGETS["xlnet"])
            has_targets = getattr(config, "target_modules", None)
            if names := [name for name in PROJECTIONS if has_targets and is_target(config, f"{prefix}.{name}")]:
                if getattr(getattr(attention, "_hf_hook", None), "offload", False):
                    raise ValueError("Adapters cannot be added to XLNet's attention while its weights are offloaded.")
                use_linear_layers(attention, names)
                adapts_attention = True
        if isinstance(model, RecurrentPreTrainedModel) and model.base_model is not model:
            _prepare_heads(model, config, adapts_attention)
        return inject_adapter(tuner, model, adapter_name, *args, **kwargs)

    return prepare_then_inject


def _prepare_heads(model: RecurrentPreTrainedModel, config: Any, adapts_attention: bool) -> None:
    """PEFT trains and saves only heads named `classifier`, `score` or `qa_outputs`.

    A new LoRA adapter lists ours last, after the names that PEFT adds. So a saved adapter that neither ends with them
    nor adapts attention was trained under plain transformers, and pools as it did there.
    """
    parts = (name for name, child in model.named_children() if any(True for _ in child.parameters()))
    heads, listed = [name for name in parts if name not in PRETRAINED_PARTS], list(config.modules_to_save or [])
    if not vars(config).get("_was_saved"):
        if config.peft_type == "LORA" and not config.inference_mode:
            config.modules_to_save = [name for name in listed if name not in heads] + heads or None
    elif hasattr(model, "sequence_summary") and not adapts_attention and listed[-len(heads) :] != heads:
        model.config.summary_skips_padding = False


def _restoring_parameters(unload: Any) -> Any:
    @wraps(unload)
    def unload_then_restore(*args: object, **kwargs: object) -> Any:
        model = unload(*args, **kwargs)
        for attention in attention_modules(model).values():
            use_parameters(attention)
        return model

    return unload_then_restore


def _marking_as_saved(from_pretrained: Any) -> Any:
    @wraps(from_pretrained.__func__)
    def load_then_mark(*args: object, **kwargs: object) -> Any:
        config = from_pretrained.__func__(*args, **kwargs)
        config._was_saved = True
        return config

    return classmethod(load_then_mark)


def _refusing_public_repository(push_to_hub: Any) -> Any:
    @wraps(push_to_hub)
    def checked_push(model: nn.Module, repo_id: str, **options: Any) -> Any:
        if options.get("private") and our_model_in(model) is not None:
            open_repository(repo_id, True, options.get("token"))
        return push_to_hub(model, repo_id, **options)

    return checked_push
