"""Telling whether cached keys still belong to a model.

A version counter would miss a write through `.data`, which many optimizers use. So the fingerprint is the output of the
key, value and position projections for one fixed input. That is safe only for bare layers, where no hook sees the call.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..checks import has_values
from .layer_memory import attention_of, project


def fingerprint_of(layers: Iterable[nn.Module], like: Tensor) -> Tensor:
    """[layers * 3 * H * D], for states `like` [B, T, C]."""
    # The input has no pattern and no small entry, so that every weight shows in the output.
    wave = torch.arange(1, like.shape[2] + 1, device=like.device, dtype=torch.float32).square().sin()
    probe = (wave + wave.sign() / 2).to(like.dtype).view(1, 1, -1)
    attentions = map(attention_of, layers)
    outputs = [part for each in attentions for names in ("kv", "r") for part in project(each, probe, names)]
    return torch.cat(outputs, dim=-1).flatten()


def same_fingerprint(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return False
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return first is second or not has_values(first) or torch.equal(first, second)
