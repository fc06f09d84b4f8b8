"""Decoding one token from the KV cache. This is the only place that repeats a layer's arithmetic.

It serves both models, whose attention differs here only in the place of the norm.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..attention.masks import ALL, Mask
from ..attention.relative import Biases, split_heads
from .cached_recurrence import CachedRecurrence
from .cuda_graph import GraphedSteps
from .fast_modules import with_fast_ops
from .generation_state import Generation
from .kv_cache import LayerCache
from .layer_memory import attention_of, project


class DecoderLayer(NamedTuple):
    """The parts of one layer of either model."""

    attention: Any
    biases: Biases
    pre_norm: bool
    feed_forward: Any

    @classmethod
    def of(cls, layer: Any, shared_biases: Biases | None) -> "DecoderLayer":
        attention = attention_of(layer)
        biases = shared_biases or Biases(attention.r_w_bias, attention.r_r_bias)
        if "pos_ff" in layer._modules:
            return cls(attention, biases, attention.pre_lnorm, layer.pos_ff)
        return cls(attention, biases, False, layer.ff)

    def with_fast_ops(self, inputs: Tensor) -> "DecoderLayer":
        attention, feed_forward = with_fast_ops(self.attention, inputs), with_fast_ops(self.feed_forward, inputs)
        return self._replace(attention=attention, feed_forward=feed_forward)


class StepInputs(NamedTuple):
    """What changes from one step to the next. Q is 1, or 2 with XLNet's query stream. S is the number of slots."""

    streams: Tensor
    """[B, Q, C]"""
    slot: Tensor
    """[1] where the new token goes."""
    columns: Tensor
    """[B, Q, S] from `slot_columns`."""


def slot_columns(streams: Tensor, masks: Sequence[Mask], largest_distance: int) -> Tensor:
    """[B, Q, S] the index of each slot's position key, or -1 if the slot is hidden."""
    by_stream = []
    for mask in masks:
        columns = (largest_distance - mask.distances(ALL, ALL)).clamp_(0, largest_distance + 1)
        visible = mask.visible(ALL, ALL)
        by_stream.append((columns if visible is None else columns.where(visible, -1)).expand(len(streams), -1, -1))
    return torch.cat(by_stream, dim=1)


class Decoder:
    def __init__(
        self, layers: Sequence[nn.Module], shared_biases: Biases | None, generation: Generation | None
    ) -> None:
        self.layers = [DecoderLayer.of(layer, shared_biases) for layer in layers]
        wants_graph = generation is not None and generation.wants_cuda_graph
        self.graph = GraphedSteps(partial(decode_step, self.layers)) if wants_graph else None

    def step(self, recurrence: CachedRecurrence, streams: Tensor, masks: Sequence[Mask]) -> Tensor:
        """The last stream's output [B, 1, C]. It hands each layer's extended cache to `recurrence`."""
        assert recurrence.cache is not None
        keys = [
            recurrence.all_position_keys(depth, layer.attention, streams) for depth, layer in enumerate(self.layers)
        ]
        largest = recurrence.position_keys.encoding.distance_range[0]
        output, caches = self.compute(streams, masks, recurrence.cache.layers, keys, largest)
        for cache in caches:
            recurrence.keep(cache)
        return output

    def compute(
        self,
        streams: Tensor,
        masks: Sequence[Mask],
        caches: list[LayerCache],
        position_keys: list[Tensor],
        largest: int,
    ) -> tuple[Tensor, list[LayerCache]]:
        """The output, and the caches with the new token. `largest` is the distance of the first position key."""
        slot = torch.full((1,), masks[0].memory_len, device=streams.device)
        inputs = StepInputs(streams, slot, slot_columns(streams, masks, largest))
        if self.graph is not None:
            return self.graph.step(inputs, caches, position_keys)
        caches = [cache.extended(1) for cache in caches]
        layers = [layer.with_fast_ops(streams) for layer in self.layers]
        return decode_step(layers, inputs, [cache.parts() for cache in caches], position_keys), caches


def decode_step(
    layers: Sequence[DecoderLayer], inputs: StepInputs, buffers: Sequence[list[Tensor]], position_keys: Sequence[Tensor]
) -> Tensor:
    """One step whose shapes depend only on the buffers: each layer's states [B, S, C], keys and values [B, H, S, D]."""
    hidden, slot, columns = inputs
    is_hidden, columns = columns[:, None] < 0, columns[:, None].clamp(min=0)
    has_visible_key = ~is_hidden.all(dim=-1, keepdim=True)
    for layer, (states, keys, values), by_distance in zip(layers, buffers, position_keys, strict=True):
        projected = project(layer.attention, hidden, "qkv")
        queries, new_keys, new_values = (split_heads(part, keys.shape[1]) for part in projected)
        states.index_copy_(1, slot, hidden[:, :1].to(states.dtype))
        keys.index_copy_(2, slot, new_keys[:, :, :1].to(keys))
        values.index_copy_(2, slot, new_values[:, :, :1].to(values))
        keys, values, by_distance = keys.to(queries), values.to(queries), by_distance.to(queries)

        content_queries, position_queries = (queries + bias[:, None].to(queries) for bias in layer.biases[:2])
        position_term = torch.einsum("bhqd,hrd->bhqr", position_queries, by_distance[0])
        scores = position_term.gather(-1, columns.expand(*queries.shape[:2], -1, -1)).add_(content_queries @ keys.mT)
        scores = scores.mul_(keys.shape[-1] ** -0.5).masked_fill_(is_hidden, torch.finfo(scores.dtype).min)
        heads = (scores.softmax(dim=-1) @ values) * has_visible_key

        hidden = hidden + project(layer.attention, heads.transpose(1, 2).flatten(2), "o")[0]
        hidden = layer.feed_forward(hidden if layer.pre_norm else layer.attention.layer_norm(hidden))
    return hidden[:, -1:]
