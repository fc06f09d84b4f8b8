"""LoRA: adding adapters to a model, and turning a checkpoint of adapters back into a whole model."""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedModel

from ..files.record import Record, fingerprint
from ..files.saving import naming_failure
from ..modeling.transfo_xl import heads as transfo_xl_heads
from ..modeling.xlnet import heads as xlnet_heads
from ..modeling.xlnet import lm_head, qa_heads
from ..modeling.xlnet.model import attention_modules
from ..modeling.xlnet.projections import use_linear_layers

BASE_MODEL = "base model"
"""The name of its fingerprint in a run's record."""
OUR_HEADS = (transfo_xl_heads, xlnet_heads, lm_head, qa_heads)


def _peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise ImportError(f"LoRA needs PEFT: pip install 'transformers-xl[peft]' ({error}).") from error
    return peft


def with_adapters(model: PreTrainedModel, rank: int, trains_biases: bool = False) -> Any:
    """PEFT's wrapper, which trains the head and a LoRA adapter on each other linear layer. It changes `model` too."""
    heads = [name for name, part in model.named_children() if part is not model.base_model and list(part.parameters())]
    for attention in attention_modules(model).values():
        use_linear_layers(attention)
    config = _peft().LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", modules_to_save=heads)
    config.bias = "all" if trains_biases else "none"
    return _peft().get_peft_model(model, config)


def frozen_weights(model: PreTrainedModel) -> Iterator[object]:
    """What a checkpoint of adapters lacks, and so must find unchanged. No head uses XLNet's `mask_emb`."""
    weights = model.base_model.state_dict()
    return (weights[name].numpy(force=True) for name in sorted(weights) if name != "mask_emb")


def adapter_settings(name: str | Path) -> dict[str, Any]:
    """PEFT's config, if `name` is a checkpoint of `finetune --lora`. Else nothing."""
    files = [Path(name, file) for file in ("adapter_config.json", "config.json")]
    settings = json.loads(files[0].read_bytes()) if all(map(Path.is_file, files)) else {}
    return settings if settings.get("auto_mapping") else {}


def adapted_class(settings: dict[str, Any]) -> str:
    """The checkpoint's own config still names the base model's class."""
    return str(settings["auto_mapping"]["base_model_class"])


def load_whole(model_class: Any, name: str | Path, **options: Any) -> Any:
    """`from_pretrained`, which merges a checkpoint of adapters into their base model."""
    if not (settings := adapter_settings(name)):
        return model_class.from_pretrained(str(name), **options)
    merged = _peft().PeftModel.from_pretrained(_base_model(name, settings), name, torch_device="cpu").merge_and_unload()
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with naming_failure("the merged model", Path(folder)):
            merged.save_pretrained(folder)
        options["disable_mmap"] = True  # Windows cannot remove a file that stays mapped.
        return model_class.from_pretrained(folder, **options)


def _base_model(name: str | Path, settings: dict[str, Any]) -> Any:
    """The model that the adapters in `name` were trained on."""
    base, class_name = settings["base_model_name_or_path"], adapted_class(settings)
    model_class = getattr(next((own for own in OUR_HEADS if hasattr(own, class_name)), transformers), class_name)
    config = AutoConfig.from_pretrained(name)
    try:
        model = load_whole(model_class, base, config=config, dtype=torch.float32, ignore_mismatched_sizes=True)
    except OSError as error:
        raise OSError(f"{name} holds only adapters, and their base model {base} does not load: {error}") from error
    if Record.read(Path(name)).data.get(BASE_MODEL) not in (None, fingerprint(frozen_weights(model))):
        raise ValueError(f"{name} holds only adapters, and their base model {base} has changed since their training.")
    return model
