"""Telling whether cached keys still belong to a model.

A version counter would miss a write through `.data`, which many optimizers use. So the fingerprint is the output of the
key, value and position projections for one fixed input. That is safe only for bare layers, where no hook sees the call.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from ..checks import HostCopy
from .fast_modules import with_fast_ops
from .layer_memory import attention_of, project


def fingerprint_of(layers: Iterable[nn.Module], like: Tensor) -> HostCopy:
    """[layers * 3 * H * D], for states `like` [B, T, C]."""
    # The input has no pattern and no small entry, so that every weight shows in the output.
    wave = torch.arange(1, like.shape[2] + 1, device=like.device, dtype=torch.float32).square().sin()
    probe = (wave + wave.sign() / 2).to(like.dtype).view(1, 1, -1)
    attentions = [with_fast_ops(attention_of(layer), probe) for layer in layers]
    outputs = [part for each in attentions for names in ("kv", "r") for part in project(each, probe, names)]
    return HostCopy(torch.cat(outputs, dim=-1).flatten())


def same_fingerprint(first: HostCopy | None, second: HostCopy | None) -> bool:
    if first is None or second is None:
        return False
    if (first.tensor.dtype, first.tensor.device) != (second.tensor.dtype, second.tensor.device):
        return False
    return first is second or np.array_equal(first.read(), second.read())  # type: ignore[arg-type]
