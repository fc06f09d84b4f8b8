"""Reading rows of any length in segments, with memory, for the heads that have an output at each position."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..checks import check_resets, check_shape
from ..outputs import BaseOutput
from ..padding import padding_first, take_positions
from .segments import largest_in_any_process, not_compiled, only_callees_compiled


@only_callees_compiled
def read_in_segments(
    body: Any,
    segment_len: int,
    inputs: dict[str, Any],
    mask: Tensor | None,
    mems: Sequence[Tensor] | None,
    options: dict[str, Any],
    one_shape: bool,
) -> BaseOutput:
    """What a loop over each row's segments gives, as one output. It is zero at padding.

    Args:
        body: The base model.
        inputs: Its arguments that have an entry for each position, and XLNet's `target_positions`. Any may be None.
        mask: [B, L] false at padding.
        options: Its other arguments, which are the same for each segment.
        one_shape: Fill up the last segment, which suits a compiled model.
    """
    if body.config.output_attentions if options.get("output_attentions") is None else options["output_attentions"]:
        raise ValueError(
            f"output_attentions needs an input that is read in one piece, but this one is read in segments of "
            f"{segment_len}. Pass segment_len=-1 to a language model or its generate, or leave the config's unset."
        )
    rows = _LongRows(body, segment_len, inputs, mask, one_shape)
    for index in range(rows.count):
        memory = {"mems": mems, "use_cache": True if index < rows.count - 1 else options.get("use_cache")}
        output = body(**rows.segment(index), **options | memory, return_dict=True)
        rows.outputs.append((output[0], *(output.hidden_states or ())))
        mems = output.mems
    last, *hidden_states = rows.joined()
    return BaseOutput(last, mems, tuple(hidden_states) or None)  # type: ignore[arg-type]


class _LongRows:
    """A batch whose padding has been moved to the right, so that each row is cut as if it were alone."""

    @not_compiled
    def __init__(
        self,
        body: nn.Module,
        segment_len: int,
        inputs: dict[str, Any],
        mask: Tensor | None,
        one_shape: bool,
    ) -> None:
        self.inputs = {name: tensor for name, tensor in inputs.items() if tensor is not None}
        tokens = self.inputs["input_ids" if "input_ids" in self.inputs else "inputs_embeds"]
        batch, length = tokens.shape[:2]
        mask = tokens.new_ones(batch, length, dtype=torch.bool) if mask is None else mask.to(tokens.device)
        self.segment_len, self.length = segment_len, length
        self.targets = self.inputs.pop("target_positions", None)
        self.perm_mask = _checked_perm_mask(self.inputs.pop("perm_mask", None), mask)
        for name in self.inputs.keys() & {"token_type_ids", "input_q"}:
            check_shape(name, self.inputs[name], batch, length)
        if "resets" in self.inputs:
            self.inputs["resets"] = _on_tokens(check_resets(self.inputs["resets"], tokens).tensor, mask)

        lengths = mask.sum(dim=1, keepdim=True)
        longest = largest_in_any_process(body, max(1, int(lengths.max())), tokens.device)
        self.count = -(-longest // segment_len)
        slots = torch.arange(self.count * segment_len if one_shape else longest, device=tokens.device)
        last_slots = (lengths - 1).clamp(min=0)
        # [B, slots] where each slot lies in the given rows. Padding repeats the last token.
        self.positions, self.is_token = padding_first(~mask).gather(1, slots.minimum(last_slots)), slots < lengths
        if self.targets is not None:
            targets = self.targets.to(tokens.device)
            self.target_slots = F.pad(mask.cumsum(dim=1), (1, 0)).gather(1, targets.clamp(min=0))
            # A target after a row's end belongs to the row's last segment.
            self.target_segments = (self.target_slots.minimum(last_slots) // segment_len).masked_fill(targets < 0, -1)
        self.target_order: list[Tensor] = []
        self.outputs: list[tuple[Tensor, ...]] = []
        """Each segment's last states, and then its hidden states."""

    @not_compiled
    def segment(self, index: int) -> dict[str, Tensor]:
        start = index * self.segment_len
        positions, is_token = (part[:, start : start + self.segment_len] for part in (self.positions, self.is_token))
        inputs = {name: take_positions(tensor, positions) for name, tensor in self.inputs.items()}
        if "resets" in inputs:
            inputs["resets"] = inputs["resets"] & is_token
        if self.perm_mask is not None:
            rows = torch.arange(len(positions), device=positions.device)[:, None, None]
            inputs["perm_mask"] = self.perm_mask[rows, positions[:, :, None], positions[:, None]] & is_token[:, :, None]
        if self.targets is not None:
            is_here = self.target_segments == index
            order = padding_first(~is_here)[:, : max(1, int(is_here.sum(dim=1).max()))]
            is_used = is_here.gather(1, order)
            inputs["target_positions"] = (self.target_slots.gather(1, order) - start).masked_fill(~is_used, -1)
            self.target_order.append(order.masked_fill(~is_used, self.targets.shape[1]))
        return inputs | {"attention_mask": is_token.contiguous()}

    @not_compiled
    def joined(self) -> list[Tensor]:
        """Each of `outputs` for the whole rows."""
        by_position = self.positions.masked_fill(~self.is_token, self.length), self.length
        by_target = by_position if self.targets is None else (torch.cat(self.target_order, 1), self.targets.shape[1])
        # XLNet's output is its query stream, and its hidden states alternate between the two streams.
        streams = enumerate(zip(*self.outputs, strict=True))
        return [
            _placed(torch.cat(parts, dim=1), *(by_position if index % 2 else by_target)) for index, parts in streams
        ]


def _placed(states: Tensor, places: Tensor, length: int) -> Tensor:
    """[B, length, C] with `states` [B, N, C] at `places` [B, N]. Those at `length` are dropped."""
    rows = torch.arange(len(states), device=states.device)[:, None]
    placed = states.new_zeros(len(states), length + 1, states.shape[2])
    placed[rows, places.to(states.device)] = states
    return placed[:, :length].contiguous()


def _on_tokens(resets: Tensor, mask: Tensor) -> Tensor:
    """Move each reset that lies on padding to the next token."""
    seen = (resets.cumsum(dim=1) * mask).cummax(dim=1).values
    return seen > F.pad(seen[:, :-1], (1, 0))


def _checked_perm_mask(perm_mask: Tensor | None, mask: Tensor) -> Tensor | None:
    if perm_mask is None:
        return None
    batch, length = mask.shape
    check_shape("perm_mask", perm_mask, 1 if len(perm_mask) == 1 else batch, length, length)
    perm_mask = perm_mask.to(mask.device, torch.bool)
    if (perm_mask.tril(-1) & mask[:, :, None] & mask[:, None]).any():
        raise ValueError(
            "This perm_mask hides earlier tokens, but the input is longer than segment_len, and the memory of earlier "
            "segments cannot be hidden. Only a left-to-right order can be read in segments."
        )
    return perm_mask.expand(batch, -1, -1)
