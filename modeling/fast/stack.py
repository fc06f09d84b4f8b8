"""The fast path. It calls the model's own layers, but gives them less to do."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..attention.masks import Mask
from ..attention.relative import Attend, encode_distances
from ..memory import Memory
from ..memory.recurrence import Recurrence
from ..padding import take_positions
from .cached_recurrence import CachedRecurrence, is_own_cache
from .extensions import Extensions
from .fast_modules import with_fast_ops
from .fingerprint import fingerprint_of
from .generation_state import Generation
from .layer_kinds import LayerKind
from .layer_memory import LayerMemory, project_positions
from .packing import Packing

MIN_SHARED_DISTANCES = 256
"""Fewer position keys than this are projected in about the time that a fingerprint takes."""


@dataclass
class FastPath:
    model: Any
    layers: nn.ModuleList
    dropout: nn.Module
    recurrence: Recurrence
    kind: LayerKind
    generation: Generation | None
    pooled: Tensor | None
    """[B] the only position of each row that the caller will read."""

    def run(
        self, streams: list[Any], attend: Attend, last_argument: Any, bi_data: bool = False
    ) -> tuple[Tensor, Memory | None]:
        """The last layer's output, after the model's dropout, and the next `mems`.

        Args:
            streams: The first arguments of a layer: the content stream [B, T, C], and for XLNet the query stream.
            last_argument: The last one: Transformer-XL's shared biases, or the mask of XLNet's query stream.
        """
        content, query = streams[0], streams[1] if len(streams) > 1 else None
        layers = [with_fast_ops(layer, content) for layer in self.layers]
        cached = self._cached_recurrence(layers, content, query is not None, bi_data)
        if cached is not None and (output := self._decode(cached, layers, content, query, last_argument)) is not None:
            return self.dropout(output), cached.next_mems()

        uses_cache = cached is not None and self._needs_kv_cache(query is not None)
        memories = cached.memories if cached is not None and uses_cache else self._memories(cached, content, bi_data)
        mask, packing = self.recurrence.mask, None
        pooled = None if self.pooled is None or query is not None else self.pooled[:, None].to(mask.device)
        # Variational dropout draws one mask for each row, so it needs the rows as they are.
        if pooled is not None and not getattr(self.model.config, "variational_dropout", False):
            packing = Packing.of(mask, pooled)
        if packing is not None:
            streams = [packing.pack(content), *streams[1:]]

        for depth, (layer, memory) in enumerate(zip(layers, memories, strict=True)):
            segment, memory.packing = streams[0], packing
            memory.updates_few_positions = depth == len(layers) - 1 and not (pooled is None and query is None)
            if not memory.updates_few_positions:
                layer_attend = attend if packing is None else packing.around(attend)
                *streams, context, _ = layer(*streams, memory, None, mask, layer_attend, last_argument)
            elif pooled is None:  # Nobody reads the last layer's content stream, so the query stream takes its place.
                *streams, context, _ = layer(streams[1], None, memory, segment, last_argument, attend, None)
            else:
                streams[0] = take_positions(memory.padded(segment), pooled)
                pooled_mask = mask.for_queries_at(pooled, sees_self=True)
                *streams, context, _ = layer(*streams, memory, segment, pooled_mask, attend, last_argument)
            if cached is not None and uses_cache:
                cached.keep(context)
            elif self.recurrence.keeps_memory:
                self._keep(memory, segment, may_be_callers=depth == 0)

        output = with_fast_ops(self.dropout, content)(streams[0])
        mems = cached.next_mems() if cached is not None and uses_cache else self.recurrence.next_mems()
        return output if pooled is None else output.expand_as(content), mems

    def _needs_kv_cache(self, has_query_stream: bool) -> bool:
        """A classifier's first input mostly stands alone, and so does a bidirectional one that predicts nothing."""
        if self.recurrence.memory is not None:
            return True
        is_continued = has_query_stream or (self.recurrence.mask.causal and self.pooled is None)
        return self.recurrence.keeps_memory and is_continued

    def _cached_recurrence(
        self, layers: list[Any], content: Tensor, has_query_stream: bool, bi_data: bool
    ) -> CachedRecurrence | None:
        """None if this call can use neither cached keys and values nor cached position keys."""
        if torch.is_grad_enabled() or self.model.training or self.dropout.training:
            return None
        generation, memory = self.generation, self.recurrence.memory
        largest, smallest = self.recurrence.mask.distance_range
        shares_position_keys = content.is_cpu and largest - smallest >= MIN_SHARED_DISTANCES
        if not (self._needs_kv_cache(has_query_stream) or shares_position_keys):
            return None
        if memory is not None and is_own_cache(memory._kv_cache, generation):
            fingerprint = memory._kv_cache.fingerprint
        elif self.kind == LayerKind.BARE:
            fingerprint = fingerprint_of(layers, content)
        elif generation is not None:
            fingerprint = None
        else:
            return None
        return CachedRecurrence(self.model, self.recurrence, bi_data, fingerprint, generation)

    def _decode(
        self, cached: CachedRecurrence, layers: list[Any], content: Tensor, query: Tensor | None, last_argument: Any
    ) -> Tensor | None:
        """The decoder's output for one token, or None if this call is not such a step."""
        mask = self.recurrence.mask
        is_step = mask.segment_len == 1 and (query is None or query.shape[1] == 1) and self.kind == LayerKind.BARE
        is_simple = mask.segment_ids is None and mask.zero_windows is None and not cached.position_keys.encoding.bi_data
        if not (is_step and is_simple and cached.cache is not None and Extensions.decoder is not None):
            return None
        generation = self.generation
        decoder = None if generation is None else generation.decoder
        if decoder is None:
            wants_graph = generation is not None and generation.wants_cuda_graph
            decoder = Extensions.decoder(
                layers, None if isinstance(last_argument, Mask) else last_argument, wants_graph
            )
        if generation is not None:
            generation.decoder = decoder
        if query is None:
            return decoder.step(cached, content, [mask])  # type: ignore[no-any-return]
        return decoder.step(cached, torch.cat([content, query], dim=1), [mask, last_argument])  # type: ignore[no-any-return]

    def _memories(self, cached: CachedRecurrence | None, content: Tensor, bi_data: bool) -> list[LayerMemory]:
        """Each layer's memory without a KV cache."""
        memories = self.recurrence.memories
        if cached is not None:
            return [LayerMemory(past, partial(cached.position_keys_of, depth)) for depth, past in enumerate(memories)]
        positions = encode_distances(self.recurrence.mask.distance_range, content, self.model.config.clamp_len, bi_data)
        position_keys = partial(project_positions, with_fast_ops(self.dropout, content)(positions))
        return [LayerMemory(past, position_keys) for past in memories]

    def _keep(self, memory: LayerMemory, segment: Tensor, may_be_callers: bool) -> None:
        """The first layer's input may be the caller's own `inputs_embeds`, which `mems` must not share."""
        context = memory.padded(segment.detach() if self.recurrence.detach else segment)
        if memory.states.shape[1] or may_be_callers:
            context = torch.cat([memory.states.to(context), context], dim=1)
        self.recurrence.keep(context)
