"""Telling ordinary calls from those that `torch.compile`, an exporter or a CUDA graph records."""

import torch


def is_tracing() -> bool:
    """Whether a graph is being recorded, so that nothing may be cached or depend on a tensor's values."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
