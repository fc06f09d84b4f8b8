"""Choosing the attention kernel. This happens on the plain path too, since no hook can see inside it."""

from importlib import import_module

from torch import Tensor

from ..attention.masks import Mask
from ..attention.relative import Attend, Biases, naive_attention
from ..checks import is_tracing
from .blocked_attention import blocked_attention
from .extensions import Extensions


def fastest_attention(
    queries: Tensor, keys: Tensor, values: Tensor, position_keys: Tensor, biases: Biases, mask: Mask, dropout: float
) -> tuple[Tensor, None]:
    mask = mask if mask.device == queries.device else mask.on(queries.device)
    arguments = queries, keys, values, position_keys, biases, mask, dropout
    for kernel in [] if is_tracing() else Extensions.attention_kernels:
        if (result := kernel(*arguments)) is not None:
            return result, None
    return blocked_attention(*arguments)


def _triton_attention(*arguments: object) -> tuple[Tensor, None]:
    """Imported by name, because remote code does not hold it."""
    return import_module("transformers_xl.modeling.fast.triton_attention").triton_attention(*arguments)  # type: ignore[no-any-return]


ATTENTION_KERNELS: dict[str | None, Attend] = {
    None: fastest_attention,
    "sdpa": fastest_attention,
    "eager": naive_attention,
    "triton": _triton_attention,
}
"""By `attn_implementation`."""
