"""What a layer of either model does: project, attend to memory and segment, and feed forward."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .attention.masks import Scope
from .attention.scores import Keys
from .memory.recurrence import LayerMemory
from .memory.track import Track
from .padding import Packing
from .tracing import is_tracing

Core = Callable[[Tensor, Keys, Scope, float], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class LayerPlan:
    """A layer's instructions.

    The hidden states are the T content rows, followed by XLNet's query rows if there are any: [B, T + P, C].
    With `packing` they are the real content rows alone: [N, C].
    """

    core: Core
    content: Scope
    query: Scope | None
    encodings: Tensor | None
    """[G, R, C] the sinusoids of the distances from `far` downwards, unless `position_keys` are cached."""
    far: int
    caches: bool
    """Whether to hand back the keys and values for the next segment."""
    position_keys: Tensor | None = None
    """[G, H, R, D]"""
    updates_content: bool = True
    """False in a last layer of which only the query rows are read."""
    packing: Packing | None = None
    shared_biases: tuple[Tensor, Tensor] | None = None
    head_mask: Tensor | None = None
    """[H]"""

    def content_rows(self, hidden: Tensor) -> Tensor:
        return hidden if self.query is None else hidden[:, : self.content.segment_len]

    def updated_rows(self, hidden: Tensor) -> Tensor:
        return hidden if self.updates_content else hidden[:, self.content.segment_len :]

    def padded(self, rows: Tensor) -> Tensor:
        return rows if self.packing is None else self.packing.unpack(rows)


@dataclass(frozen=True)
class Attended:
    """What a layer produces besides its hidden states."""

    memory: LayerMemory
    position_keys: Tensor | None
    weights: tuple[Tensor | None, ...]


class RelativeAttention(nn.Module):
    """Multi-head attention over memory and segment. A subclass owns the weights, under the names they have on disk."""

    def __init__(self, n_head: int) -> None:
        super().__init__()
        self.n_head = n_head

    def cached_modules(self) -> list[nn.Module]:
        """The modules on which content keys, values and position keys depend."""
        raise NotImplementedError

    def project_segment(self, hidden: Tensor, plan: LayerPlan) -> tuple[Tensor, Tensor, Tensor]:
        """Queries for the rows to update, then keys and values for the content rows, each [..., H * D]."""
        raise NotImplementedError

    def project_memory(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values [B, M, H * D]."""
        raise NotImplementedError

    def project_positions(self, encodings: Tensor) -> Tensor:
        """Position keys [G, R, H * D]."""
        raise NotImplementedError

    def make_keys(self, content: Tensor, values: Tensor, positions: Tensor, plan: LayerPlan) -> Keys:
        """Complete the keys with this layer's biases."""
        raise NotImplementedError

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """The output projection, the residual connection and the layer norm."""
        raise NotImplementedError

    def weight_dropout(self) -> float:
        """The probability of dropping an attention weight."""
        raise NotImplementedError

    def forward(self, hidden: Tensor, plan: LayerPlan, memory: LayerMemory) -> tuple[Tensor, Attended]:
        queries, new_keys, new_values = (self._heads(plan.padded(p)) for p in self.project_segment(hidden, plan))
        content_keys, values = self._with_memory(new_keys, new_values, memory, plan)
        positions = plan.position_keys
        if positions is None:
            assert plan.encodings is not None
            positions = self._heads(self.project_positions(plan.encodings)).contiguous()
        keys = self.make_keys(content_keys.data, values.data, positions, plan)

        scopes = [scope for scope in (plan.content if plan.updates_content else None, plan.query) if scope is not None]
        streams = queries.split([scope.query_len for scope in scopes], dim=2) if len(scopes) > 1 else [queries]
        dropout = self.weight_dropout()
        results = [plan.core(stream, keys, scope, dropout) for stream, scope in zip(streams, scopes, strict=True)]
        rows = [result.transpose(1, 2) for result, _ in results]
        # A graph must not rely on the attention kernel's layout, which differs between tracing and lowering.
        attended = torch.cat(rows, dim=1) if len(rows) > 1 or is_tracing() else rows[0]
        if plan.head_mask is not None:
            attended = attended * plan.head_mask[:, None].to(attended)
        if plan.packing is not None:
            attended = plan.packing.pack(attended)

        hidden = self.finish(plan.updated_rows(hidden), attended.flatten(-2))
        weights = tuple(weights for _, weights in results)
        if not plan.caches:
            return hidden, Attended(LayerMemory(memory.states), None, weights)
        return hidden, Attended(replace(memory, keys=content_keys, values=values), positions, weights)

    def _heads(self, rows: Tensor) -> Tensor:
        """[B, T, H * D] -> [B, H, T, D]"""
        return torch.unflatten(rows, -1, (self.n_head, -1)).transpose(1, 2)

    def _with_memory(self, keys: Tensor, values: Tensor, memory: LayerMemory, plan: LayerPlan) -> tuple[Track, Track]:
        """Put the memory's keys and values before the segment's [B, H, T, D], projecting them unless cached."""
        past_keys, past_values = memory.keys, memory.values
        if past_keys is None or past_values is None:
            if not plan.content.memory_len:
                return Track(keys.contiguous(), 2), Track(values.contiguous(), 2)
            states = memory.states.data.transpose(0, 1).to(keys.device)
            if not is_tracing() and states.stride(1) == 0:  # The initial zeros are one state, repeated.
                states = states[:, :1]
            length = plan.content.memory_len
            past_keys, past_values = (
                Track(self._heads(past).expand(-1, -1, length, -1), 2) for past in self.project_memory(states)
            )
        if plan.caches:
            return past_keys.extended(keys), past_values.extended(values)
        keys, values = torch.cat([past_keys.data, keys], dim=2), torch.cat([past_values.data, values], dim=2)
        return Track(keys, 2), Track(values, 2)


class RecurrentLayer(GradientCheckpointingLayer):
    """Attention, then the feed-forward network. A subclass holds the two under the names that they have on disk."""

    def sublayers(self) -> tuple[RelativeAttention, nn.Module]:
        raise NotImplementedError

    def forward(self, hidden: Tensor, plan: LayerPlan, memory: LayerMemory) -> tuple[Tensor, Attended]:
        attention, feed_forward = self.sublayers()
        hidden, attended = attention(hidden, plan, memory)
        return feed_forward(hidden), attended


def mark_used(output: Tensor, *parameters: Tensor) -> Tensor:
    """Give parameters that this input does not reach a zero gradient, since DDP waits for all of them."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized() and torch.is_grad_enabled()):
        return output
    return output + sum(parameter.flatten()[0] * 0 for parameter in parameters)
