"""Finding, moving and marking the padding of a batch."""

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


def with_marks(states: Tensor, attention_mask: Tensor | None) -> Tensor:
    """A contiguous copy of a memory [M, B, C] that holds -0.0 wherever `attention_mask` [B, M] is false.

    So a plain list made from `mems` still has its padding. The mark survives `detach`, `clone`, `to`, `cat` and
    indexing, and it equals zero for any code that does not look for it.
    """
    if states.requires_grad and not torch.is_grad_enabled():  # Looking at `mems` must not cut it from the graph.
        with torch.inference_mode(False), torch.enable_grad():
            return with_marks(states, attention_mask)
    # Adding zero turns -0.0 into 0.0, so that no token looks like padding.
    copy = states.clone(memory_format=torch.contiguous_format) + 0.0
    if attention_mask is None:
        return copy
    return copy.masked_fill(
        ~attention_mask.to(copy.device).t()[attention_mask.shape[1] - copy.shape[0] :, :, None], -0.0
    )


def mask_from_marks(layers: list[Tensor]) -> Tensor:
    """The attention mask [B, M] of the layers' states [M, B, C]."""
    if any(states.shape[0] != layers[0].shape[0] for states in layers):
        layers = [max(layers, key=len)]
    # A state that the user multiplied by zero could look marked by chance, but hardly in two layers at once.
    ends = torch.cat([layers[0].detach(), layers[-1].detach().to(layers[0])], dim=-1)
    is_negative_zero = (ends == 0) & (ends.reciprocal() < 0)  # ONNX has no `signbit`.
    return ~is_negative_zero.all(dim=-1).t()
