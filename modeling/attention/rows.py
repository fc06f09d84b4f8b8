"""Between hidden states and heads. For a classifier, the hidden states are only the rows that its token depends on."""

from dataclasses import replace

import torch
from torch import Tensor

from ..padding import take_positions
from ..tracing import has_values, is_tracing
from .masks import Mask


def split_heads(rows: Tensor, n_head: int, mask: Mask) -> Tensor:
    """[B, T, H * D] -> [B, H, T, D]"""
    rows = unpacked(rows, mask)
    return rows.view(rows.shape[0], rows.shape[1], n_head, -1).transpose(1, 2)


def merge_heads(heads: Tensor, mask: Mask) -> Tensor:
    """[B, H, Q, D] -> [B, Q, H * D], packed if the queries' rows were."""
    rows = heads.transpose(1, 2)
    if is_tracing():  # A graph must not rely on the attention kernel's layout, which changes when it is lowered.
        rows = torch.cat([rows], dim=1)
    if mask.packed is None or mask.targets is not None:
        return rows.flatten(2)
    return rows.flatten(0, 1).index_select(0, mask.packed).flatten(1)


def rows_to_update(rows: Tensor, mask: Mask) -> Tensor:
    """The content rows [B, Q, C] that ask a query: all, unless this is a last layer of which few are read."""
    return rows if mask.targets is None else take_positions(unpacked(rows, mask), mask.targets)


def unpacked(rows: Tensor, mask: Mask) -> Tensor:
    """[B, T, C] as it is, or packed rows [N, C] with zeros for the padding."""
    if mask.packed is None or rows.dim() == 3:
        return rows
    assert mask.key_mask is not None
    padded = rows.new_zeros(mask.key_mask.shape[0] * mask.segment_len, rows.shape[-1])
    return padded.index_copy_(0, mask.packed, rows).view(-1, mask.segment_len, rows.shape[-1])


def only_for(pooled: Tensor, hidden: Tensor, mask: Mask, depth: int) -> tuple[Tensor, list[Mask]]:
    """The input and each layer's mask, if only the positions `pooled` [B] of the last layer are read.

    The dense layers then skip the padding, and the last layer updates one row of each text.
    """
    pooled = pooled[:, None].to(mask.device)
    if mask.key_mask is not None and has_values(pooled):
        packed = mask.key_mask[:, mask.memory_len :].scatter(1, pooled, True).flatten().nonzero()[:, 0]
        hidden, mask = hidden.flatten(0, 1).index_select(0, packed), replace(mask, packed=packed)
    return hidden, [mask] * (depth - 1) + [mask.at(pooled, sees_self=True)]
