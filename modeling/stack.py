"""Running a segment through the layers of either model, and keeping its memory and caches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from .layers import LayerPlan, Packing, RecurrentLayer
from .masks import Scope
from .memory import LayerMemory, Memory, Retention, take_positions
from .positions import DistanceRange
from .pretrained import CORES, ConfigField, RecurrentPreTrainedModel
from .processor import is_tracing
from .stamp import WeightStamp
from .track import Track

MAX_CACHED_LONE_SEGMENT = 1024
"""A longer bidirectional input without memory is taken to stand alone, and leaves no keys or values behind."""
DISTANCE_STEP = 128
"""Cached position keys grow in steps, so that a growing memory does not project them for every token."""


@dataclass(frozen=True)
class Segment:
    """One call's work."""

    hidden: Tensor
    """[B, T + P, C] the embedded content rows, then any query rows."""
    memory: Memory | None
    content: Scope
    mem_len: int | None
    """How much memory to keep. None keeps everything."""
    reuse_len: int | None = None
    query: Scope | None = None
    pooled: Tensor | None = None
    """[B] the one position of each row that the caller will read, which lets the layers skip work."""
    both_directions: bool = False
    shared_biases: tuple[Tensor, Tensor] | None = None
    head_mask: Tensor | None = None
    """[layers, H]"""


@dataclass(frozen=True)
class StackOutput:
    last: Tensor
    """The query rows [B, P, C] if there are any, the pooled ones [B, 1, C] if asked for, else the content [B, T, C]."""
    memory: Memory | None
    hidden_states: list[Tensor] | None
    """[B, T + P, C] the input of each layer, and the output of the last."""
    attentions: list[tuple[Tensor | None, ...]] | None
    """For each layer, each stream's weights."""


@dataclass(frozen=True)
class _PositionCache:
    stamp: WeightStamp
    distances: DistanceRange
    keys: list[Tensor | None]


class RecurrentStack(RecurrentPreTrainedModel):
    """The base of `TransfoXLModel` and `XLNetModel`."""

    mem_len = ConfigField()
    clamp_len = ConfigField()
    same_length = ConfigField()
    attn_type = ConfigField()
    d_model = ConfigField()
    n_layer = ConfigField()
    _position_cache: _PositionCache | None = None

    def _run_layers(
        self,
        modules: nn.ModuleList,
        dropout: nn.Module,
        segment: Segment,
        output_attentions: bool | None,
        output_hidden_states: bool | None,
    ) -> StackOutput:
        layers = cast(list[RecurrentLayer], list(modules))
        config, content, hidden = self.config, segment.content, segment.hidden
        output_attentions = config.output_attentions if output_attentions is None else output_attentions
        output_hidden_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        only_result = not (output_attentions or output_hidden_states)

        stamp = self._stamp(layers, segment)
        distances, position_keys = self._positions(segment, stamp)
        plan = LayerPlan(
            core=CORES["eager" if output_attentions else config._attn_implementation or "sdpa"],
            content=content,
            query=segment.query,
            position_keys=None,
            encodings=None if position_keys else dropout(distances.encode(config.d_model, hidden)),
            far=distances.far,
            caches=stamp is not None,
            packing=_packing(segment) if only_result else None,
            shared_biases=segment.shared_biases,
        )
        if plan.packing is not None:
            hidden = plan.packing.pack(hidden)
        pasts = _pasts(segment, len(layers), stamp)
        retention = _retention(segment)

        kept, hidden_states, attentions, new_position_keys = [], [], [], []
        for index, (layer, past) in enumerate(zip(layers, pasts, strict=True)):
            layer_input = hidden
            states = plan.padded(plan.content_rows(hidden)).detach() if retention else None
            if only_result and index == len(layers) - 1:
                hidden, plan = _narrow_to_result(hidden, plan, segment.pooled)
            if position_keys:
                plan = replace(plan, position_keys=position_keys[index])
            if segment.head_mask is not None:
                plan = replace(plan, head_mask=segment.head_mask[index])
            hidden, attended = layer(hidden, plan, past)
            if retention and states is not None:
                kept.append(retention.apply(_appended(attended.memory, states, plan.caches)))
            if output_hidden_states:
                hidden_states.append(layer_input)
            attentions.append(attended.weights)
            new_position_keys.append(attended.position_keys)

        if stamp is not None and not position_keys:
            self._position_cache = _PositionCache(stamp, distances, new_position_keys)
        return StackOutput(
            last=hidden if only_result else _result_rows(hidden, segment),
            memory=Memory._of(kept, retention.mask, stamp) if retention else None,
            hidden_states=[*hidden_states, hidden] if output_hidden_states else None,
            attentions=attentions if output_attentions else None,
        )

    def _stamp(self, layers: Sequence[RecurrentLayer], segment: Segment) -> WeightStamp | None:
        """The state of the weights, or None if this call must neither read nor write a cache."""
        scope = segment.content
        if is_tracing() or self.training or torch.is_grad_enabled():
            return None
        if not (scope.causal or scope.memory_len) and scope.segment_len > MAX_CACHED_LONE_SEGMENT:
            return None
        modules = (module for layer in layers for module in layer.sublayers()[0].cached_modules())
        return WeightStamp.of(modules, scope.device)

    def _positions(self, segment: Segment, stamp: WeightStamp | None) -> tuple[DistanceRange, list[Tensor | None]]:
        """The distances to encode, and each layer's keys for them if those are cached."""
        scope = segment.content
        near = -1 if scope.causal else -scope.segment_len
        needed = DistanceRange(scope.key_len, near, self.config.clamp_len, segment.both_directions)
        if stamp is None:
            return needed, []
        cache = self._position_cache
        if cache is not None and stamp.matches(cache.stamp) and cache.distances.covers(needed):
            if scope.evenly_spaced and segment.query is None and segment.pooled is None:
                return cache.distances, cache.keys
            # Queries that are not evenly spaced multiply the whole table, so cut it down.
            first, length = cache.distances.far - needed.far, needed.far - needed.near + 1
            return needed, [None if keys is None else keys.narrow(2, first, length) for keys in cache.keys]
        far = -(-needed.far // DISTANCE_STEP) * DISTANCE_STEP
        return replace(needed, far=far, near=near if scope.causal else near // DISTANCE_STEP * DISTANCE_STEP), []


def _packing(segment: Segment) -> Packing | None:
    """Skip padding only if the caller reads a pooled token, because otherwise its states are part of the output."""
    scope = segment.content
    if segment.pooled is None or scope.key_mask is None or is_tracing():
        return None
    real = scope.key_mask[:, scope.memory_len :].scatter(1, segment.pooled[:, None], True)
    return Packing(real.flatten().nonzero()[:, 0], real.shape[0], real.shape[1])


def _pasts(segment: Segment, depth: int, stamp: WeightStamp | None) -> list[LayerMemory]:
    hidden = segment.hidden
    if segment.memory is None:
        return [LayerMemory(Track(hidden.new_empty(0, hidden.shape[0], hidden.shape[2]), 0))] * depth
    return segment.memory._layers_valid_for(stamp)


def _retention(segment: Segment) -> Retention | None:
    scope = segment.content
    if segment.mem_len == 0:
        return None
    if not segment.reuse_len or segment.reuse_len < 0:
        return Retention.plan(scope.key_len, segment.mem_len, scope.key_mask)
    if scope.key_mask is None:
        reused = torch.sym_min(segment.reuse_len, scope.segment_len)
        return Retention.plan(scope.memory_len + reused, segment.mem_len, None)
    # Count each row's first `reuse_len` real tokens, wherever its padding is.
    past, real = scope.key_mask[:, : scope.memory_len], scope.key_mask[:, scope.memory_len :]
    reused_mask = torch.cat([past, real & (real.long().cumsum(dim=1) <= segment.reuse_len)], dim=1)
    limit = scope.memory_len + segment.reuse_len
    return Retention.plan(scope.key_len, torch.sym_min(limit, segment.mem_len or limit), reused_mask)


def _appended(memory: LayerMemory, states: Tensor, in_place: bool) -> LayerMemory:
    """Add a layer's inputs [B, T, C] to its past ones."""
    states = states.transpose(0, 1)
    if in_place:
        return replace(memory, states=memory.states.extended(states))
    return LayerMemory(Track(torch.cat([memory.states.data.to(states), states]), 0))


def _narrow_to_result(hidden: Tensor, plan: LayerPlan, pooled: Tensor | None) -> tuple[Tensor, LayerPlan]:
    """Make the last layer compute only the rows that are read. A pooled token becomes a query row that sees itself."""
    if plan.query is not None:
        return hidden, replace(plan, updates_content=False)
    if pooled is None:
        return hidden, plan
    hidden = plan.padded(hidden)
    hidden = torch.cat([hidden, take_positions(hidden, pooled[:, None])], dim=1)
    query = plan.content.at(pooled[:, None], sees_self=True)
    return hidden, replace(plan, query=query, updates_content=False, packing=None)


def _result_rows(hidden: Tensor, segment: Segment) -> Tensor:
    if segment.query is not None:
        return hidden[:, segment.content.segment_len :]
    return hidden if segment.pooled is None else take_positions(hidden, segment.pooled[:, None])
