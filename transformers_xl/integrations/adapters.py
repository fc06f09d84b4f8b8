"""Teaching PEFT where these models' attention and heads are."""

from contextlib import suppress
from functools import cache

from torch import nn
from transformers import PreTrainedConfig

from ..modeling.pretrained import RecurrentPreTrainedModel
from .internals import before_adapting

LORA_TARGETS = {"xlnet": ["q", "k", "v", "o"], "transfo-xl": ["qkv_net", "o_net"]}
PRETRAINED_PARTS = ("transformer", "lm_loss", "crit")


@cache
def register_with_peft() -> None:
    """Does nothing where PEFT is missing, broken, or older than 0.18, the first to support transformers 5."""
    with suppress(Exception):  # An optional package may fail to import in any way.
        from peft import LoraModel

        LoraModel.target_module_mapping.update(LORA_TARGETS)
        before_adapting(LoraModel, _train_heads)


def _train_heads(model: nn.Module, config: PreTrainedConfig) -> None:
    """PEFT trains and saves only heads named `classifier`, `score` or `qa_outputs`."""
    if isinstance(model, RecurrentPreTrainedModel) and model.base_model is not model and not config.inference_mode:
        heads = [
            name
            for name, child in model.named_children()
            if name not in PRETRAINED_PARTS and any(True for _ in child.parameters())
        ]
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or []), *heads])) or None
