"""Padding that is marked in the states themselves, so that a plain list made from `mems` still has it.

A padded position holds -0.0 in every feature. That survives `detach`, `clone`, `to`, `cat` and indexing, and it equals
zero for any code that does not look for it.
"""

import torch
from torch import Tensor


def with_marks(states: Tensor, attention_mask: Tensor | None) -> Tensor:
    """A contiguous copy of `states` [M, B, C], marked where `attention_mask` [B, M] is false."""
    if states.requires_grad and not torch.is_grad_enabled():  # Looking at `mems` must not cut it from the graph.
        with torch.inference_mode(False), torch.enable_grad():
            return with_marks(states, attention_mask)
    # Adding zero turns -0.0 into 0.0, so that no token looks like padding.
    copy = states.clone(memory_format=torch.contiguous_format) + 0.0
    if attention_mask is None:
        return copy
    return copy.masked_fill(~attention_mask.to(copy.device).t()[:, :, None], -0.0)


def is_unedited(original: Tensor, copy: Tensor, attention_mask: Tensor | None) -> Tensor:
    """One boolean: whether a `copy` that `with_marks` made of `original` still has the same tokens."""
    if (copy.shape, copy.dtype, copy.device, copy.requires_grad) != (
        original.shape,
        original.dtype,
        original.device,
        False,
    ):
        return original.new_zeros((), dtype=torch.bool)
    is_same = (copy == original).all(dim=-1)
    return (is_same if attention_mask is None else is_same | ~attention_mask.to(copy.device).t()).all()


def mask_from_marks(layers: list[Tensor]) -> Tensor:
    """The attention mask [B, M] of the layers' states [M, B, C]."""
    # A state that the user multiplied by zero could look marked by chance, but hardly in two layers at once.
    ends = torch.cat([layers[0].detach(), layers[-1].detach().to(layers[0])], dim=-1)
    is_negative_zero = (ends == 0) & (ends.reciprocal() < 0)  # ONNX has no `signbit`.
    return ~is_negative_zero.all(dim=-1).t()
