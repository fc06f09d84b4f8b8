"""Teaching PEFT where these models' attention and heads are. It has no hooks, so we wrap its public methods.

Adapters on any other model are not affected.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..modeling.plain_guard import guarded, unguarded
from ..modeling.pretrained import RecurrentPreTrainedModel
from ..modeling.privacy import open_repository
from ..modeling.xlnet.head_record import PLAIN_TRANSFORMERS, XLNetTaskHead, record_of, take_record
from ..modeling.xlnet.model import attention_modules
from ..modeling.xlnet.projections import PROJECTIONS, use_linear_layers, use_parameters

LORA_TARGETS = {"xlnet": ["q", "k", "v", "o"], "transfo-xl": ["qkv_net", "o_net"]}
PRETRAINED_PARTS = ("transformer", "lm_loss", "crit")
HEAD_RECORD = "xlnet_head_record"
"""The key in `adapter_config.json` for the record of how the adapter's head was trained."""


def our_model_in(model: Any) -> RecurrentPreTrainedModel | None:
    """The model itself or the one inside PEFT's wrapper, if it is one of ours."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return inner if isinstance(inner, RecurrentPreTrainedModel) else None


def inject_adapter(inject: Any, tuner: Any, model: Any, adapter_name: str, *args: object, **kwargs: object) -> None:
    config = tuner.peft_config[adapter_name]
    is_default = config.peft_type == "LORA" and config.target_modules is None and not config.target_parameters
    if is_default and attention_modules(model):
        config.target_modules = set(LORA_TARGETS["xlnet"])
    for attention, names in (adapted := _adapted_projections(model, config)).items():
        if getattr(getattr(attention, "_hf_hook", None), "offload", False):
            raise ValueError("Adapters cannot be added to XLNet's attention while its weights are offloaded.")
        use_linear_layers(attention, names)
    if isinstance(model, RecurrentPreTrainedModel) and model.base_model is not model:
        _prepare_heads(model, config, bool(adapted))
    inject(tuner, model, adapter_name, *args, **kwargs)
    config._adapts_xlnet_attention = bool(_adapted_projections(model, config))  # "all-linear" is a list by now.


def _adapted_projections(model: nn.Module, config: Any) -> dict[nn.Module, list[str]]:
    from peft.tuners.tuners_utils import check_target_module_exists

    found = {
        attention: [name for name in PROJECTIONS if check_target_module_exists(config, f"{prefix}.{name}")]
        for prefix, attention in attention_modules(model).items()
        if getattr(config, "target_modules", None)
    }
    return {attention: names for attention, names in found.items() if names}


def _prepare_heads(model: RecurrentPreTrainedModel, config: Any, adapts_attention: bool) -> None:
    """PEFT trains and saves only heads named `classifier`, `score` or `qa_outputs`. A new LoRA adapter lists ours."""
    parts = (name for name, child in model.named_children() if any(True for _ in child.parameters()))
    heads, listed = [name for name in parts if name not in PRETRAINED_PARTS], list(config.modules_to_save or [])
    saved = vars(config).get("_saved_settings")
    if saved is None and config.peft_type == "LORA" and not config.inference_mode:
        config.modules_to_save = [name for name in listed if name not in heads] + heads or None
    for head in set(heads) & set(config.modules_to_save or ()):
        _dequantize(model, head)
    if not (isinstance(model, XLNetTaskHead) and hasattr(model, "sequence_summary")):
        return
    if saved and HEAD_RECORD in saved:
        take_record(model, saved[HEAD_RECORD], replace=True)
    elif saved and not adapts_attention and listed[-len(heads) :] != heads:
        # Our earlier releases wrote no record, but listed the heads after the names that PEFT adds.
        take_record(model, PLAIN_TRANSFORMERS, replace=True)
    config._head_record = record_of(model)


def _dequantize(model: nn.Module, head: str) -> None:
    """A head that is trained whole needs float weights. bitsandbytes leaves only a model's very last layer in them."""
    from peft.utils.integrations import dequantize_module_weight

    for name, layer in list(model.get_submodule(head).named_modules(prefix=head)):
        if isinstance(layer, nn.Linear) and type(layer).__module__.startswith("bitsandbytes."):
            dtype: Any = model.get_input_embeddings().weight.dtype  # type: ignore[operator]
            with torch.device("meta"):
                linear = nn.Linear(layer.in_features, layer.out_features, bias=False)
            linear.weight, linear.bias = nn.Parameter(dequantize_module_weight(layer).to(dtype)), layer.bias
            model.set_submodule(name, linear)


def unload_adapters(unload: Any, *args: object, **kwargs: object) -> Any:
    model = unload(*args, **kwargs)
    for attention in attention_modules(model).values():
        use_parameters(attention)
    return model


def save_our_settings(save: Any, config: Any, save_directory: str, **options: object) -> None:
    save(config, save_directory, **options)
    added = {HEAD_RECORD: config._head_record} if hasattr(config, "_head_record") else {}
    if getattr(config, "_adapts_xlnet_attention", False):  # Plain PEFT would drop those adapters, and only warn.
        task = getattr(config.task_type, "value", config.task_type) or ""
        added["task_type"] = guarded(task, "adapters on XLNet's attention")
    if added:
        path = Path(save_directory, "adapter_config.json")
        path.write_text(json.dumps(json.loads(path.read_bytes()) | added, indent=2), encoding="utf-8")


def read_our_settings(build: Any, cls: type, /, **saved: Any) -> Any:
    """PEFT builds every saved config through this method."""
    settings = {name: value for name, value in saved.items() if name != HEAD_RECORD}
    if type(settings.get("task_type")) is str:
        settings["task_type"] = unguarded(settings["task_type"]) or None
    config = build(cls, **settings)
    config._saved_settings = saved
    return config


def push_privately(push: Any, model: nn.Module, repo_id: str, **options: Any) -> Any:
    """The Hub applies `private` only to a repository that it creates."""
    if options.get("private") and our_model_in(model) is not None:
        open_repository(repo_id, True, options.get("token"))
    return push(model, repo_id, **options)
