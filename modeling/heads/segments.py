"""Cutting a batch of long rows into segments. Each row is cut as if it were alone, wherever its padding lies."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, distributed, nn
from transformers import PreTrainedConfig
from transformers.integrations.fsdp import is_fsdp_managed_module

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


def evaluation_lengths(config: PreTrainedConfig) -> dict[str, Any]:
    """Arguments for a language model's `forward` that make it read as `evaluate` does, as far as the config says."""
    tested = getattr(config, "evaluation", None) or {}
    names = ("mem_len",) if hasattr(config, "bi_data") else ("mem_len", "clamp_len", "same_length")
    lengths = {name: tested[name] for name in names if name in tested}
    recorded = tested.get("tgt_len") or getattr(config, "tgt_len", None), getattr(config, "segment_len", None)
    return lengths | ({"segment_len": min(filter(None, recorded))} if any(recorded) else {})


def segment_len_for(model: Any, tokens: Any, segment_len: int | None = None) -> int | None:
    """The length of the segments in which to read `tokens` [B, L, ...], or None for one piece.

    Args:
        segment_len: Overrides the config's. -1 is one piece.
    """
    segment_len = getattr(model.config, "segment_len", None) if segment_len is None else segment_len
    if segment_len is None or segment_len == -1:
        return None
    if segment_len < 1:
        raise ValueError(f"segment_len must be positive, or -1 to read the input in one piece, not {segment_len}.")
    return segment_len if largest_in_any_process(model, tokens.shape[1], tokens.device) > segment_len else None


def classifies_in_segments(model: nn.Module, tokens: Any) -> bool:
    if segment_len_for(model, tokens) is None:
        return False
    if _is_distributed() and _has_sharded_weights(model):
        raise ValueError(
            "A sequence classifier cannot read an input longer than segment_len under FSDP or ZeRO 3: each process "
            "needs its own number of segments, and they would wait for each other without end. Use DDP or ZeRO 2."
        )
    return True


def largest_in_any_process(model: nn.Module, length: int, device: torch.device) -> int:
    """Processes that share out the weights must call each layer equally often, or they wait for each other forever."""
    return _largest_if_sharded(model, length, device) if _is_distributed() else length


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


@not_compiled
def _has_sharded_weights(model: nn.Module) -> bool:
    is_under_zero_3 = any(hasattr(parameter, "ds_id") for parameter in model.parameters())
    return is_under_zero_3 or any(map(is_fsdp_managed_module, model.modules()))


@not_compiled
def _largest_if_sharded(model: nn.Module, length: int, device: torch.device) -> int:
    if not _has_sharded_weights(model):
        return length
    largest = torch.tensor(length, device=device)
    distributed.all_reduce(largest, distributed.ReduceOp.MAX)
    return int(largest)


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
