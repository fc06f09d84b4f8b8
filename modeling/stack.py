"""Running a segment through the layers of either model, and keeping its memory and caches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from .attention.blocked import blocked_attention
from .attention.fused import fused_attention
from .attention.masks import Scope
from .attention.positions import DistanceRange
from .attention.scores import naive_attention
from .layers import Core, LayerPlan, RecurrentLayer
from .memory.position_cache import PositionCache, with_room
from .memory.recurrence import LayerMemory, Memory
from .memory.retention import Retention
from .memory.stamp import WeightStamp
from .memory.track import Track
from .padding import Packing, take_positions
from .pretrained import ConfigField, RecurrentPreTrainedModel
from .tracing import is_tracing

CORES: dict[str, Core] = {"eager": naive_attention, "sdpa": blocked_attention, "triton": fused_attention}
"""By `attn_implementation`."""
MAX_CACHED_LONE_SEGMENT = 1024
"""A longer bidirectional input without memory is taken to stand alone, and leaves no keys or values behind."""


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


class RecurrentStack(RecurrentPreTrainedModel):
    """The base of `TransfoXLModel` and `XLNetModel`."""

    mem_len = ConfigField()
    clamp_len = ConfigField()
    same_length = ConfigField()
    attn_type = ConfigField()
    d_model = ConfigField()
    n_layer = ConfigField()
    _position_cache: PositionCache | None = None

    def _run_layers(
        self,
        modules: nn.ModuleList,
        dropout: nn.Module,
        segment: Segment,
        output_attentions: bool | None,
        output_hidden_states: bool | None,
    ) -> StackOutput:
        layers, config = cast(list[RecurrentLayer], list(modules)), self.config
        output_attentions = config.output_attentions if output_attentions is None else output_attentions
        output_hidden_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        only_result = not (output_attentions or output_hidden_states)

        stamp = self._stamp(layers, segment.content)
        distances, cached_keys = self._positions(segment, stamp)
        packing = _packing(segment) if only_result else None
        shared_plan = LayerPlan(
            core=CORES["eager" if output_attentions else config._attn_implementation or "sdpa"],
            content=segment.content,
            query=segment.query,
            encodings=None if cached_keys else dropout(distances.encode(config.d_model, segment.hidden)),
            far=distances.far,
            caches=stamp is not None,
            packing=packing,
            shared_biases=segment.shared_biases,
        )
        retention = (
            None if segment.mem_len == 0 else Retention.plan(segment.content, segment.mem_len, segment.reuse_len)
        )

        hidden = segment.hidden if packing is None else packing.pack(segment.hidden)
        kept, hidden_states, attentions, position_keys = [], [hidden], [], []
        for index, (layer, past) in enumerate(zip(layers, _pasts(segment, len(layers), stamp), strict=True)):
            plan = replace(
                shared_plan,
                position_keys=cached_keys[index] if cached_keys else None,
                head_mask=None if segment.head_mask is None else segment.head_mask[index],
            )
            inputs = plan.content_rows(hidden)
            if only_result and index == len(layers) - 1:
                hidden, plan = _narrow_to_result(hidden, plan, segment.pooled)
            hidden, attended = layer(hidden, plan, past)
            if retention:
                kept.append(retention.next_memory(attended.memory, shared_plan.padded(inputs.detach())))
            if output_hidden_states:
                hidden_states.append(hidden)
            if attended.position_keys is not None:
                position_keys.append(attended.position_keys)
            attentions.append(attended.weights)

        if stamp is not None and not cached_keys:
            self._position_cache = PositionCache(stamp, distances, position_keys)
        return StackOutput(
            last=hidden if only_result else _result_rows(hidden, segment),
            memory=Memory._of(kept, retention.mask, stamp) if retention else None,
            hidden_states=hidden_states if output_hidden_states else None,
            attentions=attentions if output_attentions else None,
        )

    def _stamp(self, layers: Sequence[RecurrentLayer], scope: Scope) -> WeightStamp | None:
        """The state of the weights, or None if this call must neither read nor write a cache."""
        if is_tracing() or self.training or torch.is_grad_enabled():
            return None
        if not (scope.causal or scope.memory_len) and scope.segment_len > MAX_CACHED_LONE_SEGMENT:
            return None
        modules = (module for layer in layers for module in layer.sublayers()[0].cached_modules())
        return WeightStamp.of(modules, scope.device)

    def _positions(self, segment: Segment, stamp: WeightStamp | None) -> tuple[DistanceRange, list[Tensor]]:
        """The distances to encode, and each layer's keys for them if those are cached."""
        scope = segment.content
        near = -1 if scope.causal else -scope.segment_len
        needed = DistanceRange(scope.key_len, near, self.config.clamp_len, segment.both_directions)
        if stamp is None:
            return needed, []
        cache = self._position_cache
        if cache is not None and cache.serves(needed, stamp):
            return needed, cache.keys_for(needed)
        return with_room(needed), []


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
