"""Classifying a text of any length by reading it in segments, with memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ..checks import HostCopy
from ..outputs import SegmentedOutput
from .losses import classification_loss
from .segments import Segment, cut_into_segments, join_segments, not_compiled, only_callees_compiled


@only_callees_compiled
def classify_in_segments(
    model: PreTrainedModel,
    inputs: dict[str, Tensor | None],
    mask: Tensor | None,
    mems: Sequence[Tensor] | None,
    closing_len: int,
    options: dict[str, Any],
    labels: HostCopy | None,
    num_items_in_batch: Tensor | int | None,
    skips_ended_rows: bool,
    output_segments: bool,
) -> SegmentedOutput:
    """Run a classifier on each segment of `inputs` [B, L, ...], and pool its logits.

    Args:
        closing_len: How many of a text's last tokens (XLNet's `<sep>` `<cls>`) close each of its segments.
        options: Further arguments for each segment's `forward`.
        skips_ended_rows: False keeps the batch size fixed, which suits a compiled model.
        output_segments: Also return each segment's logits and length.
    """
    tokens: Any = inputs["inputs_embeds"] if inputs["input_ids"] is None else inputs["input_ids"]
    mask = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask
    segments = cut_into_segments(mask, model.config.segment_len, closing_len)
    rows = torch.arange(len(mask), device=mask.device)
    outputs: list[tuple[Tensor, ...]] = []
    for segment in segments:
        if outputs and skips_ended_rows and not (has_text := segment.text_lengths[rows] > 0).all():
            rows, mems = rows[has_text], mems and mems.select_rows(has_text)  # type: ignore[attr-defined]
        output = model.forward(**_inputs_of(segment, rows, inputs), mems=mems, use_cache=True, **options)
        outputs.append((rows, output.logits, *(output.hidden_states or ())))
        mems = output.mems
    logits, hidden_states, by_segment = _pooled(outputs, segments, mask.shape[1], model.config)
    loss = None if labels is None else classification_loss(logits, labels, model.config, num_items_in_batch)
    details = by_segment if output_segments else {}
    return SegmentedOutput(loss=loss, logits=logits, hidden_states=hidden_states or None, **details)


@not_compiled
def _inputs_of(segment: Segment, rows: Tensor, inputs: dict[str, Tensor | None]) -> dict[str, Any]:
    places = rows[:, None], segment.positions[rows]
    by_token = {name: tensor[places] for name, tensor in inputs.items() if tensor is not None}
    return {**by_token, "attention_mask": segment.attention_mask[rows], "return_dict": True}


@not_compiled
def _pooled(
    outputs: list[tuple[Tensor, ...]], segments: list[Segment], length: int, config: PreTrainedConfig
) -> tuple[Tensor, tuple[Tensor, ...], dict[str, Any]]:
    """The texts' logits, hidden states and details by segment, from each segment's rows, logits and hidden states.

    A class gets its highest logit in any segment, so evidence counts wherever it lies. A regression gets the mean by
    length. The last segment alone would not do, since the memory reaches only a few segments back.
    """
    batch = len(segments[0].positions)
    full = [
        [part.new_zeros(batch, *part.shape[1:]).index_copy(0, rows.to(part.device), part) for part in parts]
        for rows, *parts in outputs
    ]
    by_segment, *by_layer = zip(*full, strict=True)
    logits = torch.stack(by_segment)
    lengths = torch.stack([segment.text_lengths for segment in segments]).to(logits.device)[..., None]
    lengths[0].clamp_(min=1)  # An empty text still has its first segment.
    details = {"segment_logits": logits.transpose(0, 1), "segment_lengths": lengths[..., 0].T}
    if config.problem_type == "regression" or config.num_labels == 1:
        logits = (logits * (lengths / lengths.sum(dim=0)).to(logits)).sum(dim=0)
    else:
        logits = logits.masked_fill(lengths == 0, -torch.inf).amax(dim=0)
    return logits, tuple(join_segments(list(states), segments, length) for states in by_layer), details
