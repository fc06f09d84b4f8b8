"""Decoding one token from the KV cache. This is the only place that repeats a layer's arithmetic.

It serves both models, whose attention differs here only in the place of the norm.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..attention.masks import Mask
from ..attention.relative import Biases, split_heads
from .cached_recurrence import CachedRecurrence
from .cuda_graph import GraphedSteps
from .kv_cache import LayerCache
from .layer_memory import attention_of, project

Function = Callable[[Tensor], Tensor]


class DecoderLayer(NamedTuple):
    """The parts of one layer of either model."""

    attention: Any
    biases: Biases
    output_projection: Function
    pre_norm: bool
    feed_forward: Any

    @classmethod
    def of(cls, layer: Any, shared_biases: Biases | None) -> "DecoderLayer":
        attention = attention_of(layer)
        biases = shared_biases or Biases(attention.r_w_bias, attention.r_r_bias)
        if "pos_ff" in layer._modules:
            return cls(attention, biases, attention.o_net, attention.pre_lnorm, layer.pos_ff)
        return cls(attention, biases, partial(attention.projection, "o"), False, layer.ff)


class StepInputs(NamedTuple):
    """What changes from one step to the next. Q is 1, or 2 with XLNet's query stream. S is the number of slots."""

    streams: Tensor
    """[B, Q, C]"""
    slot: Tensor
    """[1] where the new token goes."""
    visible: Tensor
    """[B or 1, 1, Q, S]"""
    columns: Tensor
    """[B or 1, 1, Q, S] the index of each slot's position key."""

    @classmethod
    def of(cls, streams: Tensor, masks: Sequence[Mask], largest_distance: int) -> "StepInputs":
        shape, device = (len(streams), 1, masks[0].key_len), streams.device
        rules = [mask.visible() for mask in masks]
        visible = [streams.new_ones(shape, dtype=torch.bool) if rule is None else rule.expand(shape) for rule in rules]
        distances = torch.cat([mask.distances().expand(shape) for mask in masks], dim=1)
        slot = torch.full((1,), masks[0].memory_len, device=device)
        columns = (largest_distance - distances).clamp_(0, largest_distance + 1)
        return cls(streams, slot, torch.cat(visible, dim=1)[:, None], columns[:, None])


class Decoder:
    def __init__(self, layers: Sequence[nn.Module], shared_biases: Biases | None, wants_cuda_graph: bool) -> None:
        self.layers = [DecoderLayer.of(layer, shared_biases) for layer in layers]
        self.graph = GraphedSteps(partial(decode_step, self.layers)) if wants_cuda_graph else None

    def step(self, recurrence: CachedRecurrence, streams: Tensor, masks: Sequence[Mask]) -> Tensor:
        """The last stream's output [B, 1, C]. It hands each layer's extended cache to `recurrence`."""
        assert recurrence.cache is not None
        position_keys = [
            recurrence.all_position_keys(depth, layer.attention, streams) for depth, layer in enumerate(self.layers)
        ]
        inputs = StepInputs.of(streams, masks, recurrence.position_keys.encoding.distance_range[0])
        caches: list[LayerCache] = recurrence.cache.layers
        if self.graph is not None:
            output, caches = self.graph.step(inputs, caches, position_keys)
        else:
            caches = [cache.extended(1) for cache in caches]
            output = decode_step(self.layers, inputs, [cache.parts() for cache in caches], position_keys)
        for cache in caches:
            recurrence.keep(cache)
        return output


def decode_step(
    layers: Sequence[DecoderLayer], inputs: StepInputs, buffers: Sequence[list[Tensor]], position_keys: Sequence[Tensor]
) -> Tensor:
    """One step whose shapes depend only on the buffers: each layer's states [B, S, C], keys and values [B, H, S, D]."""
    hidden, slot, visible, columns = inputs
    is_hidden, has_visible_key = ~visible, visible.any(dim=-1, keepdim=True)
    for layer, (states, keys, values), by_distance in zip(layers, buffers, position_keys, strict=True):
        projected = project(layer.attention, hidden, "qkv")
        queries, new_keys, new_values = (split_heads(part, keys.shape[1]) for part in projected)
        states.index_copy_(1, slot, hidden[:, :1].to(states.dtype))
        keys.index_copy_(2, slot, new_keys[:, :, :1])
        values.index_copy_(2, slot, new_values[:, :, :1])

        content_queries, position_queries = (queries + bias[:, None].to(queries) for bias in layer.biases[:2])
        position_term = torch.einsum("bhqd,hrd->bhqr", position_queries, by_distance[0])
        scores = position_term.gather(-1, columns.expand(*queries.shape[:2], -1, -1)).add_(content_queries @ keys.mT)
        scores = scores.mul_(keys.shape[-1] ** -0.5).masked_fill_(is_hidden, torch.finfo(scores.dtype).min)
        heads = (scores.softmax(dim=-1) @ values) * has_visible_key

        hidden = hidden + layer.output_projection(heads.transpose(1, 2).flatten(2))
        hidden = layer.feed_forward(hidden if layer.pre_norm else layer.attention.layer_norm(hidden))
    return hidden[:, -1:]
