"""A `Mask` in the form that the attention kernel reads: a rule for each query, and a few numbers for each key."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..modeling.attention.masks import ALL, Mask
from .library import address

KEY_ALIGNMENT = 16
"""The kernel reads whole vectors, and the widest has this many numbers."""


class KernelMask(NamedTuple):
    """`AttentionArguments` in csrc/attention_scores.h describes the fields."""

    rules: Tensor
    key_penalties: Tensor
    key_positions: Tensor
    key_segments: Tensor | None
    permutation: Tensor | None

    @classmethod
    def of(cls, mask: Mask, batch: int) -> "KernelMask":
        key_len, extra = mask.key_len, -mask.key_len % KEY_ALIGNMENT
        slots = torch.arange(key_len + 1, device="cpu").expand(batch, -1)
        positions = slots if mask.position_ids is None else mask.position_ids
        key_positions = positions[:, :key_len].contiguous()
        own_slot = mask.at_queries(slots[:, mask.memory_len :], ALL)
        own_position = mask.at_queries(positions[:, mask.memory_len :], ALL)
        zeros = torch.zeros_like(own_slot)

        first_key, end_key = zeros, (own_slot + 1).clamp(max=key_len) if mask.causal else zeros + key_len
        window = mask.window if mask.query_windows is None else mask.at_queries(mask.query_windows, ALL)
        if window is not None:
            first_key = torch.searchsorted(key_positions, own_position - window).minimum(end_key)
        if mask.target_mask is not None:
            end_key = end_key.where(mask.target_mask, first_key)
        has_permutation_row = (own_slot < key_len) & (mask.perm_mask is not None)
        fields = [
            first_key,
            end_key,
            own_slot if mask.sees_self else zeros - 1,
            mask.distance_range[0] - own_position,
            zeros if mask.segment_ids is None else mask.at_queries(mask.segment_ids[:, mask.memory_len :], ALL).long(),
            (own_slot - mask.memory_len).where(has_permutation_row, -1),
        ]

        is_token = torch.ones_like(key_positions, dtype=torch.bool) if mask.key_mask is None else mask.key_mask
        after_the_keys = key_positions[:, -1:] + torch.arange(1, extra + 1, device="cpu")
        return cls(
            torch.stack(fields, dim=-1).int().contiguous(),
            F.pad(is_token, (0, extra)).float().log().contiguous(),
            torch.cat([key_positions, after_the_keys], dim=1).int(),
            None if mask.segment_ids is None else F.pad(mask.segment_ids, (0, extra)).int().contiguous(),
            None if mask.perm_mask is None else F.pad(mask.perm_mask, (mask.memory_len, extra)).contiguous(),
        )

    def addresses(self, mask: Mask, batch: int) -> list[Any]:
        padded_keys = mask.key_len + -mask.key_len % KEY_ALIGNMENT
        return [
            address(self.rules, torch.int32, batch, mask.query_len, 6),
            address(self.key_penalties, torch.float32, batch, padded_keys),
            address(self.key_positions, torch.int32, batch, padded_keys),
            address(self.key_segments, torch.int32, batch, padded_keys),
            address(self.permutation, torch.bool, batch, mask.segment_len, padded_keys),
        ]
