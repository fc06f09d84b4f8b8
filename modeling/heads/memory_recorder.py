"""The `mems` that `generate` returns: for each sequence, all but its last token, as if it had been generated alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList
from transformers.generation.utils import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput

from ..memory import Memory
from ..padding import padding_first, take_positions

STEPS_PER_CLEANUP = 64


@dataclass
class SampledWithMemory(GenerateDecoderOnlyOutput):
    mems: Memory | None = None


@dataclass
class BeamsWithMemory(GenerateBeamDecoderOnlyOutput):
    mems: Memory | None = None


class MemoryRecorder(StoppingCriteriaList):
    """Records the state that each step adds. It stands in for the stopping criteria, to see where each row ends.

    The last step's memory is not enough: a row that ended early went on reading padding, and a finished beam left it.

    Args:
        mem_len: How many tokens a row keeps, or -1 for all.
    """

    def __init__(self, criteria: StoppingCriteriaList, mem_len: int, has_beams: bool) -> None:
        super().__init__(criteria)
        self.mem_len, self.has_beams = mem_len, has_beams
        self.prompt = self.last = Memory(())
        self.step = -1
        self.added: dict[int, Tensor] = {}
        """[layers, rows, C] by step. Step 0 reads the prompt, and step n reads the n-th generated token."""
        self.last_steps = torch.empty(0)
        """For each sequence that may be returned, the step that chose its last token so far."""
        self._has_ended = torch.tensor(False)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        stops = super().__call__(*args, **kwargs)
        if not self.has_beams:
            now = torch.full_like(stops, self.step, dtype=torch.long)
            self.last_steps = torch.where(self._has_ended, self.last_steps, now) if self.step else now
            self._has_ended = self._has_ended | stops
        return stops

    def note_finished_beams(self, beam_indices: Tensor) -> None:
        self.last_steps = (beam_indices >= 0).sum(dim=-1).flatten() - 1

    def record(self, mems: Memory) -> None:
        self.step, self.last = self.step + 1, mems
        if not self.step:
            self.prompt = mems._without_kv_cache()
            return
        self.added[self.step] = torch.stack([states[-1].to(mems._states[0].device) for states in mems._states])
        if self.mem_len > 0 and self.step % STEPS_PER_CLEANUP == 0:
            ends = {self.step, *self.last_steps.tolist()}
            needed = {step for end in ends for step in range(end - self.mem_len, end + 1)}
            self.added = {step: states for step, states in self.added.items() if step in needed}

    def with_mems(self, output: GenerateDecoderOnlyOutput | GenerateBeamDecoderOnlyOutput, prompt_len: int) -> object:
        last_steps = self.last_steps
        if isinstance(output, GenerateBeamDecoderOnlyOutput):
            assert output.beam_indices is not None
            mems, last_steps = self._along(output.beam_indices.long()), (output.beam_indices >= 0).sum(dim=1) - 1
        elif (self.last_steps == self.step).all():
            mems = self.last
        else:
            steps = torch.arange(self.step + 1, device=self.last_steps.device)
            rows = torch.arange(len(self.last_steps), device=steps.device)[:, None]
            mems = self._along(torch.where(steps <= self.last_steps[:, None], rows, -1))
        mems._history = output.sequences.clone(), prompt_len + last_steps
        # transformers has put the last memory in its own field for a cache, whose name depends on the release.
        fields: dict[str, Any] = {name: mems if isinstance(value, Memory) else value for name, value in output.items()}
        return (BeamsWithMemory if "beam_indices" in output else SampledWithMemory)(**fields, mems=mems)

    def _along(self, rows: Tensor) -> Memory:
        """The memory of sequences, given the batch's row [N, steps] that chose each token, or -1 after the last."""
        rows = rows.to(self.prompt._states[0].device)
        prompt, steps = self.prompt.select_rows(rows[:, 0]), [step for step in self.added if step < rows.shape[1]]
        added = [self.added[step][:, None, rows[:, step].clamp(min=0)] for step in steps]
        states = torch.cat([torch.stack([layer.to(rows.device) for layer in prompt._states]), *added], dim=1)
        is_token = torch.cat([prompt._full_mask(), rows[:, steps] >= 0], dim=1)
        length = int(is_token.sum(dim=1).max())
        slots = padding_first(is_token)[:, -(length if self.mem_len < 0 else min(length, self.mem_len)) :]
        mask = is_token.gather(1, slots)
        layers = [take_positions(layer.transpose(0, 1), slots).transpose(0, 1) for layer in states]
        return Memory._private(layers, None if mask.all() else mask)
