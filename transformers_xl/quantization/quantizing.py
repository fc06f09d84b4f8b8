"""An int8 copy of a model, for inference on a CPU."""

import copy
from typing import NoReturn, TypeVar

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..modeling.transfo_xl.adaptive import AdaptiveSoftmax
from ..modeling.xlnet.model import attention_modules
from ..modeling.xlnet.projections import PROJECTIONS, to_linear
from .int8_format import mark_as_int8
from .int8_linear import Int8Linear

Model = TypeVar("Model", bound=nn.Module)


def quantize(model: Model) -> Model:
    """A copy of `model` whose linear layers multiply in int8, for inference on a CPU. `model` itself stays as it is.

    The copy is called like the original, `mems` and `generate` included. It cannot be trained or moved to a GPU.
    `save_pretrained` and `push_to_hub` store it in int8, and `from_pretrained` loads it after `import transformers_xl`.

    Args:
        model: Any model made of `nn.Linear`, with its weights on the CPU.
    """
    for name, parameter in model.named_parameters():
        if not parameter.is_cpu:
            raise ValueError(f"int8 is for the CPU, but {name} is on {parameter.device}. Load the model on the CPU.")
    # With the new layers in its memo, `deepcopy` puts them wherever the old ones were and copies no float matrix.
    layers = {id(layer): Int8Linear.like(layer) for layer in _replaceable_layers(model)}
    projections = {
        (prefix, name): kernel
        for prefix, attention in attention_modules(model).items()
        for name in PROJECTIONS
        if isinstance(kernel := getattr(attention, name), nn.Parameter)
    }
    if not layers and not any(isinstance(module, Int8Linear) for module in model.modules()):
        raise ValueError(f"{type(model).__name__} has no plain nn.Linear layer to quantize.")
    quantized = copy.deepcopy(model, {id(kernel): kernel for kernel in projections.values()} | layers)
    for (prefix, name), kernel in projections.items():
        delattr(attention := quantized.get_submodule(prefix), name)
        setattr(attention, name, Int8Linear(to_linear(name, kernel), None))
    quantized.eval().requires_grad_(False)
    mark_as_int8(quantized)
    has_adapters = any(hasattr(module, "peft_config") for module in quantized.modules())
    for module in quantized.modules():
        if has_adapters or not isinstance(module, PreTrainedModel):  # Their own formats would lose the int8 layers.
            savers = [name for name in ("save_pretrained", "push_to_hub") if hasattr(module, name)]
            vars(module).update(dict.fromkeys(savers, _refuse_saving))
    return quantized


def _replaceable_layers(model: nn.Module) -> list[nn.Linear | Conv1D]:
    """The layers that are no more than a product. A subclass or a hook may compute anything."""
    # A table that several clusters share is read a slice at a time, which beats reading all of it in int8.
    sliced = {
        softmax.out_layers[0]
        for softmax in model.modules()
        if isinstance(softmax, AdaptiveSoftmax) and len(softmax.out_layers) < len(softmax.config.clusters)
    }
    return [
        layer
        for layer in model.modules()
        if (type(layer) is nn.Linear or type(layer) is Conv1D)
        and not (layer in sliced or layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))
    ]


def _refuse_saving(*args: object, **kwargs: object) -> NoReturn:
    raise ValueError(
        "Only a transformers model without adapters can be saved in int8. Merge any adapters before `quantize`, or "
        "save the float model and quantize it after loading."
    )
