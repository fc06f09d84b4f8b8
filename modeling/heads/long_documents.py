"""Classifying a text of any length by reading it in segments, with memory."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ..outputs import LogitsOutput
from ..padding import padding_first
from .losses import classification_loss


def needs_segments(config: PreTrainedConfig, length: int) -> bool:
    segment_len = getattr(config, "segment_len", None)
    return segment_len is not None and length > segment_len


def refuse_in_segments(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} cannot be used with an input that is longer than the config's segment_len.")


def classify_in_segments(
    model: PreTrainedModel,
    inputs: dict[str, Tensor | None],
    mask: Tensor | None,
    mems: Sequence[Tensor] | None,
    labels: Tensor | None,
    ending: int,
    mem_len: int,
    output_hidden_states: bool | None,
    num_items_in_batch: Tensor | int | None,
) -> LogitsOutput:
    """Run a classifier on each segment of `inputs` [B, L, ...], and pool its logits.

    The last `ending` tokens of a text (XLNet's `<sep>` `<cls>`) close each of its segments. A class gets its highest
    logit in any segment, so evidence counts wherever it lies; a regression gets the mean by length. Reading only the
    last segment would not do, since the memory reaches a few segments back and passes no gradient.
    The hidden states [B, L, C] are zero at padding, and the closing tokens have those of the text's last segment.
    """
    config = model.config
    given = {name: tensor for name, tensor in inputs.items() if tensor is not None}
    tokens = next(iter(given.values()))
    mask = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask
    order, step = padding_first(mask), config.segment_len - ending
    length = mask.shape[1]
    first, body_stop = length - mask.sum(dim=1), length - ending  # Where each text lies in `order`.
    is_regression = config.problem_type == "regression" or config.num_labels == 1

    rows, logits = torch.arange(len(mask), device=mask.device), None
    hidden_states: list[Tensor] = []
    options = {"use_cache": True, "mem_len": mem_len, "output_hidden_states": output_hidden_states, "return_dict": True}
    for offset in range(0, length, step):
        start = first[rows] + offset
        if offset:
            unfinished = start < body_stop
            if not unfinished.any():
                break
            if not unfinished.all():
                rows, start = rows[unfinished], start[unfinished]
                mems = mems and mems.select_rows(unfinished)  # type: ignore[attr-defined]
        stop = (start + step).clamp(max=body_stop)
        body = stop[:, None] + torch.arange(-step, 0, device=mask.device)
        closing = torch.arange(body_stop, length, device=mask.device).expand(len(rows), -1)
        real = torch.cat([body >= start[:, None], closing >= first[rows, None]], dim=1)
        positions = order[rows[:, None], torch.cat([body.clamp(min=0), closing], dim=1)]
        segment = {name: tensor[rows[:, None], positions] for name, tensor in given.items()}
        output = model.forward(**segment, attention_mask=real, mems=mems, **options)
        for layer, states in enumerate(output.hidden_states or ()):
            if not offset:
                hidden_states.append(states.new_zeros(*mask.shape, states.shape[-1]))
            places = rows[:, None].expand_as(real)[real], positions[real]
            hidden_states[layer][tuple(index.to(states.device) for index in places)] = states[real.to(states.device)]
        mems, new = output.mems, output.logits.to(mask.device)
        if is_regression:
            share = (stop - start).clamp(min=1) / (body_stop - first[rows]).clamp(min=1)
            new = new * share[:, None].to(new)
        if logits is not None:
            new = logits.index_copy(0, rows, logits[rows] + new if is_regression else torch.maximum(logits[rows], new))
        logits = new
    assert logits is not None
    loss = None if labels is None else classification_loss(logits, labels, config, num_items_in_batch)
    return LogitsOutput(loss=loss, logits=logits, hidden_states=tuple(hidden_states) or None)
