"""Choosing the function that attends."""

from collections.abc import Callable

from torch import Tensor
from transformers import PreTrainedConfig

from .blocked import blocked_attention
from .fused import fused_attention, kernel_wins
from .masks import Mask
from .scores import Keys, naive_attention

Attend = Callable[[Tensor, Keys, Mask, float], tuple[Tensor, Tensor | None]]
"""Queries [B, H, Q, D], keys, mask and dropout -> the result [B, H, Q, D] and, from the naive core, the weights."""


def fastest_attention(queries: Tensor, keys: Keys, mask: Mask, dropout: float) -> tuple[Tensor, Tensor | None]:
    return (fused_attention if kernel_wins(queries) else blocked_attention)(queries, keys, mask, dropout)


CORES: dict[str, Attend] = {"eager": naive_attention, "sdpa": fastest_attention, "triton": fused_attention}


def attention_core(config: PreTrainedConfig, output_attentions: bool) -> Attend:
    return CORES["eager" if output_attentions else config._attn_implementation or "sdpa"]


def with_head_mask(attend: Attend, factors: Tensor) -> Attend:
    """`attend`, with each head's result multiplied by its factor [H]."""

    def masked(queries: Tensor, keys: Keys, mask: Mask, dropout: float) -> tuple[Tensor, Tensor | None]:
        result, weights = attend(queries, keys, mask, dropout)
        return result * factors[:, None, None].to(result), weights

    return masked
