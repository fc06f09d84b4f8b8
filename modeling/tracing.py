"""Telling ordinary calls from those that `torch.compile`, an exporter or a CUDA graph records."""

import torch
from torch import Tensor
from torch._subclasses import FakeTensor


def is_tracing() -> bool:
    """Whether a graph is being recorded, so that nothing may be cached or depend on a tensor's values."""
    if torch.compiler.is_compiling() or is_jit_tracing():
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_jit_tracing() -> bool:
    """Whether that graph is TorchScript's, in which sizes are tensors and outputs can only be tensors."""
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined]


def has_values(tensor: Tensor) -> bool:
    """Whether Python may look at this tensor's values, to check them or to take a short cut."""
    return not (is_tracing() or tensor.is_meta or isinstance(tensor, FakeTensor))


def size(tensor: Tensor, dim: int) -> int:
    """A size to compute with. TorchScript's graphs get it as a constant."""
    length = tensor.shape[dim]
    return int(length) if type(length) is Tensor else length  # type: ignore[comparison-overlap]
