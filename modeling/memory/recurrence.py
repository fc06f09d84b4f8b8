"""One step of the recurrence: each layer gets its memory, and its last inputs become the next (Dai et al., 3.2)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..attention.masks import Mask
from ..padding import padding_first, take_positions
from ..tracing import has_values, is_jit_tracing, is_tracing, size
from .cache import make_probe
from .layer import LayerMemory
from .mems import Memory

MAX_CACHED_LONE_SEGMENT = 1024


def mask_after(mems: Memory | None, hidden: Tensor, real: Tensor | None) -> Mask:
    """The mask of a segment [B, T, C] after `mems` that hides only the padding. `real` [B, T] is false there."""
    if mems is None:
        return Mask.over(hidden, real, 0, None)
    return Mask.over(hidden, real, size(mems[0], 0), mems.attention_mask)


class Recurrence:
    """Hands `mems` to the layers, and collects the `mems` of the next call.

    Args:
        hidden: [B, T, C] the embedded segment.
        mem_len: How many real tokens each row keeps. None keeps all.
        reuse_len: If positive, at most this many of them come from the start of the segment.
        may_cache: False if keys and values would be of no use to the next call.
    """

    def __init__(
        self,
        mems: Memory | None,
        hidden: Tensor,
        mask: Mask,
        mem_len: int | None,
        reuse_len: int | None,
        may_cache: bool,
    ) -> None:
        self._mems, self._keeps = mems, mem_len != 0
        self._kept: list[LayerMemory] = []
        self._empty = hidden.new_empty(0, hidden.shape[0], hidden.shape[2])
        unchanged = mems is not None and mems._model_is_unchanged and not torch.compiler.is_compiling()
        self.caches = may_cache and not torch.is_grad_enabled() and (unchanged or not is_tracing())
        if self.caches and mems is None:
            # A bidirectional input mostly stands alone. Caching costs a long one memory, and makes a GPU wait.
            is_cheap = hidden.is_cpu and mask.segment_len <= MAX_CACHED_LONE_SEGMENT
            self.caches = self._keeps and (mask.causal or is_cheap)
        unchanged = unchanged and mems is not None and all(layer.cache for layer in mems._layers)
        self._probe = make_probe(hidden) if self.caches and not unchanged else None
        if self._keeps:
            self._choose_slots(mask, mem_len, reuse_len)

    def memory(self, depth: int) -> LayerMemory:
        """What the layer at `depth` remembers."""
        layer = LayerMemory(self._empty) if self._mems is None else self._mems._layers[depth]
        if not self.caches:
            return LayerMemory(layer.states)
        layer = LayerMemory(**vars(layer))
        layer.probe, layer.depth = self._probe, depth
        return layer

    def keep(self, extended: LayerMemory) -> None:
        """Take the next layer's memory, extended by the segment, and keep the chosen slots."""
        if not self._keeps:
            return
        if self._slots is None:
            self._kept.append(extended.narrowed(self._start, self._stop))
            return
        parts = [take_positions(part, self._slots) for part in extended.parts()]
        if self._zeros is not None and extended.zero_state is not None:
            zeros = self._zeros.to(parts[0].device)[:, :, None]
            fills = extended.zero_state.transpose(2, 3)
            parts = [parts[0].masked_fill(zeros, 0), *map(torch.where, [zeros[..., None]] * 2, fills, parts[1:])]
        self._kept.append(extended.with_parts(*parts))

    def next_mems(self) -> Memory | None:
        if not self._keeps:
            return None
        if is_jit_tracing():  # Its outputs can only be tensors, and a tensor cannot say where the padding was.
            return torch.stack([layer.states for layer in self._kept]) if self._real is None else None  # type: ignore[return-value]
        return Memory._of(self._kept, self._real)

    def _choose_slots(self, mask: Mask, mem_len: int | None, reuse_len: int | None) -> None:
        """Each row's last real tokens, with any padding on their left. The slots are the same in every layer."""
        real, stop = mask.key_mask, mask.key_len
        if mask.after_reset is not None:
            real = mask.after_reset if real is None else real & mask.after_reset
        if reuse_len and reuse_len > 0:
            limit = mask.memory_len + torch.sym_min(reuse_len, mask.segment_len)
            mem_len = torch.sym_min(limit, mem_len or limit)
            if real is None:
                stop = limit
            else:
                past, new = real[:, : mask.memory_len], real[:, mask.memory_len :]
                real = torch.cat([past, new & (new.long().cumsum(dim=1) <= reuse_len)], dim=1)
        if mem_len is None and real is not None and has_values(real):  # Or reset rows would hold their slots for ever.
            mem_len = max(1, int(real.sum(dim=1).max()))
        self._start, self._stop = 0 if mem_len is None else torch.sym_max(0, stop - mem_len), stop
        self._real: Tensor | None = None if real is None else real[:, self._start :]
        self._slots: Tensor | None = None
        self._zeros: Tensor | None = None
        if real is None or (mask.zero_reach is None and has_values(real) and not (real[:, :-1] > real[:, 1:]).any()):
            return
        self._slots = padding_first(real)[:, self._start :]
        self._real = real.gather(1, self._slots)
        if mask.zero_reach is not None:  # A row that was reset goes on as a first call does: zeros, then its tokens.
            missing = (torch.sym_max(0, mask.zero_len - mask.key_len), 0)
            self._slots, self._real = F.pad(self._slots, missing), F.pad(self._real, missing)
            self._zeros = ~self._real & (mask.zero_reach[:, -1:] >= 0)
            self._real = self._real | self._zeros
