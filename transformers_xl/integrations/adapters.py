"""Teaching PEFT where these models' attention and heads are."""

from contextlib import suppress
from functools import cache, wraps
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from ..modeling.pretrained import RecurrentPreTrainedModel
from ..modeling.privacy import open_repository
from .internals import before_adapting

LORA_TARGETS = {"xlnet": ["q", "k", "v", "o"], "transfo-xl": ["qkv_net", "o_net"]}
PRETRAINED_PARTS = ("transformer", "lm_loss", "crit")


@cache
def register_with_peft() -> None:
    """Does nothing where PEFT is missing, broken, or older than 0.18, the first to support transformers 5."""
    with suppress(Exception):  # An optional package may fail to import in any way.
        from peft import LoraModel, PeftModel

        LoraModel.target_module_mapping.update(LORA_TARGETS)
        before_adapting(LoraModel, _train_heads)
        PeftModel.push_to_hub = _refusing_public_repository(PeftModel.push_to_hub)  # type: ignore[method-assign]


def our_model_in(model: Any) -> RecurrentPreTrainedModel | None:
    """The model itself or the one inside PEFT's wrapper, if it is one of ours."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return inner if isinstance(inner, RecurrentPreTrainedModel) else None


def _refusing_public_repository(push_to_hub: Any) -> Any:
    @wraps(push_to_hub)
    def checked_push(model: nn.Module, repo_id: str, **options: Any) -> Any:
        if options.get("private") and our_model_in(model) is not None:
            open_repository(repo_id, True, options.get("token"))
        return push_to_hub(model, repo_id, **options)

    return checked_push


def _train_heads(model: nn.Module, config: PreTrainedConfig) -> None:
    """PEFT trains and saves only heads named `classifier`, `score` or `qa_outputs`."""
    if isinstance(model, RecurrentPreTrainedModel) and model.base_model is not model and not config.inference_mode:
        heads = [
            name
            for name, child in model.named_children()
            if name not in PRETRAINED_PARTS and any(True for _ in child.parameters())
        ]
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or []), *heads])) or None
