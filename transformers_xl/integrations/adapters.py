"""Teaching PEFT where these models' attention and heads are."""

from functools import wraps
from typing import Any

from ..modeling.pretrained import RecurrentPreTrainedModel

LORA_TARGETS = {"xlnet": ["q", "k", "v", "o"], "transfo-xl": ["qkv_net", "o_net"]}
PRETRAINED_PARTS = ("transformer", "lm_loss", "crit")


def register_with_peft() -> None:
    """Does nothing where PEFT is not installed."""
    try:
        from peft import LoraModel
    except ImportError:
        return
    if LORA_TARGETS.keys() <= LoraModel.target_module_mapping.keys():
        return
    LoraModel.target_module_mapping.update(LORA_TARGETS)
    prepare = LoraModel._prepare_adapter_config

    # PEFT trains and saves only heads named `classifier`, `score` or `qa_outputs`, and has no table to extend.
    @wraps(prepare)
    def prepare_with_heads(tuner: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        model = tuner.model
        if isinstance(model, RecurrentPreTrainedModel) and model.base_model is not model and not config.inference_mode:
            heads = [
                name
                for name, child in model.named_children()
                if name not in PRETRAINED_PARTS and any(True for _ in child.parameters())
            ]
            config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or []), *heads])) or None
        return prepare(tuner, config, *args, **kwargs)  # type: ignore[no-untyped-call]

    LoraModel._prepare_adapter_config = prepare_with_heads  # type: ignore[assignment,method-assign]
