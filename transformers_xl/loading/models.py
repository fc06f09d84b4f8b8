"""Building a model from a preset, or loading one, with errors that name the cause."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import patch_environment
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from ..files.processes import uses_cpu
from ..files.saving import recover
from ..options.presets import Preset
from ..quantization.int8_format import is_int8
from ..quantization.quantizing import quantize
from ..tokenization.counting import is_lower_case
from ..tokenization.damaged_files import TOKENIZER_CHECKS, FileChecks, naming_damaged_files, read_json_object
from ..tokenization.tokenization_xlnet import XLNetTokenizer
from .adapters import adapted_class, adapter_settings, load_whole

WEIGHT_CHECKS: FileChecks = {
    "*.safetensors": partial(safe_open, framework="pt"),
    "pytorch_model*.bin": partial(torch.load, map_location="cpu", weights_only=True),
    **dict.fromkeys(("*.index.json", "adapter_config.json", "generation_config.json"), read_json_object),
}
FAMILIES = ("transfo-xl", "xlnet")


def locate(name: str | Path) -> str:
    """A local folder or a Hub id. What can only be a path must exist."""
    text = str(name)
    if not Path(text).exists() and (text.startswith((".", "/", "~")) or text.count("/") > 1 or "\\" in text):
        raise FileNotFoundError(f"There is no model or tokenizer at {text}.")
    recover(Path(text))
    return text


def _from_folder_or_hub(auto_class: Any, name: str | Path, checks: FileChecks) -> Any:
    """A mistyped folder is looked up on the Hub, and offline that ends in a message about the connection alone."""
    try:
        with naming_damaged_files(name, checks):
            return auto_class.from_pretrained(str(name))
    except OSError as error:
        if Path(name).exists():
            raise
        raise OSError(f"There is no folder {name}, and the Hub did not supply it: {error}") from error


def load_tokenizer(name: str | Path) -> Any:
    """Load a saved tokenizer, or XLNet's from a `spiece.model` or a folder that holds only its files."""
    path = Path(locate(name))
    if path.is_file() and path.suffix == ".model":
        return _in_its_letter_case(partial(XLNetTokenizer, path))
    if path.is_dir() and not any((path / file).exists() for file in ("tokenizer_config.json", "config.json")):
        return _in_its_letter_case(partial(XLNetTokenizer.from_pretrained, path))
    return _from_folder_or_hub(AutoTokenizer, name, TOKENIZER_CHECKS)


def _in_its_letter_case(load: Callable[..., Any]) -> Any:
    """No setting comes with a bare vocabulary. One without any capital would make each capital an `<unk>`."""
    tokenizer = load()
    return load(do_lower_case=True) if is_lower_case(tokenizer.get_vocab()) else tokenizer


def with_overrides(config: PreTrainedConfig, overrides: Mapping[str, object]) -> PreTrainedConfig:
    for name, value in overrides.items():
        if not hasattr(config, name):
            raise ValueError(f"{type(config).__name__} has no field {name!r}.")
        setattr(config, name, value)
    if hasattr(config, "validate"):
        config.validate()
    return config


def load_config(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Any:
    path = Path(locate(name))
    if path.exists() and not (path / "config.json").is_file():
        raise ValueError(
            f"{path} is no model folder: it has no config.json. Original checkpoints need `convert` first."
        )
    checks = dict.fromkeys(("config.json", "adapter_config.json"), read_json_object)
    config = _from_folder_or_hub(AutoConfig, name, checks)
    with naming_damaged_files(name, checks):
        if adapters := adapter_settings(name):
            config.architectures = [adapted_class(adapters)]
    return with_overrides(config, overrides or {})


def preset_config(preset: Preset, tokenizer: Any, overrides: Mapping[str, Any] | None = None) -> PreTrainedConfig:
    """The preset's config, fitted to a vocabulary."""
    overrides = dict(overrides or {})
    fields = {**preset.config, "vocab_size": len(tokenizer)}
    fields |= {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if "cutoffs" in fields:  # A small vocabulary needs fewer clusters, or none.
        fields["cutoffs"] = [cutoff for cutoff in fields["cutoffs"] if cutoff < len(tokenizer)]
        fields["d_embed"] = overrides.get("d_model", fields["d_embed"])
    unknown = [name for name in overrides if not hasattr(AutoConfig.for_model(preset.model_type), name)]
    if unknown:
        raise ValueError(f"A {preset.model_type} config has no field {unknown[0]!r}.")
    return AutoConfig.for_model(preset.model_type, **(fields | overrides))


def load_for_training(
    auto_class: Any, name: str | Path | None, config: PreTrainedConfig, new_head: bool = False
) -> Any:
    """A saved model, or without a `name` a new one. It is whole in every process, until an engine shards it.

    Its weights are float32, since most updates are too small to change a 16-bit number.
    """
    if is_int8(config):
        raise ValueError(f"{name} is an int8 model, which cannot be trained. Use the float model that it came from.")
    unset_hf_deepspeed_config()
    if name is None:
        return auto_class.from_config(config, dtype=torch.float32)
    # A file that stayed mapped could not be replaced on Windows, and the run may replace this one.
    options = {"dtype": torch.float32, "disable_mmap": True, "ignore_mismatched_sizes": new_head}
    with naming_damaged_files(name, WEIGHT_CHECKS), patch_environment(fsdp_cpu_ram_efficient_loading="false"):
        model, info = load_whole(auto_class, name, config=config, output_loading_info=True, **options)
    for key, *_ in info["mismatched_keys"]:
        if key.startswith(model.base_model_prefix + "."):
            raise ValueError(f"The config does not fit the saved tensor {key}.")
    model.name_or_path = model.config.name_or_path = str(name)
    return model


def load_trained(auto_class: Any, name: str | Path, config: Any = None, int8: bool = False, **options: Any) -> Any:
    """Load a model for inference, which must have all its weights, onto the default device, or as `int8` on the CPU."""
    config = config or load_config(name)
    device = default_device()
    if torch.is_autocast_enabled(device.type):
        if is_int8(config):
            raise ValueError(f"{name} is an int8 model, so its matmuls cannot be in bfloat16. Leave out --bf16.")
        options.setdefault("dtype", torch.float32)  # Only the matmuls are narrow, whatever type the file has.
    with naming_damaged_files(name, WEIGHT_CHECKS):
        model, info = load_whole(auto_class, name, config=config, output_loading_info=True, **options)
    missing = sorted(key for key in info["missing_keys"] if not key.endswith("mask_emb") or model.can_generate())
    if missing:
        saved = (config.architectures or ["model"])[0]
        raise ValueError(f"{name} is a {saved} and lacks the weights of {type(model).__name__}, such as {missing[0]}.")
    if is_int8(config):
        return model
    return quantize(model) if int8 else model.to(device)


def default_device() -> torch.device:
    """This process's device. Under `torchrun` without an accelerator, the processes join as CPU workers."""
    if not PartialState._shared_state:
        PartialState(cpu=uses_cpu())
    device: torch.device = PartialState().device
    return device


def check_vocabulary(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    if len(tokenizer) > config.vocab_size:
        raise ValueError(f"The tokenizer has {len(tokenizer)} tokens, but the model only {config.vocab_size}.")


def family_of(config: Any) -> str:
    """The `model_type` of our model that a variant derives from. Any other model keeps its own.

    It goes by the base classes' `model_type`, since a class may be a copy that came with a model as remote code.
    """
    inherited = (getattr(cls, "model_type", None) for cls in type(config).__mro__)
    return next((str(name) for name in inherited if name in FAMILIES), str(config.model_type))
