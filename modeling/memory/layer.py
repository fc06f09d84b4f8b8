"""One layer's memory: its past inputs, and what attention makes of them (Dai et al., section 3.2)."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..attention.masks import Mask
from ..attention.positions import Positions
from ..attention.rows import split_heads, unpacked
from ..attention.scores import Keys
from ..processor import laid_out_to_be_kept
from ..tracing import is_tracing
from .cache import Cache, appended, same_answer, shared_position_keys


@dataclass
class LayerMemory:
    """A layer's part of `mems`. It is never changed: each method returns another."""

    states: Tensor
    """[M, B, C] the layer's past inputs, without gradients."""
    keys: Tensor | None = None
    """[B, H, M, D]"""
    values: Tensor | None = None
    """[B, H, M, D]"""
    position_keys: Tensor | None = None
    """[G, H, R, D]"""
    cache: Cache | None = None
    """Set if the three outlive the call that made them."""
    probe: Tensor | None = None
    """[B, 1, C] set if this call is to check the cache, or to start one."""
    zero_state: Tensor | None = None
    """[2, B, H, 1, D] the key and the value of a zero state, in a call that resets a row to zeros."""
    far: int = 0
    """The distance of the first position key."""
    depth: int = 0

    def projected(
        self,
        keys_and_values: Callable[[Tensor], tuple[Tensor, ...]],
        position_net: Callable[[Tensor], Tensor],
        owner: nn.Module,
        positions: Positions,
        mask: Mask,
        n_head: int,
    ) -> "LayerMemory":
        """With keys and values for the states, and a key for each distance: the cached ones if they still hold.

        The first two arguments are the layer's projections, from [B, T, C] to [B, T, H * D].
        """
        # A layer that is compiled on its own could not look at the probe's answer.
        new = LayerMemory(self.states) if torch.compiler.is_compiling() else LayerMemory(**vars(self))
        if self.states.device != mask.device:
            new.states = self.states.to(mask.device)
        position_answer = None
        if new.probe is not None:
            probe = new.probe.to(mask.device).contiguous()
            by_row, position_answer = keys_and_values(probe.clone()), position_net(probe[:1].clone())
            answer = torch.cat([*by_row, position_answer.expand_as(by_row[0])], dim=1)
            if not (self.is_cached and self.cache and same_answer(answer, self.cache.answer)):
                new.keys, new.values, new.position_keys, new.cache = None, None, None, Cache(answer)

        if new.keys is None and mask.memory_len:
            states = new.states.transpose(0, 1)
            if not is_tracing() and states.stride(1) == 0:  # The initial zeros are one state, repeated.
                states = states[:, :1]
            past = (split_heads(rows, n_head, mask) for rows in keys_and_values(states))
            new.keys, new.values = (heads.expand(-1, -1, mask.memory_len, -1) for heads in past)
        if not (new.cache and new.cache.positions and new.cache.positions.covers(positions)):
            distances = replace(positions, _encodings=None)

            def make() -> Tensor:
                keys = split_heads(position_net(positions.encodings(new.states)), n_head, mask)
                return (
                    laid_out_to_be_kept(keys) if new.cache and (mask.causal or mask.memory_len) else keys.contiguous()
                )

            new.position_keys = (
                make() if position_answer is None else shared_position_keys(owner, position_answer, distances, make)
            )
            new.far, new.cache = positions.far, new.cache and new.cache._replace(positions=distances)
        if mask.zero_reach is not None:
            zero = keys_and_values(new.states.new_zeros(new.states.shape[1], 1, new.states.shape[2]))
            new.zero_state = torch.stack([split_heads(rows, n_head, mask) for rows in zero])
        return new

    def extended(self, hidden: Tensor, keys: Tensor, values: Tensor, mask: Mask) -> "LayerMemory":
        """The paper's [SG(m) ∘ h]: followed by a segment's inputs [B, T, C], and their keys and values [B, H, T, D]."""
        new, states = LayerMemory(**vars(self)), unpacked(hidden.detach(), mask).transpose(0, 1)
        past = None if self.keys is None or self.values is None else (self.states, self.keys, self.values)
        if self.cache is not None and not is_tracing():
            (new.states, new.keys, new.values), room, stop = appended(
                past, (states, keys, values), self.cache, self.depth
            )
            new.cache = Cache(self.cache.answer, new.states._version, self.cache.positions, room, stop)
            return new
        new.cache = self.cache and Cache(self.cache.answer, positions=self.cache.positions)
        new.states = torch.cat([self.states.detach().to(states.dtype), states])
        new.keys = keys.contiguous() if past is None else torch.cat([past[1], keys], dim=2)
        new.values = values.contiguous() if past is None else torch.cat([past[2], values], dim=2)
        return new

    def with_biases(self, content_bias: Tensor, position_bias: Tensor, *segment_terms: Tensor) -> Keys:
        """All that a query is compared with, once this memory is projected and extended."""
        assert self.keys is not None and self.values is not None and self.position_keys is not None
        segments, segment_bias = segment_terms or (None, None)
        by_key = self.keys, self.values, self.position_keys, self.far
        return Keys(*by_key, content_bias, position_bias, segments, segment_bias, self.zero_state)

    @property
    def is_cached(self) -> bool:
        """Whether it has keys, and its states are still those that they were made from."""
        return self.cache is not None and not self.states.is_inference() and self.cache.version == self.states._version

    def narrowed(self, start: int, stop: int) -> "LayerMemory":
        """The slots from `start` to `stop`, to be kept."""
        states, cache = self.states[start:stop], self.cache
        if cache is None or self.keys is None or self.values is None:
            return LayerMemory(states)
        if stop < len(self.states):
            cache = cache._replace(stop=cache.stop - len(self.states) + stop)
        keys, values = self.keys.narrow(2, start, stop - start), self.values.narrow(2, start, stop - start)
        kept = LayerMemory(states, keys, values, self.position_keys, cache, far=self.far)
        if cache.room and cache.room.capacity > 4 * (stop - start + 32):  # Let a long segment go.
            return kept.with_parts(*(part.clone() for part in kept.parts()))
        return kept

    def parts(self) -> list[Tensor]:
        """The states, then any cached keys and values, each as [B, M, ...]."""
        states = self.states.transpose(0, 1)
        if self.keys is None or self.values is None or not (self.is_cached or (self.cache and is_tracing())):
            return [states]
        return [states, self.keys.transpose(1, 2), self.values.transpose(1, 2)]

    def with_parts(self, states: Tensor, *cached: Tensor, answer: Tensor | None = None) -> "LayerMemory":
        """This memory with other `parts`, and another answer to the probe if its rows have changed."""
        if not cached or self.cache is None:
            return LayerMemory(states.transpose(0, 1).contiguous())
        with torch.inference_mode(False):  # For a version.
            states = states.transpose(0, 1).clone(memory_format=torch.contiguous_format)
        cache = Cache(self.cache.answer if answer is None else answer, states._version, self.cache.positions)
        keys, values = (part.transpose(1, 2) for part in cached)
        return LayerMemory(states, keys, values, self.position_keys, cache, far=self.far)
