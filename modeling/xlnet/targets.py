"""The positions that XLNet's query stream predicts."""

import torch
from torch import Tensor

from ..checks import HostCopy, check_ids, check_shape

NOT_ONE_HOT = -2


def positions_to_predict(mapping: Tensor | None, positions: Tensor | None, batch: int, length: int) -> Tensor:
    """[B, P], from `target_mapping` or from `target_positions`. Their values still need `check_targets`."""
    if positions is not None:
        if mapping is not None:
            raise ValueError("Pass target_mapping or target_positions, not both.")
        check_shape("target_positions", positions, batch, positions.shape[-1])
        if positions.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"target_positions must hold integers (torch.long), not {positions.dtype}.")
        return positions.long()
    assert mapping is not None
    if mapping.dim() != 3 or mapping.shape[0] not in (1, batch) or mapping.shape[2] != length:
        raise ValueError(f"target_mapping must have the shape [{batch}, targets, {length}], not {list(mapping.shape)}.")
    is_used, positions = (mapping == 1).long().max(dim=-1)
    positions = positions.masked_fill(is_used == 0, -1).masked_fill((mapping != 0).sum(dim=-1) > is_used, NOT_ONE_HOT)
    return positions.expand(batch, -1)


def check_targets(positions: HostCopy, length: int, is_from_mapping: bool) -> None:
    if is_from_mapping and (values := positions.read()) is not None and (values == NOT_ONE_HOT).any():
        raise ValueError("Each row of target_mapping must hold a single 1, or only zeros.")
    check_ids("target_positions", positions, length + 1, f"the input has {length} tokens", ignored=-1)
