"""The `mems` that `generate` returns: for each sequence, all but its last token, as if it had been generated alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList
from transformers.generation.utils import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput

from ..memory.mems import Contents, Memory, contents_of, memory_of
from ..padding import padding_first, take_positions

STEPS_PER_CLEANUP = 64
Step = Callable[[Tensor, Memory, Tensor], Memory]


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
        read_again: Reads one more token [N, 1] with a mask. It is given if the model has its own `update_memory`,
            whose result cannot be put together from single states.
    """

    def __init__(self, criteria: StoppingCriteriaList, mem_len: int, has_beams: bool, read_again: Step | None) -> None:
        super().__init__(criteria)
        self.mem_len, self.has_beams, self.read_again = mem_len, has_beams, read_again
        self.prompt = self.last = Contents([])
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
        self.step, self.last = self.step + 1, contents_of(mems)
        if not self.step:
            self.prompt = self.last._replace(kv_cache=None)
        if not self.step or self.read_again:
            return
        self.added[self.step] = torch.stack([layer[-1].to(self.last.states[0].device) for layer in self.last.states])
        if self.mem_len > 0 and self.step % STEPS_PER_CLEANUP == 0:
            ends = {self.step, *self.last_steps.tolist()}
            needed = {step for end in ends for step in range(end - self.mem_len, end + 1)}
            self.added = {step: states for step, states in self.added.items() if step in needed}

    def with_mems(self, output: GenerateDecoderOnlyOutput | GenerateBeamDecoderOnlyOutput, prompt_len: int) -> object:
        last_steps, tokens = self.last_steps, output.sequences[:, prompt_len:]
        if isinstance(output, GenerateBeamDecoderOnlyOutput):
            assert output.beam_indices is not None
            past = self._along(output.beam_indices.long(), tokens)
            last_steps = (output.beam_indices >= 0).sum(dim=1) - 1
        elif (self.last_steps == self.step).all():
            past = self.last
        else:
            steps = torch.arange(self.step + 1, device=self.last_steps.device)
            rows = torch.arange(len(self.last_steps), device=steps.device)[:, None]
            past = self._along(torch.where(steps <= self.last_steps[:, None], rows, -1), tokens)
        history = output.sequences.clone(), prompt_len + last_steps
        mems = memory_of(past.states, past.mask, None, past.kv_cache if past.is_private else None, history)
        # transformers has put the last memory in its own field for a cache, whose name depends on the release.
        fields: dict[str, Any] = {name: mems if isinstance(value, Memory) else value for name, value in output.items()}
        return (BeamsWithMemory if "beam_indices" in output else SampledWithMemory)(**fields, mems=mems)

    def _along(self, rows: Tensor, tokens: Tensor) -> Contents:
        """The memory of sequences, given the batch's row [N, steps] that chose each token, or -1 after the last."""
        rows = rows.to(self.prompt.states[0].device)
        if self.read_again:
            mems = memory_of(self.prompt.states, self.prompt.mask).select_rows(rows[:, 0])
            for step in range(1, rows.shape[1]):
                mems = self.read_again(tokens[:, step - 1, None].clamp(min=0), mems, rows[:, step, None] >= 0)
            return contents_of(mems)
        steps, first = [step for step in self.added if step < rows.shape[1]], rows[:, 0]
        added = [self.added[step][:, None, rows[:, step].clamp(min=0)] for step in steps]
        states = torch.cat([torch.stack([layer.to(rows.device)[:, first] for layer in self.prompt.states]), *added], 1)
        in_prompt = (
            rows.new_ones(len(rows), self.prompt.length) if self.prompt.mask is None else self.prompt.mask[first]
        )
        is_token = torch.cat([in_prompt.bool(), rows[:, steps] >= 0], dim=1)
        length = int(is_token.sum(dim=1).max())
        slots = padding_first(is_token)[:, -(length if self.mem_len < 0 else min(length, self.mem_len)) :]
        mask = is_token.gather(1, slots)
        layers = [take_positions(layer.transpose(0, 1), slots).transpose(0, 1) for layer in states]
        return Contents(layers, mask.shape[1], None if mask.all() else mask)
