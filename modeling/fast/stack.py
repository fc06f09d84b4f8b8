"""The fast path. It calls the model's own layers, but gives them less to do."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..attention.masks import Mask
from ..attention.relative import Attend, encode_distances
from ..checks import HostCopy
from ..memory import Memory
from ..memory.recurrence import Recurrence
from ..padding import take_positions
from .cached_recurrence import CachedRecurrence, is_own_cache
from .extensions import Extensions
from .fast_modules import with_fast_ops
from .fingerprint import fingerprint_of
from .generation_state import Generation
from .layer_kinds import LayerKind
from .layer_memory import LayerMemory, attention_of, project_positions
from .merged_projections import may_merge_layers, merged_position_keys, merged_qkv_weights, share_stacked_biases
from .packing import Packing, rows_worth_skipping

MIN_LEN_FOR_SHARED_POSITIONS = 128
"""For a shorter input, the position keys are projected in about the time that a fingerprint takes."""


class FastPath:
    """One call on the fast path. The constructor creates each `HostCopy` that `run` will read.

    Args:
        pooled: [B] the only position of each row that the caller will read.
    """

    def __init__(
        self,
        model: Any,
        layers: nn.ModuleList,
        dropout: nn.Module,
        kind: LayerKind,
        streams: list[Any],
        memory: Memory | None,
        keeps_memory: bool,
        generation: Generation | None,
        pooled: Tensor | None,
    ) -> None:
        content, self.query = streams[0], streams[1] if len(streams) > 1 else None
        self.model, self.kind, self.streams, self.generation = model, kind, streams, generation
        self.layers, self.dropout = list(layers), with_fast_ops(dropout, content) if dropout.training else dropout
        self.pooled = None if pooled is None or self.query is not None else HostCopy(pooled)

        is_inference = not (torch.is_grad_enabled() or model.training or dropout.training)
        may_cache = is_inference and (kind == LayerKind.BARE or generation is not None)
        # A classifier's first input mostly stands alone, and so does a bidirectional one that predicts nothing.
        is_continued = self.query is not None or (model.config.attn_type != "bi" and pooled is None)
        self.uses_kv_cache = may_cache and (memory is not None or (keeps_memory and is_continued))
        is_long = content.is_cpu and content.shape[1] >= MIN_LEN_FOR_SHARED_POSITIONS
        self.keeps_position_keys = self.uses_kv_cache or (may_cache and is_long)
        self.edit_checks = memory._edit_checks() if memory is not None and self.uses_kv_cache else []
        self.fingerprint: HostCopy | None = None
        if memory is not None and is_own_cache(memory._kv_cache, generation):
            self.fingerprint = memory._kv_cache.fingerprint
        elif self.keeps_position_keys and kind == LayerKind.BARE:
            self.fingerprint = fingerprint_of(self.layers, content)

    def run(
        self, recurrence: Recurrence, attend: Attend, last_argument: Any, bi_data: bool = False
    ) -> tuple[Tensor, Memory | None]:
        """The last layer's output, after the model's dropout, and the next `mems`.

        Args:
            last_argument: That of a layer: Transformer-XL's shared biases, or the mask of XLNet's query stream.
        """
        cached, memory = None, recurrence.memory
        if self.keeps_position_keys:
            cache = None if memory is None else memory._valid_kv_cache(self.edit_checks)
            cached = CachedRecurrence(self.model, recurrence, bi_data, cache, self.fingerprint, self.generation)
            cached.dtype = (
                Extensions.kv_cache_dtype(attention_of(self.layers[0])) if self.kind == LayerKind.BARE else None
            )
        if cached is not None and self.uses_kv_cache:
            output = self._decode(cached, last_argument)
            if output is None:
                output = self._run_layers(cached.memories, recurrence, cached, attend, last_argument)
            return output, cached.next_mems()
        memories = self._memories_without_kv_cache(recurrence, cached, bi_data)
        return self._run_layers(memories, recurrence, None, attend, last_argument), recurrence.next_mems()

    def _run_layers(
        self, memories: Any, recurrence: Recurrence, cached: CachedRecurrence | None, attend: Attend, last_argument: Any
    ) -> Tensor:
        streams, mask, content = list(self.streams), recurrence.mask, self.streams[0]
        pooled, packing = None, None
        # Variational dropout draws one mask for each row, so it needs the rows as they are.
        if self.pooled is not None and not getattr(self.model.config, "variational_dropout", False):
            packing = Packing.of(mask, self.pooled, rows_worth_skipping(content))
        # On a GPU, a special last layer also costs launches. It pays where unpadding does.
        if self.pooled is not None and (content.is_cpu or packing is not None):
            pooled = self.pooled.tensor[:, None].to(mask.device)
        if packing is not None:
            streams[0] = packing.pack(content)

        for depth, (own_layer, memory) in enumerate(zip(self.layers, memories, strict=True)):
            layer, segment, memory.packing = with_fast_ops(own_layer, content), streams[0], packing
            memory.updates_few_positions = depth == len(memories) - 1 and not (pooled is None and self.query is None)
            if not memory.updates_few_positions:
                layer_attend = attend if packing is None else packing.around(attend)
                *streams, context, _ = layer(*streams, memory, None, mask, layer_attend, last_argument)
            elif pooled is None:  # Nobody reads the last layer's content stream, so the query stream takes its place.
                *streams, context, _ = layer(streams[1], None, memory, segment, last_argument, attend, None)
            else:
                streams[0] = take_positions(memory.padded(segment), pooled)
                pooled_mask = mask.for_queries_at(pooled, sees_self=True)
                *streams, context, _ = layer(*streams, memory, segment, pooled_mask, attend, last_argument)
            if cached is not None:
                cached.keep(context)
            elif recurrence.keeps_memory:
                context = memory.padded(segment.detach() if recurrence.detach else segment)
                # The first layer's input may be the caller's own `inputs_embeds`, which `mems` must not share.
                needs_copy = mask.memory_len or (depth == 0 and recurrence.slots is None)
                recurrence.keep(torch.cat([memory.states.to(context), context], dim=1) if needs_copy else context)
        output: Tensor = self.dropout(streams[0])
        return output if pooled is None else output.expand_as(content)

    def _memories_without_kv_cache(
        self, recurrence: Recurrence, cached: CachedRecurrence | None, bi_data: bool
    ) -> list[LayerMemory]:
        if cached is not None:
            by_depth = enumerate(recurrence.memories)
            return [LayerMemory(past, partial(cached.position_keys_of, depth)) for depth, past in by_depth]
        content, distance_range = self.streams[0], recurrence.mask.distance_range
        positions = self.dropout(encode_distances(distance_range, content, recurrence.mask.clamp_len, bi_data))
        memories = [LayerMemory(past, partial(project_positions, positions)) for past in recurrence.memories]
        if may_merge_layers(self.layers, content):
            if position_keys := merged_position_keys(self.layers, positions):
                share_stacked_biases(self.layers, recurrence.mask, position_keys[0].dtype)
                for memory, keys in zip(memories, position_keys, strict=True):
                    memory.position_keys = partial(lambda keys, *_: keys, keys)
            if self.query is None:
                for memory, weight in zip(memories, merged_qkv_weights(self.layers) or (), strict=False):
                    memory.qkv_weight = weight
        return memories

    def _decode(self, cached: CachedRecurrence, last_argument: Any) -> Tensor | None:
        """The decoder's output for one token, or None if this call is not such a step."""
        mask, query, generation = cached.plain.mask, self.query, self.generation
        is_step = mask.segment_len == 1 and (query is None or query.shape[1] == 1) and self.kind == LayerKind.BARE
        is_simple = mask.segment_ids is None and mask.zero_windows is None and not cached.position_keys.encoding.bi_data
        if not (is_step and is_simple and cached.cache is not None and Extensions.decoder is not None):
            return None
        decoder = None if generation is None else generation.decoder
        if decoder is None:
            shared_biases = None if isinstance(last_argument, Mask) else last_argument
            decoder = Extensions.decoder(self.layers, shared_biases, generation)
        if generation is not None:
            generation.decoder = decoder
        streams = self.streams[0] if query is None else torch.cat(self.streams, dim=1)
        output: Tensor = decoder.step(cached, streams, [mask] if query is None else [mask, last_argument])
        return output
