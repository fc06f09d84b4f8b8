"""A decoding step as a CUDA graph, which spares a GPU the wait for Python between its many small kernels."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..memory import Memory
from ..outputs import LanguageModelOutput

GROWTH = 256
"""A memory that is not yet full is padded to a multiple of this, and the step is captured again when that fills."""


class CapturedStep:
    """Stands in for the model within one `generate`.

    The graph owns the memory, with its keys and values, and moves it on by one slot in each replay. So the `mems` of
    a step are overwritten by the next.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.steps_left = model, 0.0

    def __call__(self, input_ids: Tensor, mems: Memory, **inputs: object) -> Any:
        wants_more = inputs.get("output_attentions") or inputs.get("output_hidden_states")
        if wants_more or not all(layer.is_cached for layer in mems._layers):
            return self.model(input_ids, mems=mems, **inputs)
        if not self.steps_left:
            self._capture(input_ids, mems, inputs)
        self.steps_left -= 1
        self.input_ids.copy_(input_ids)
        self.replay()
        return LanguageModelOutput(logits=self.logits, mems=self.mems)

    def _capture(self, input_ids: Tensor, mems: Memory, inputs: dict[str, Any]) -> None:
        filled, limit = len(mems[0]), inputs["mem_len"] if inputs["mem_len"] > 0 else math.inf
        length = int(min(limit, (filled // GROWTH + 1) * GROWTH))
        self.steps_left = math.inf if length == limit else length - filled
        mems = mems._padded_to(length)

        # A plain call makes the position keys for this length, and starts the libraries outside the graph.
        warm = self.model(input_ids, mems=mems, **inputs).mems
        layers = [
            replace(
                own,
                position_keys=new.position_keys,
                far=new.far,
                cache=own.cache._replace(positions=new.cache.positions),
            )
            for own, new in zip(mems._layers, warm._layers, strict=True)
            if own.cache
        ]
        self.mems = Memory._of(layers, mems.attention_mask)._for_the_same_model()
        self.input_ids, self.inputs = input_ids.clone(), inputs
        self.replay = record_graph(self._step, input_ids.device)

    def _step(self) -> None:
        output, length = self.model(self.input_ids, mems=self.mems, **self.inputs), len(self.mems[0])
        self.logits = output.logits
        for own, new in zip(self.mems._layers, output.mems._layers, strict=True):
            for target, part in zip(own.parts(), new.parts(), strict=True):
                target.data.copy_(part[:, -length:])  # States and keys move together, so this is no edit of them.
        if self.mems.attention_mask is not None:
            self.mems.attention_mask.copy_(output.mems.attention_mask[:, -length:])


def record_graph(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph.replay
