"""Finding, moving and skipping the padding of a batch."""

import torch
from torch import Tensor


def last_token(mask: Tensor) -> Tensor:
    """The position [B] of each row's last true entry."""
    return (mask.long() * torch.arange(mask.shape[1], device=mask.device)).argmax(dim=1)


def padding_first(mask: Tensor) -> Tensor:
    """The positions [B, T] that move each row's padding to its left and keep the order of the rest."""
    length = mask.shape[1]
    return (mask.long() * length + torch.arange(length, device=mask.device)).argsort(dim=1)


def take_positions(tensor: Tensor, positions: Tensor) -> Tensor:
    """Pick positions [B, P] from each row of [B, T, ...]."""
    rows = torch.arange(tensor.shape[0], device=tensor.device)
    return tensor[rows[:, None], positions.to(tensor.device)]
