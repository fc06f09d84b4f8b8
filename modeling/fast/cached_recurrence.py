"""`Recurrence` with a KV cache: each token's keys and values are projected once, and kept beside its state."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..attention.relative import encode_distances
from ..checks import HostCopy
from ..memory import Memory
from ..memory.recurrence import Recurrence
from .fingerprint import same_fingerprint
from .generation_state import Generation
from .kv_cache import KVCache, LayerCache
from .layer_memory import LayerMemory, project_positions
from .position_keys import Encoding, shared_position_keys


class CachedLayerMemory(LayerMemory):
    """Projects only those states of the memory that its cache lacks. Those are always the first ones."""

    def __init__(
        self,
        states: Tensor,
        position_keys: Callable[[Any, Tensor], Tensor],
        cache: LayerCache | None,
        depth: int,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(states, position_keys)
        self.cache, self.depth, self.dtype = cache, depth, dtype

    def _after_memory(self, attention: Any, segment: Tensor, keys: Tensor, values: Tensor) -> tuple[Any, ...]:
        cache, new_len = self.cache, keys.shape[2]
        missing = self.states.shape[1] - (0 if cache is None else cache.stop - cache.start)
        if cache is not None and not missing:
            cache = cache.extended(new_len)
        else:
            states, past = self.states.to(segment), [keys[:, :, :0], values[:, :, :0]]
            if missing:
                past = self._project_memory(attention, states[:, :missing])
            if cache is not None:
                past = [torch.cat(pair, dim=2) for pair in zip(past, cache.parts()[1:], strict=True)]
            cache = LayerCache.copy_of([states, *(part.to(dtype=self.dtype) for part in past)], new_len, self.depth)
        cache.buffer.write(cache.stop - new_len, [self.padded(segment), keys, values])
        return cache, *cache.parts()[1:]


class CachedRecurrence:
    """Has the methods of `Recurrence`, and keeps the slots that `plain` chose.

    Args:
        fingerprint: Of the model's weights. Without one, only a cache of the same `generation` is used.
    """

    def __init__(
        self,
        model: Any,
        plain: Recurrence,
        bi_data: bool,
        cache: KVCache | None,
        fingerprint: HostCopy | None,
        generation: Generation | None,
    ) -> None:
        self.identity = None if generation is None else generation.identity
        if cache is not None and not is_own_cache(cache, generation):
            cache = cache if same_fingerprint(cache.fingerprint, fingerprint) else None
        self.plain, self.cache, self.fingerprint = plain, cache, fingerprint
        encoding = Encoding.covering(plain.mask, plain.mask.clamp_len, bi_data)
        if cache is not None and cache.position_keys.encoding == encoding:
            self.position_keys = cache.position_keys
        else:
            self.position_keys = shared_position_keys(model, encoding, fingerprint)
        self.kept: list[LayerCache] = []
        self.dtype: torch.dtype | None = None
        """Of the cached keys, values and position keys, if it is not that of the projections."""
        self._positions: Tensor | None = None

    @property
    def memories(self) -> list[CachedLayerMemory]:
        caches = [None] * len(self.plain.memories) if self.cache is None else self.cache.layers
        return [
            CachedLayerMemory(states, partial(self.position_keys_of, depth), cache, depth, self.dtype)
            for depth, (states, cache) in enumerate(zip(self.plain.memories, caches, strict=True))
        ]

    def all_position_keys(self, depth: int, attention: Any, like: Tensor) -> Tensor:
        """[G, H, R, D] for the whole range of the encoding."""
        by_depth, (distance_range, clamp_len, bi_data) = self.position_keys.by_depth, self.position_keys.encoding
        if depth not in by_depth:
            if self._positions is None:
                self._positions = encode_distances(distance_range, like, clamp_len, bi_data)
            by_depth[depth] = project_positions(self._positions, attention, like).to(dtype=self.dtype).contiguous()
        return by_depth[depth]

    def position_keys_of(self, depth: int, attention: Any, like: Tensor) -> Tensor:
        """[G, H, R, D] for the mask's own `distance_range`."""
        largest, smallest = self.plain.mask.distance_range
        first = self.position_keys.encoding.distance_range[0] - largest
        return self.all_position_keys(depth, attention, like).narrow(2, first, largest - smallest + 1)

    def keep(self, extended: LayerCache) -> None:
        plain = self.plain
        if plain.keeps_memory and plain.slots is None:
            self.kept.append(extended.narrowed(plain.start, plain.stop))
        elif plain.keeps_memory:
            parts = [plain.take_slots(part.movedim(-2, 1)) for part in extended.parts()]
            self.kept.append(LayerCache.of([part.movedim(1, -2) for part in parts]))

    def next_mems(self) -> Memory | None:
        if not self.plain.keeps_memory:
            return None
        cache = KVCache(self.kept, self.position_keys, self.fingerprint, self.identity)
        return Memory._private(cache.states(), self.plain.next_mask, cache, self.plain.host_next_mask)


def is_own_cache(cache: KVCache | None, generation: Generation | None) -> bool:
    return cache is not None and generation is not None and cache.generation is generation.identity
