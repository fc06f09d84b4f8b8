"""Unpadding: the dense layers get a batch's tokens as one row [1, N, C], and only attention sees the padded batch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..attention.masks import Mask
from ..attention.relative import Attend
from ..checks import HostCopy

GPU_MIN_SAVED_FLOPS = 1e11
"""What a fast GPU multiplies in 16 bits during the dozen kernel launches that skipping rows adds to a layer."""
FLOAT32_SLOWDOWN = 8


def rows_worth_skipping(states: Tensor) -> float:
    """How many of the rows [B, T, C] a layer must skip for that to pay."""
    if states.is_cpu:
        return 0
    device = states.device.type
    is_half = states.element_size() == 2 or (
        torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    )
    flops_per_row = 24 * states.shape[2] ** 2
    return GPU_MIN_SAVED_FLOPS / flops_per_row / (1 if is_half else FLOAT32_SLOWDOWN)


class Packing(NamedTuple):
    indices: Tensor
    """[N] the tokens' places in the flattened batch."""
    batch: int
    length: int

    @classmethod
    def of(cls, mask: Mask, pooled: HostCopy, min_saved_rows: float) -> "Packing | None":
        """Keep the tokens and the `pooled` positions [B], which may be padding. None if that saves too little."""
        if mask.host_key_mask is None or (positions := pooled.read()) is None:
            return None
        is_needed = mask.host_key_mask[:, mask.memory_len :].copy()
        is_needed[np.arange(len(positions)), positions] = True
        indices = torch.from_numpy(np.flatnonzero(is_needed))
        if is_needed.size - len(indices) <= min_saved_rows:
            return None
        return cls(indices.to(mask.device, non_blocking=mask.device.type == "cuda"), *is_needed.shape)

    def pack(self, padded: Tensor) -> Tensor:
        """[B, T, C] -> [1, N, C]"""
        return padded.flatten(0, 1).index_select(0, self.indices)[None]

    def unpack(self, packed: Tensor) -> Tensor:
        """[1, N, C] -> [B, T, C], with zeros at the padding."""
        padded = packed.new_zeros(self.batch * self.length, packed.shape[-1])
        return padded.index_copy_(0, self.indices, packed.flatten(0, 1)).view(self.batch, self.length, -1)

    def around(self, attend: Attend) -> Attend:
        """`attend`, with its result packed."""

        def packed(*arguments: object) -> tuple[Tensor, None]:
            return self.pack(attend(*arguments)[0]), None  # type: ignore[arg-type]

        return packed
