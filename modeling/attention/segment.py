"""What a layer is told about the segment that it reads."""

from dataclasses import dataclass, replace

from torch import Tensor

from ..padding import take_positions
from .masks import Mask
from .relative import Attend, Biases


def split_heads(states: Tensor, n_head: int) -> Tensor:
    """[B, T, H * D] -> [B, H, T, D]"""
    return states.view(states.shape[0], states.shape[1], n_head, -1).transpose(1, 2)


@dataclass(frozen=True)
class Segment:
    """Who sees whom, at what distance, and which states a layer has to compute. The last two fields only save work."""

    mask: Mask
    query_mask: Mask | None = None
    """Of XLNet's query stream."""
    shared_biases: Biases | None = None
    """Set if all layers have the same u and v."""
    head_factors: Tensor | None = None
    """[H] this layer's part of `head_mask`."""
    kernel: Attend | None = None
    """`naive_attention`, or a faster function with the same result. `Plan.prepare` sets it, and all that follows."""
    encodings: Tensor | None = None
    """[G, R, C] the papers' R, for the mask's `distance_range`. None if the memory has the position keys."""
    token_indices: Tensor | None = None
    """[N] the tokens' places in the flattened batch. If set, the states come without padding, as one row [1, N, C]."""
    read_positions: Tensor | None = None
    """[B, P] set in the last layer if the caller reads only these positions. The layer then returns [B, P, C]."""

    def with_less_memory(self, count: int) -> "Segment":
        """For a layer whose memory has `count` positions fewer than the longest one."""
        assert self.encodings is not None
        mask, query_mask = self.mask.without_first(count), self.query_mask and self.query_mask.without_first(count)
        unused = self.mask.distance_range[0] - mask.distance_range[0]
        return replace(self, mask=mask, query_mask=query_mask, encodings=self.encodings[:, unused:])

    def pack(self, states: Tensor) -> Tensor:
        """[B, T, C] -> the form in which the layers get their states."""
        return states if self.token_indices is None else states.flatten(0, 1).index_select(0, self.token_indices)[None]

    def unpack(self, states: Tensor) -> Tensor:
        """Back to [B, T, C], with zeros at the padding."""
        if self.token_indices is None or self.mask.key_mask is None:
            return states
        batch, length = len(self.mask.key_mask), self.mask.segment_len
        padded = states.new_zeros(batch * length, states.shape[-1])
        return padded.index_copy_(0, self.token_indices, states.flatten(0, 1)).view(batch, length, -1)

    def updated(self, states: Tensor) -> Tensor:
        """Those of the `states` for which this layer computes new ones. That is all, except in a last layer."""
        return states if self.read_positions is None else take_positions(self.unpack(states), self.read_positions)

    def attend(
        self, queries: Tensor, by_key: tuple[Tensor, Tensor, Tensor], biases: Biases, mask: Mask, dropout: float
    ) -> tuple[Tensor, Tensor | None]:
        """The heads' results for the `queries` [B, Q, H * D] of the updated states, and any attention weights.

        Args:
            by_key: The keys and values [B, H, K, D], and the position keys [G, H, R, D].
        """
        assert self.kernel is not None
        is_whole, n_head = self.read_positions is None, by_key[0].shape[1]
        if not is_whole and not queries.shape[1]:
            return queries, None
        queries = split_heads(self.unpack(queries) if is_whole else queries, n_head)
        mask = mask if mask.device == queries.device else mask.on(queries.device)
        attended, weights = self.kernel(queries, *by_key, biases, mask, dropout)
        if self.head_factors is not None:
            attended = attended * self.head_factors.to(attended).repeat_interleave(queries.shape[-1])
        return self.pack(attended) if is_whole else attended, weights
