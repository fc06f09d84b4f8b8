"""Decoding one token from the KV cache. This is the only place that repeats a layer's arithmetic.

It serves both models, whose attention differs here only in the place of the norm.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..attention.masks import ALL
from ..attention.relative import Biases
from ..attention.segment import Segment, split_heads
from ..layers import LayerParts
from ..memory.kv_cache import KVBuffer, KVCache, LayerCache
from .fast_modules import with_fast_ops

STEPS_PER_CAPTURE = 256


class StepInputs(NamedTuple):
    """What changes from one step to the next. Q is 1, or 2 with XLNet's query stream. S is the number of slots."""

    streams: Tensor
    """[B, Q, C]"""
    slot: Tensor
    """[1] where the new token goes."""
    columns: Tensor
    """[B, Q, S] the index of each slot's position key, or -1 if the slot is hidden."""


class Decoder:
    """Holds what the steps of some bare layers have in common."""

    graph: "GraphedSteps | None" = None
    last_columns: tuple[object, Tensor] | None = None

    def __init__(self, layers: Sequence[LayerParts], shared_biases: Biases | None, is_reused: bool = False) -> None:
        self.layers, self.shared_biases, self.is_reused = layers, shared_biases, is_reused
        self.biases = [shared_biases or layer.attention.biases() for layer in layers]

    def for_many_steps(self, wants_graph: bool) -> "Decoder":
        """For one `generate`. No weight changes in it, so a CUDA graph or a 16-bit copy of the weights can pay."""
        decoder = type(self)(self.layers, self.shared_biases, is_reused=True)
        decoder.graph = GraphedSteps(decoder) if wants_graph else None
        return decoder

    def fingerprint(self, probe: Tensor) -> Tensor | None:
        """That of `CacheLookup`, if this decoder has a faster way to it than the layers' own projections."""
        return None

    def step(self, streams: Sequence[Tensor], segment: Segment, cache: KVCache) -> tuple[Tensor, list[LayerCache]]:
        """The last stream's output [B, 1, C], and each layer's cache with the new token."""
        hidden, largest = torch.cat(list(streams), dim=1), cache.position_keys.encoding.distance_range[0]
        return self.compute(hidden, self._columns(segment, largest, len(hidden)), cache)

    def _columns(self, segment: Segment, largest: int, batch: int) -> Tensor:
        """Those of `StepInputs`. Once the memory is full, a mask that holds only numbers is the same in each step."""
        is_plain = segment.query_mask is None and not any(map(torch.is_tensor, vars(segment.mask).values()))
        key, last, by_stream = (segment.mask, largest, batch) if is_plain else None, self.last_columns, []
        if key and last and last[0] == key:
            return last[1]
        for mask in filter(None, (segment.mask, segment.query_mask)):
            # All distances past `clamp_len` read the same position key, which then stays in the CPU's cache.
            first = max(0, largest - mask.clamp_len) if mask.clamp_len > 0 else 0
            columns, visible = (largest - mask.distances(ALL, ALL)).clamp_(first, largest + 1), mask.visible(ALL, ALL)
            by_stream.append((columns if visible is None else columns.where(visible, -1)).expand(batch, -1, -1))
        last = self.last_columns = key, torch.cat(by_stream, dim=1)
        return last[1]

    def compute(self, streams: Tensor, columns: Tensor, cache: KVCache) -> tuple[Tensor, list[LayerCache]]:
        """The output, and the caches with the new token. `streams` may be overwritten."""
        inputs = StepInputs(streams, torch.full((1,), columns.shape[-1] - 1, device=streams.device), columns)
        keys = [cache.position_keys.of(depth, layer.attention, streams) for depth, layer in enumerate(self.layers)]
        if self.graph is not None:
            return self.graph.step(inputs, cache.layers, keys)
        caches = [own.extended(1) for own in cache.layers]
        return decode_step(self, inputs, [own.parts() for own in caches], keys), caches


def decode_step(
    decoder: Decoder, inputs: StepInputs, buffers: Sequence[list[Tensor]], position_keys: Sequence[Tensor]
) -> Tensor:
    """One step whose shapes depend only on the buffers: each layer's states [B, S, C], keys and values [B, H, S, D]."""
    hidden, slot, columns = inputs
    is_hidden, columns = columns[:, None] < 0, columns[:, None].clamp(min=0)
    has_visible_key = ~is_hidden.all(dim=-1, keepdim=True)
    is_hidden = is_hidden & has_visible_key  # A row of minus infinity would become NaN.
    by_layer = zip(decoder.layers, decoder.biases, buffers, position_keys, strict=True)
    for layer, biases, (states, keys, values), by_distance in by_layer:
        attention, feed_forward = with_fast_ops(layer.attention, hidden), with_fast_ops(layer.feed_forward, hidden)
        queries, new_keys, new_values = (split_heads(part, keys.shape[1]) for part in attention.project(hidden, hidden))
        states.index_copy_(1, slot, hidden[:, :1].to(states.dtype))
        keys.index_copy_(2, slot, new_keys[:, :, :1].to(keys))
        values.index_copy_(2, slot, new_values[:, :, :1].to(values))
        keys, values, by_distance = keys.to(queries), values.to(queries), by_distance.to(queries)

        content_queries, position_queries = (queries + bias[:, None].to(queries) for bias in biases[:2])
        position_term = torch.einsum("bhqd,hrd->bhqr", position_queries, by_distance[0])
        scores = position_term.gather(-1, columns.expand(*queries.shape[:2], -1, -1)).add_(content_queries @ keys.mT)
        scores = scores.mul_(keys.shape[-1] ** -0.5).masked_fill_(is_hidden, -torch.inf)
        heads = (scores.softmax(dim=-1) @ values) * has_visible_key

        hidden = hidden + attention.output(heads.transpose(1, 2).flatten(2))
        hidden = feed_forward(hidden if layer.pre_norm else attention.layer_norm(hidden))
    return hidden[:, -1:]


class GraphedSteps:
    """The step as a CUDA graph, so that the GPU does not wait for Python between its many small kernels.

    It is replayed on buffers with spare slots, and captured again when they are full.
    The graph attends over all slots of the buffers, and its inputs say which ones are visible. It only appends, so the
    `mems` of earlier steps stay as they are.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.buffers: list[KVBuffer] = []
        self.position_keys: Sequence[Tensor] = []

    def step(
        self, inputs: StepInputs, caches: Sequence[LayerCache], position_keys: Sequence[Tensor]
    ) -> tuple[Tensor, list[LayerCache]]:
        """The output [B, 1, C] for the `StepInputs`, and each layer's cache with the new token."""
        is_captured = self._fits(inputs, caches[0], position_keys)
        start, stop = caches[0][1:] if is_captured else (0, caches[0].stop - caches[0].start)
        if not is_captured:
            self._allocate(inputs, caches, position_keys)
        self.inputs.streams.copy_(inputs.streams)
        self.inputs.slot.fill_(stop)
        self.inputs.columns.fill_(-1)[..., start : stop + 1] = inputs.columns
        if not is_captured:
            self._run()  # The libraries must start outside the graph. Running a step twice changes nothing.
            self.replay = record_graph(self._run, inputs.streams.device)
        self.replay()
        for buffer in self.buffers:
            buffer.filled = stop + 1
        return self.output.clone(), [LayerCache(buffer, start, stop + 1) for buffer in self.buffers]

    def _fits(self, inputs: StepInputs, first: LayerCache, position_keys: Sequence[Tensor]) -> bool:
        buffer = first.buffer
        if not self.buffers or buffer is not self.buffers[0] or not first.stop == buffer.filled < buffer.capacity:
            return False
        return position_keys[0] is self.position_keys[0] and inputs.streams.shape == self.inputs.streams.shape

    def _allocate(self, inputs: StepInputs, caches: Sequence[LayerCache], position_keys: Sequence[Tensor]) -> None:
        capacity = caches[0].stop - caches[0].start + STEPS_PER_CAPTURE
        self.buffers = [LayerCache.copy_of(cache.parts(), 0, layout=(capacity, 0)).buffer for cache in caches]
        self.position_keys = position_keys
        for part in (part for buffer in self.buffers for part in buffer.parts):
            part[..., -STEPS_PER_CAPTURE:, :] = 0  # A weight of zero would not hide a NaN in a spare slot.
        columns = inputs.columns.new_empty(*inputs.columns.shape[:-1], capacity)
        self.inputs = StepInputs(inputs.streams.clone(), inputs.slot.clone(), columns)

    def _run(self) -> None:
        self.output = decode_step(
            self.decoder, self.inputs, [buffer.parts for buffer in self.buffers], self.position_keys
        )


def record_graph(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph.replay
