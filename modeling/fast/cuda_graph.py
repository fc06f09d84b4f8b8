"""The decoder's step as a CUDA graph, so that the GPU does not wait for Python between its many small kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .kv_cache import KVBuffer, LayerCache

STEPS_PER_CAPTURE = 256


class GraphedSteps:
    """Replays one captured step on buffers with spare slots, and captures it again when they are full.

    The graph attends over all slots of the buffers, and its inputs say which ones are visible. It only appends, so the
    `mems` of earlier steps stay as they are.
    """

    def __init__(self, decode_step: Callable[..., Tensor]) -> None:
        self.decode_step = decode_step
        self.buffers: list[KVBuffer] = []
        self.position_keys: Sequence[Tensor] = []

    def step(
        self, inputs: Any, caches: Sequence[LayerCache], position_keys: Sequence[Tensor]
    ) -> tuple[Tensor, list[LayerCache]]:
        """The output [B, 1, C] for the `StepInputs`, and each layer's cache with the new token."""
        is_captured = self._fits(inputs, caches[0], position_keys)
        start, stop = caches[0][1:] if is_captured else (0, caches[0].stop - caches[0].start)
        if not is_captured:
            self._allocate(inputs, caches, position_keys)
        self.inputs.streams.copy_(inputs.streams)
        self.inputs.slot.fill_(stop)
        self.inputs.columns.fill_(-1)[..., start : stop + 1] = inputs.columns
        if not is_captured:
            self._run()  # The libraries must start outside the graph. Running a step twice changes nothing.
            self.replay = record_graph(self._run, inputs.streams.device)
        self.replay()
        for buffer in self.buffers:
            buffer.filled = stop + 1
        return self.output.clone(), [LayerCache(buffer, start, stop + 1) for buffer in self.buffers]

    def _fits(self, inputs: Any, first: LayerCache, position_keys: Sequence[Tensor]) -> bool:
        buffer = first.buffer
        if not self.buffers or buffer is not self.buffers[0] or not first.stop == buffer.filled < buffer.capacity:
            return False
        return position_keys[0] is self.position_keys[0] and inputs.streams.shape == self.inputs.streams.shape

    def _allocate(self, inputs: Any, caches: Sequence[LayerCache], position_keys: Sequence[Tensor]) -> None:
        capacity = caches[0].stop - caches[0].start + STEPS_PER_CAPTURE
        self.buffers, self.position_keys = [], position_keys
        for cache in caches:
            buffer = KVBuffer.empty(cache.buffer.parts, capacity, 0)
            for part in buffer.parts:
                part.zero_()  # A weight of zero would not hide a NaN in a spare slot.
            buffer.write(0, cache.parts())
            self.buffers.append(buffer)
        columns = inputs.columns.new_empty(*inputs.columns.shape[:-1], capacity)
        self.inputs = type(inputs)(inputs.streams.clone(), inputs.slot.clone(), columns)

    def _run(self) -> None:
        self.output = self.decode_step(self.inputs, [buffer.parts for buffer in self.buffers], self.position_keys)


def record_graph(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph.replay
