"""The positions that XLNet's query stream predicts."""

from torch import Tensor

from ..checks import check_ids, check_shape, has_values


def positions_to_predict(mapping: Tensor | None, positions: Tensor | None, batch: int, length: int) -> Tensor | None:
    """[B, P], from `target_mapping` or from `target_positions`."""
    if positions is not None:
        if mapping is not None:
            raise ValueError("Pass target_mapping or target_positions, not both.")
        check_shape("target_positions", positions, batch, positions.shape[-1])
        check_ids("target_positions", positions, length + 1, f"the input has {length} tokens", ignored=-1)
        return positions.long()
    if mapping is None:
        return None
    if mapping.dim() != 3 or mapping.shape[0] not in (1, batch) or mapping.shape[2] != length:
        raise ValueError(f"target_mapping must have the shape [{batch}, targets, {length}], not {list(mapping.shape)}.")
    chosen = (mapping == 1).long()
    if has_values(mapping) and ((mapping != 0).sum(dim=-1) > chosen.amax(dim=-1)).any():
        raise ValueError("Each row of target_mapping must hold a single 1, or only zeros.")
    return chosen.argmax(dim=-1).masked_fill(chosen.amax(dim=-1) == 0, -1).expand(batch, -1)
