"""Fewer and larger matmuls for a GPU, where a short input is limited by the number of kernel launches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..attention.masks import Mask
from ..attention.relative import split_heads
from .layer_kinds import is_bare
from .layer_memory import attention_of


def may_merge_layers(layers: Sequence[nn.Module], states: Tensor) -> bool:
    """Whether one operation may read the weights of all layers.

    Their gradients are then ready only at the end of the backward pass. So DDP could not send them while it computes,
    and gradient checkpointing could not run one layer's backward pass alone.
    """
    if states.is_cpu or not all(is_bare(layer) and hasattr(layer, "gradient_checkpointing") for layer in layers):
        return False
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not (torch.is_grad_enabled() and (is_distributed or any(layer.gradient_checkpointing for layer in layers)))


def merged_qkv_weights(layers: Sequence[nn.Module]) -> Sequence[Tensor] | None:
    """[C, 3 * H * D] for each layer, or None unless q, k and v are separate plain parameters."""
    weights: list[Any] = [attention_of(layer)._parameters.get(name) for layer in layers for name in "qkv"]
    if any(weight is None for weight in weights):
        return None
    merged = _in_autocast_dtype(torch.cat([weight.flatten(1) for weight in weights], dim=1))
    return merged.split_with_sizes([3 * weight[0].numel() for weight in weights[::3]], dim=1)


def merged_position_keys(layers: Sequence[nn.Module], positions: Tensor) -> list[Tensor] | None:
    """[G, H, R, D] for each layer, from one matmul on the encodings [G, R, C]. None unless the weights are plain."""
    attentions, weights = [attention_of(layer) for layer in layers], []
    for attention in attentions:
        if (weight := attention._parameters.get("r")) is not None:
            weights.append(weight.flatten(1))
        elif type(linear := attention._modules.get("r_net")) is nn.Linear and linear.bias is None and is_bare(linear):
            weights.append(linear.weight.t())
        else:
            return None
    keys = (positions @ torch.cat(weights, dim=1)).split([weight.shape[1] for weight in weights], dim=-1)
    return [split_heads(part, attention.n_head) for part, attention in zip(keys, attentions, strict=True)]


def share_stacked_biases(layers: Sequence[nn.Module], mask: Mask, dtype: torch.dtype) -> None:
    """Compute for all layers at once what `blocked_attention` derives from XLNet's biases, and leave it in `mask`."""
    attentions, names = [attention_of(layer) for layer in layers], ("r_w_bias", "r_r_bias", "r_s_bias")
    if mask.segment_ids is None or len({attention.seg_embed.shape for attention in attentions}) > 1:
        return
    biases = torch.stack([getattr(attention, name) for attention in attentions for name in names]).to(dtype)
    same, other = torch.stack([attention.seg_embed for attention in attentions]).unbind(1)
    for attention, *parts in zip(attentions, biases.split(len(names)), (other - same).to(dtype), strict=True):
        mask.shared[id(attention.r_w_bias)] = parts


def _in_autocast_dtype(weights: Tensor) -> Tensor:
    """One cast for all layers, in place of one in each."""
    device = weights.device.type
    is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return weights.to(torch.get_autocast_dtype(device)) if is_cast and weights.dtype == torch.float32 else weights
