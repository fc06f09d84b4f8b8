"""Two kinds of layer memory that save work, and the check that cached keys still belong to the model."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..attention.masks import Mask
from ..attention.segment import Segment, split_heads
from ..checks import HostCopy
from ..layers import Attention
from ..memory.kv_cache import Encoding, KVCache, LayerCache, PositionKeys, is_same
from ..memory.mems import Contents, Memory, memory_of
from ..memory.recurrence import LayerMemory, Recurrence
from .cpu_ops import is_large
from .decoder import Decoder
from .fast_modules import with_fast_ops
from .layer_kinds import Snapshot

MAX_SHARED_BYTES = 2**28
"""A model keeps its last position keys for the next text only up to this size."""


@dataclass
class BareLayers:
    """A model's layers while they are bare and unchanged, with what calls have built from them."""

    snapshot: Snapshot
    decoder: Decoder
    probe: Tensor | None = None
    """[1, 1, C] the input of a fingerprint. It has no pattern and no small entry, so that every weight shows."""
    last_cache: KVCache | None = None
    """Without tokens: only the last position keys, and their fingerprint."""


class SeparateMemory(LayerMemory):
    """Projects its states apart from the segment, because they need neither queries nor a gradient."""

    def __init__(self, states: Tensor, depth: int, cache: KVCache | None) -> None:
        self.states, self.depth, self.cache = states, depth, cache

    def context(self, hidden: Tensor) -> Tensor:
        return hidden

    def all_states(self, context: Tensor, segment: Segment) -> Tensor:
        # The first layer's input may be the caller's own `inputs_embeds`, which `mems` must not share.
        states = segment.unpack(context)
        return super().context(states) if self.states.shape[1] or not self.depth else states

    def all_keys(
        self, attention: Attention, hidden: Tensor, keys: Tensor, values: Tensor, segment: Segment
    ) -> tuple[Tensor, Tensor, Tensor]:
        keys, values, position_keys = super().all_keys(attention, hidden, keys, values, segment)
        if not self.states.shape[1]:
            return keys, values, position_keys
        past_keys, past_values = _project(attention, self.states.to(hidden))
        return torch.cat([past_keys, keys], dim=2), torch.cat([past_values, values], dim=2), position_keys

    def position_keys(self, attention: Attention, hidden: Tensor, segment: Segment) -> Tensor:
        if self.cache is None:
            return super().position_keys(attention, hidden, segment)
        (largest, smallest), cached = segment.mask.distance_range, self.cache.position_keys
        first = cached.encoding.distance_range[0] - largest
        return cached.of(self.depth, attention, hidden).narrow(2, first, largest - smallest + 1)


class CachedMemory(SeparateMemory):
    """Has a KV cache, and projects only those of its states that the cache lacks. Those are always the first ones."""

    cache: KVCache
    extended: LayerCache
    """After the layer's call: its cache, with the segment in it."""

    def all_keys(
        self, attention: Attention, hidden: Tensor, keys: Tensor, values: Tensor, segment: Segment
    ) -> tuple[Tensor, Tensor, Tensor]:
        keys, values, position_keys = LayerMemory.all_keys(self, attention, hidden, keys, values, segment)
        own, new_len = self.cache.layers[self.depth] if self.cache.layers else None, keys.shape[2]
        missing = self.states.shape[1] - (0 if own is None else own.stop - own.start)
        if own is not None and not missing:
            self.extended = own.extended(new_len)
        else:
            states = self.states.to(hidden)
            past = _project(attention, states[:, :missing]) if missing else [keys[:, :, :0], values[:, :, :0]]
            past = past if own is None else [torch.cat(pair, 2) for pair in zip(past, own.parts()[1:], strict=True)]
            dtype = self.cache.position_keys.dtype if self.depth else None
            self.extended = LayerCache.copy_of([states, *(part.to(dtype=dtype) for part in past)], new_len, self.depth)
        parts = self.extended.parts()
        for part, new in zip(parts, (segment.unpack(hidden), keys, values), strict=True):
            part.narrow(-2, part.shape[-2] - new_len, new_len).copy_(new)
        return parts[1], parts[2], position_keys


def _project(attention: Attention, states: Tensor) -> list[Tensor]:
    """The keys and values [B, H, M, D] of a memory [B, M, C]."""
    length = states.shape[1]
    if states.stride(1) == 0 and not attention.training:  # The initial zeros are one state, repeated.
        states = states[:, :1]
    if states.is_inference() and torch.is_grad_enabled():  # Autograd refuses to save such a tensor.
        states = states.clone()
    parts = attention.keys_and_values(states.contiguous())
    return [split_heads(part, attention.n_head).expand(-1, -1, length, -1) for part in parts]


class CachedRecurrence(Recurrence):
    """Keeps the same tokens as `Recurrence`, each with its keys and values."""

    next_cache: KVCache

    def keep(self, memory: LayerMemory, context: Tensor, segment: Segment) -> None:
        assert isinstance(memory, CachedMemory)
        self.keep_caches([memory.extended])
        del memory.extended  # It may hold all of a long segment.

    def keep_caches(self, extended: Iterable[LayerCache]) -> None:
        """Take the next layers' caches, with the segment in them."""
        for cache in extended if self.keeps_memory else ():
            if self.slots is None:
                cache = cache.narrowed(self.start, self.stop)
            else:
                cache = LayerCache.of([self.take_slots(part.movedim(-2, 1)) for part in cache.parts()])
            self.next_cache.layers.append(cache)
            self.kept.append(cache.buffer.states_by_slot[cache.start : cache.stop])

    def next_mems(self, is_from_list: bool = False) -> Memory | None:
        return memory_of(self.kept, self.next_mask, self.host_next_mask, self.next_cache) if self.keeps_memory else None


class CacheLookup:
    """Finds the keys that a call can use again: the KV cache of its `mems`, or else the model's last position keys.

    A version counter would miss a write through `.data`, which many optimizers use. So each cache has a fingerprint:
    the output of the key, value and position projections for one fixed input.

    Args:
        bare: None unless the layers are bare, since a hook would see that input.
        generation: The identity of the running `generate`, whose own cache needs no fingerprint.
    """

    def __init__(
        self, bare: BareLayers | None, hidden: Tensor, past: Contents, generation: object, transfer: list[HostCopy]
    ) -> None:
        self.bare, self.generation, self.fingerprint = bare, generation, None
        self.found = past.kv_cache or (None if bare is None else bare.last_cache)
        checks = [past.is_unedited()] if past.kv_cache and not past.is_private else []
        if past.kv_cache and generation is not None and past.kv_cache.generation is generation:
            self.fingerprint = past.kv_cache.fingerprint
        elif bare is not None:
            if bare.probe is None:
                wave = torch.arange(1, hidden.shape[2] + 1, device=hidden.device, dtype=torch.float32).square().sin()
                bare.probe = (wave + wave.sign() / 2).view(1, 1, -1)
            decoder, probe = bare.decoder, bare.probe.to(hidden)
            if "qkv" in decoder.layers[0].projections:  # Most XLNets never decode, so their decoder stays idle.
                self.fingerprint = decoder.fingerprint(probe)
            if self.fingerprint is None:
                parts = [layer.attention for layer in decoder.layers]
                parts = [with_fast_ops(one, probe) for one in parts] if is_large(probe, probe.shape[2]) else parts
                outputs = [own for one in parts for own in (*one.keys_and_values(probe), one.position_keys(probe))]
                self.fingerprint = torch.cat(outputs, dim=-1).flatten()
            checks += [is_same(self.fingerprint, self.found.fingerprint)] if self.found else []
        else:
            self.found = None
        self.checks = [HostCopy(check, transfer) for check in checks]

    def valid_cache(self, mask: Mask, bi_data: bool) -> KVCache:
        """What was found, as far as it is still right, with position keys that cover this mask."""
        found = self.found if all(check.read() for check in self.checks) else None
        encoding, fingerprint = Encoding.covering(mask, bi_data), self.fingerprint
        if found is not None and found.position_keys.encoding == encoding:
            return found._replace(generation=self.generation)
        first = None if self.bare is None else next(iter(self.bare.decoder.layers[0].projections.values()))
        keys = PositionKeys(encoding, getattr(first, "kv_cache_dtype", None))  # An int8 layer may ask for one.
        largest, smallest = encoding.distance_range
        if self.bare and fingerprint is not None and fingerprint.nbytes // 3 * (largest - smallest) <= MAX_SHARED_BYTES:
            self.bare.last_cache = KVCache([], keys, fingerprint, None)
        return KVCache([] if found is None else found.layers, keys, fingerprint, self.generation)
