"""Unpadding: the dense layers get a batch's tokens as one row [1, N, C], and only attention sees the padded batch."""

from typing import NamedTuple

from torch import Tensor

from ..attention.masks import Mask
from ..attention.relative import Attend
from ..checks import has_values


class Packing(NamedTuple):
    indices: Tensor
    """[N] the tokens' places in the flattened batch."""
    batch: int
    length: int

    @classmethod
    def of(cls, mask: Mask, pooled: Tensor) -> "Packing | None":
        """Keep the tokens and the `pooled` positions [B, 1], which may be padding. None if that saves nothing."""
        if mask.key_mask is None or not has_values(mask.key_mask):
            return None
        is_needed = mask.key_mask[:, mask.memory_len :].scatter(1, pooled, True)
        indices = is_needed.flatten().nonzero()[:, 0]
        return cls(indices, *is_needed.shape) if len(indices) < is_needed.numel() else None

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
