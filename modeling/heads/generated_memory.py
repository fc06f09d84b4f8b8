"""The `mems` that `generate` returns: for each sequence, all but its last token, as if it had been generated alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList
from transformers.generation.utils import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput

from ..memory import Memory
from ..padding import padding_first, take_positions


@dataclass
class SampledWithMemory(GenerateDecoderOnlyOutput):
    mems: Memory | None = None


@dataclass
class BeamsWithMemory(GenerateBeamDecoderOnlyOutput):
    mems: Memory | None = None


class Trail(StoppingCriteriaList):
    """Stands in for the stopping criteria to see where each row ends, and notes the state that each step adds.

    The last step's memory will not do: a row that ended early went on reading padding, and a finished beam left it.
    """

    def __init__(self, criteria: StoppingCriteriaList, mem_len: int) -> None:
        super().__init__(criteria)
        self.mem_len = mem_len
        self.prompt = self.last = Memory(())
        self.added: list[Tensor] = []
        self.stops: list[Tensor] = []

    def __call__(self, *args: object, **kwargs: object) -> Any:
        self.stops.append(super().__call__(*args, **kwargs))
        return self.stops[-1]

    def record(self, mems: Memory) -> None:
        if self.prompt:
            self.added.append(torch.stack([states[-1] for states in mems]))
        else:
            self.prompt = Memory(mems, mems.attention_mask)
        self.last = mems

    def with_mems(self, output: GenerateDecoderOnlyOutput | GenerateBeamDecoderOnlyOutput) -> object:
        if isinstance(output, GenerateBeamDecoderOnlyOutput):
            assert output.beam_indices is not None
            mems = self._along(output.beam_indices.long())
        else:
            stops = torch.stack(self.stops, dim=1).long()
            had_ended = stops.cumsum(dim=1) - stops > 0
            rows = torch.arange(len(stops), device=stops.device)[:, None].expand_as(stops).masked_fill(had_ended, -1)
            is_whole = len(self.stops) == len(self.added) + 1 and not had_ended.any()
            mems = self.last if is_whole else self._along(rows)
        # transformers has put the last memory in its own field for a cache, whose name depends on the release.
        fields: dict[str, Any] = {name: mems if isinstance(value, Memory) else value for name, value in output.items()}
        return (BeamsWithMemory if "beam_indices" in output else SampledWithMemory)(**fields, mems=mems)

    def _along(self, rows: Tensor) -> Memory:
        """The memory of sequences [N, steps], given the batch's row that chose each token, or -1 past the last."""
        rows = rows.to(self.prompt[0].device)
        prompt, later = self.prompt.select_rows(rows[:, 0]), rows[:, 1:]
        steps = [added[:, later[:, step].clamp(min=0)] for step, added in enumerate(self.added[: later.shape[1]])]
        states = torch.cat([torch.stack(list(prompt)), *(step[:, None] for step in steps)], dim=1)
        real = torch.cat([prompt._mask(), later >= 0], dim=1)
        length = int(real.sum(dim=1).max())
        slots = padding_first(real)[:, -(length if self.mem_len < 0 else min(length, self.mem_len)) :]
        mask = real.gather(1, slots)
        layers = (take_positions(layer.transpose(0, 1), slots).transpose(0, 1).contiguous() for layer in states)
        return Memory(layers, None if mask.all() else mask)
