"""Stand-ins for modules. They share the module's parameters, and compute the same in less time."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..attention.relative import Biases
from ..attention.segment import Segment
from ..checks import is_tracing
from ..layers import Attention, Layer, LayerParts, stand_in
from .cpu_ops import USES_ONEDNN, FastDropout, FastLinear, linear
from .extensions import Extensions
from .layer_kinds import is_bare

Part = TypeVar("Part", bound=nn.Module | Attention)
LARGE_INPUT = 2**15
"""With fewer numbers than this, an activation in place saves less time than the stand-ins take to build."""


def with_faster_layers(layers: list[Layer], hidden: Tensor, segment: Segment) -> list[Layer]:
    if not hidden.is_cpu:
        return with_merged_weights(layers, segment)
    may_overwrite = not torch.is_grad_enabled() and hidden.numel() >= LARGE_INPUT
    return [with_fast_ops(layer, hidden, layer.parts().dense if may_overwrite else ()) for layer in layers]


def with_fast_ops(module: Part, inputs: Tensor, dense: Sequence[nn.Module] = ()) -> Part:
    """A stand-in with the faster operations for a CPU, or the module itself where there is nothing to gain.

    Args:
        dense: That of a layer's `LayerParts`, if its activation is to work in place.
    """
    if is_tracing() or not inputs.is_cpu or not (module.training or USES_ONEDNN or inputs.numel() >= LARGE_INPUT):
        return module
    # Nobody else holds the output of a linear layer, so the activation may overwrite it.
    activation = dense[1] if dense and hasattr(dense[0], "in_features") else None

    def faster(part: nn.Module) -> nn.Module:
        # PEFT's wrapper of a parameter swaps that parameter during the call, which a stand-in would miss.
        if not is_bare(part) or "parameter_name" in vars(part):
            return part
        if part is activation:
            return stand_in(part, forward=partial(_activate, part))
        copy = stand_in(part, faster, **({"matmul": linear} if USES_ONEDNN and hasattr(type(part), "matmul") else {}))
        if type(part) is nn.Linear or (type(part) is nn.Dropout and part.training):
            copy.__class__ = FastLinear if type(part) is nn.Linear else FastDropout
        return copy

    return cast(Part, faster(cast(nn.Module, module)))


def _activate(activation: nn.Module, inputs: Tensor) -> Tensor:
    outputs = Extensions.activate_in_place(activation, inputs)
    return cast(Tensor, activation(inputs) if outputs is None else outputs)


def with_merged_weights(layers: list[Layer], segment: Segment) -> list[Layer]:
    """Stand-ins that do one operation for all layers, since a short input on a GPU is limited by kernel launches.

    The layers' gradients are then ready only at the end of the backward pass. So DDP could not send them while it
    computes, and gradient checkpointing could not run one layer's backward pass alone.
    """
    if segment.encodings is None or not all(is_bare(one) and hasattr(one, "gradient_checkpointing") for one in layers):
        return layers
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if torch.is_grad_enabled() and (is_distributed or any(layer.gradient_checkpointing for layer in layers)):
        return layers
    parts: list[LayerParts] = [layer.parts() for layer in layers]
    methods: list[dict[str, Any]] = [{} for _ in layers]
    if weights := _matrices(parts, "r"):
        keys = (segment.encodings @ torch.cat(weights, dim=1)).split([weight.shape[1] for weight in weights], dim=-1)
        for own, own_keys in zip(methods, keys, strict=True):
            own["position_keys"] = lambda _, keys=own_keys: keys
        if segment.mask.segment_ids is not None:
            for own, biases in zip(methods, _stacked_biases(parts, keys[0].dtype), strict=False):
                own["biases"] = lambda biases=biases: biases
    if segment.query_mask is None and (weights := _matrices(parts, "qkv")):
        merged, device = torch.cat(weights, dim=1), weights[0].device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):  # One cast for all layers.
            merged = merged.to(torch.get_autocast_dtype(device)) if merged.dtype == torch.float32 else merged
        sizes = [3 * weight.shape[1] for weight in weights[::3]]
        for own, layer, weight in zip(methods, parts, merged.split_with_sizes(sizes, dim=1), strict=True):
            own["project"] = partial(_project_at_once, layer.attention, weight)
    attentions: dict[object, dict[str, Any]] = {layer.attention: own for layer, own in zip(parts, methods, strict=True)}
    return [
        stand_in(one, lambda part: stand_in(part, **attentions[part]) if part in attentions else part) for one in layers
    ]


def _matrices(layers: Sequence[LayerParts], names: str) -> list[Tensor]:
    """These projections of each layer as [inputs, outputs]. The list is empty unless all are plain weights."""
    matrices = []
    for weight in (layer.projections.get(name) for layer in layers for name in names):
        if type(weight) is nn.Linear and weight.bias is None and is_bare(weight) and names == "r":
            weight = weight.weight
        if not isinstance(weight, Tensor):
            return []
        matrices.append(weight.t())
    return matrices


def _project_at_once(attention: Attention, weight: Tensor, hidden: Tensor, context: Tensor) -> Sequence[Tensor]:
    return (hidden @ weight).chunk(3, dim=-1) if hidden is context else attention.project(hidden, context)


def _stacked_biases(layers: Sequence[LayerParts], dtype: torch.dtype) -> list[Biases]:
    """XLNet's biases, with what `blocked_attention` derives from them. None if the layers differ in shape."""
    biases: list[Any] = [layer.attention.biases() for layer in layers]
    if len({own.segment_keys.shape for own in biases}) > 1:
        return []
    for_queries = torch.stack([bias for own in biases for bias in own[:3]]).to(dtype).split(3)
    same, other = torch.stack([own.segment_keys for own in biases]).unbind(1)
    stacked = zip(for_queries, (other - same).to(dtype), strict=True)
    return [own._replace(stacked=pair) for own, pair in zip(biases, stacked, strict=True)]
