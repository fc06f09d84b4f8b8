"""Cutting a batch of long rows into segments. Each row is cut as if it were alone, wherever its padding lies."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ..padding import padding_first

AnyFunction = TypeVar("AnyFunction", bound=Callable[..., object])


def not_compiled(function: AnyFunction) -> AnyFunction:
    return cast(AnyFunction, torch.compiler.disable(function))


def only_callees_compiled(function: AnyFunction) -> AnyFunction:
    """For a loop over segments. `torch.compile` then needs a graph for one segment, and not one for each length."""
    return cast(AnyFunction, torch.compiler.disable(function, recursive=False))


class Segment(NamedTuple):
    positions: Tensor
    """[B, S] where each of its slots lies in the long rows."""
    attention_mask: Tensor
    """[B, S]"""
    text_lengths: Tensor
    """[B] its number of tokens without the closing ones. It is 0 in a row that has ended."""


def needs_segments(config: PreTrainedConfig, length: int) -> bool:
    segment_len = getattr(config, "segment_len", None)
    return segment_len is not None and length > segment_len


def refuse_in_segments(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} cannot be used with an input that is longer than the config's segment_len.")


@not_compiled
def cut_into_segments(attention_mask: Tensor, segment_len: int, closing_len: int) -> list[Segment]:
    """Segments of one shape, for `attention_mask` [B, L]. The last `closing_len` tokens of a row close each of them.

    A segment that is not full has its padding on the left if there are closing tokens, and otherwise on the right.
    """
    order, device = padding_first(attention_mask), attention_mask.device
    length, step = attention_mask.shape[1], segment_len - closing_len
    first, text_stop = length - attention_mask.sum(dim=1, keepdim=True), length - closing_len  # Places in `order`.
    closing = torch.arange(text_stop, length, device=device).expand(len(order), -1)
    segments = []
    for offset in range(0, max(1, text_stop - int(first.min())), step):
        start = (first + offset).clamp(max=text_stop)
        stop = (start + step).clamp(max=text_stop)
        text = (stop - step if closing_len else start) + torch.arange(step, device=device)
        is_token = torch.cat([(text >= start) & (text < stop), closing >= first], dim=1)
        positions = order.gather(1, torch.cat([text.clamp(0, length - 1), closing], dim=1))
        segments.append(Segment(positions, is_token, (stop - start)[:, 0]))
    return segments


@not_compiled
def join_segments(parts: list[Tensor], segments: list[Segment], length: int) -> Tensor:
    """Put each segment's outputs [B, S, ...] at their positions in [B, L, ...], which is zero at padding.

    Closing tokens get their outputs from the row's last segment.
    """
    joined = parts[0].new_zeros(len(parts[0]), length + 1, *parts[0].shape[2:])  # The extra slot takes the padding.
    rows = torch.arange(len(joined), device=joined.device)[:, None]
    for index, (part, segment) in enumerate(zip(parts, segments, strict=True)):
        counts = segment.attention_mask & (segment.text_lengths[:, None] > 0) if index else segment.attention_mask
        joined[rows, segment.positions.masked_fill(~counts, length).to(joined.device)] = part
    return joined[:, :length].contiguous()
