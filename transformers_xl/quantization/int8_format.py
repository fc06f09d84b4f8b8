"""Saving and loading int8 models, as one of transformers' quantization methods.

transformers skips a method that it does not know, and would fill the layers with random weights. So beside its int8
tensors, each layer is saved with a `weight` of one NaN. Without this package, its wrong shape stops the loading.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..modeling.xlnet.model import attention_modules
from ..modeling.xlnet.projections import use_linear_layers
from .int8_linear import Int8Linear

METHOD = "transformers_xl_int8"


def is_int8(config: object) -> bool:
    """Whether this is the config of a model from `quantize`."""
    settings = getattr(config, "quantization_config", None) or {}
    return bool(dict(settings).get("quant_method") == METHOD)


class Int8Config(QuantizationConfigMixin):
    """The method has no options. Which layers are int8 is read from the saved tensors."""

    def __init__(self, **unused: object) -> None:
        self.quant_method: Any = METHOD


class Int8Quantizer(HfQuantizer):
    requires_calibration = True  # transformers then refuses to apply it to a float checkpoint. `quantize` does that.

    @property
    def is_trainable(self) -> bool:
        return False

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
        guards = {f"{name}.weight": torch.tensor([torch.nan]) for name in _int8_layers(model)}
        return model.state_dict() | guards, {}

    def update_device_map(self, device_map: Any) -> None:
        devices = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if devices - {"cpu"}:
            raise ValueError(f"An int8 model runs on the CPU, not on {min(devices - {'cpu'})}. Leave out device_map.")

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **unused: object
    ) -> None:
        """The hook in which a quantizer replaces layers. A new head, which the checkpoint lacks, stays in floats."""
        prefix = f"{model.base_model_prefix}."
        files = checkpoint_files or ()
        saved = {name.removeprefix(prefix): shape for file in files for name, shape in _tensor_shapes(file).items()}

        def is_saved(name: str, tensor: str) -> bool:
            return f"{name.removeprefix(prefix)}.{tensor}" in saved

        def is_int8_layer(name: str) -> bool:
            """Also if it has lost its weights, which is refused below. transformers 5.17 would load their guard."""
            return is_saved(name, "int8_weight") or (is_saved(name, "scale") and is_saved(name, "weight"))

        for name, attention in attention_modules(model).items():
            if is_int8_layer(f"{name}.q"):
                use_linear_layers(attention)
        for name, _ in model.named_parameters():
            if is_int8_layer(name):
                raise ValueError(f"{name} cannot be int8 in this class. Load the model with an Auto class.")
        layers = {name: layer for name, layer in model.named_modules() if is_int8_layer(name)}
        if not layers:
            raise ValueError("The config says that the model is int8, but it has no safetensors file with int8 layers.")
        for name, layer in layers.items():
            model.set_submodule(name, int8 := Int8Linear.like(layer))
            for tensor in int8.state_dict():
                if not is_saved(name, tensor):
                    raise ValueError(f"The int8 checkpoint is damaged: it lacks {name}.{tensor}.")
            for tensor, value in int8.state_dict().items():
                if (shape := saved[f"{name.removeprefix(prefix)}.{tensor}"]) != list(value.shape):
                    raise ValueError(
                        f"The saved {name}.{tensor} has the shape {shape}, and the config needs {list(value.shape)}. "
                        "An int8 layer cannot be drawn anew: change the float model, and quantize that."
                    )

        guards = [name.removesuffix("int8_weight") + "weight" for name in saved if name.endswith(".int8_weight")]
        ignored = {rf"(^|\.){re.escape(name)}$" for name in guards}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ignored}
        model.all_tied_weights_keys = {  # An int8 layer has its own copy of a tied weight.
            target: source
            for target, source in model.all_tied_weights_keys.items()
            if not any(name.rpartition(".")[0] in layers for name in (target, source))
        }

    def _process_model_after_weight_loading(self, model: Any, **unused: object) -> None:
        """The hook in which a quantizer finishes its layers."""
        for name, layer in _int8_layers(model).items():
            if fault := layer.fault_in(layer.int8_weight):
                raise ValueError(f"The int8 checkpoint is damaged: {name}.{fault}")
            layer.sum_rows()
        model.requires_grad_(False)
        model.is_quantized = False  # Trainer would refuse even to evaluate it. The layers refuse training themselves.
        mark_as_int8(model)


def mark_as_int8(model: nn.Module) -> None:
    """Make `save_pretrained` write this format, for the model and for each model inside it."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and _int8_layers(part):
            part.config.quantization_config = Int8Config()
            part.hf_quantizer = Int8Quantizer(part.config.quantization_config)  # type: ignore[assignment]


def _int8_layers(model: nn.Module) -> dict[str, Int8Linear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Int8Linear)}


def _tensor_shapes(file: str) -> dict[str, list[int]]:
    if not str(file).endswith(".safetensors"):
        return {}
    with safe_open(file, framework="pt") as tensors:
        return {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
