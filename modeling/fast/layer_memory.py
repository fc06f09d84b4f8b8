"""What a layer gets in place of its memory on the fast path. It supplies the layer's queries, keys and values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..attention.relative import split_heads
from .cpu_ops import FastLinear, linear
from .layer_kinds import is_bare
from .packing import Packing


def attention_of(layer: Any) -> Any:
    return layer._modules.get("dec_attn") or layer.rel_attn


def project(attention: Any, states: Tensor, names: str) -> Sequence[Tensor]:
    """Apply the projections "qkv", "q", "kv", "r" or "o" of either model's attention to [B, T, C]."""
    fused = attention._modules.get("qkv_net")
    if fused is None:
        return [attention.projection(name, states) for name in names]
    if names in ("r", "o"):
        return [(attention.r_net if names == "r" else attention.o_net)(states)]
    first, states = "qkv".index(names), attention.layer_norm(states) if attention.pre_lnorm else states
    if len(names) < 3 and type(fused) in (nn.Linear, FastLinear) and fused.bias is None and is_bare(fused):
        width = fused.out_features // 3
        return linear(states, fused.weight.narrow(0, first * width, len(names) * width)).chunk(len(names), dim=-1)
    parts: Sequence[Tensor] = fused(states).chunk(3, dim=-1)
    return parts[first : first + len(names)]


def project_positions(positions: Tensor, attention: Any, like: Tensor) -> Tensor:
    """The position keys [G, H, R, D] of the encodings [G, R, C], for a layer whose input is `like`."""
    (keys,) = project(attention, positions.to(like), "r")
    return split_heads(keys, attention.n_head)


class LayerMemory:
    """Projects the memory apart from the segment, which needs no queries and no input gradient for it.

    Args:
        states: [B, M, C]
        position_keys: Gives the position keys [G, H, R, D], from the attention module and its input.
    """

    def __init__(self, states: Tensor, position_keys: Callable[[Any, Tensor], Tensor]) -> None:
        self.states, self.position_keys = states, position_keys
        self.packing: Packing | None = None
        """Set if the segment comes without its padding."""
        self.qkv_weight: Tensor | None = None
        """[C, 3 * H * D] set if the three projections were merged."""
        self.updates_few_positions = False
        """Set for a last layer whose input has only the positions that will be read.

        The whole segment, for the keys and values, then comes in the layer's argument `positions`, which is free here.
        Gradient checkpointing and FSDP track a tensor only if it is an argument.
        """

    def attention_inputs(self, attention: Any, hidden: Tensor, query_states: Tensor, positions: Any) -> tuple[Any, ...]:
        """What `keep` needs, then the queries of `query_states`, the keys, the values and the position keys."""
        segment = positions if self.updates_few_positions else hidden
        if query_states is segment and self.qkv_weight is not None:
            queries, keys, values = self.padded(segment @ self.qkv_weight).chunk(3, dim=-1)
        elif query_states is segment:
            queries, keys, values = map(self.padded, project(attention, segment, "qkv"))
        else:
            (queries,) = project(attention, query_states, "q")
            keys, values = map(self.padded, project(attention, segment, "kv"))
        queries, keys, values = (split_heads(part, attention.n_head) for part in (queries, keys, values))
        context, keys, values = self._after_memory(attention, segment, keys, values)
        return context, queries, keys, values, self.position_keys(attention, segment)

    def padded(self, states: Tensor) -> Tensor:
        return states if self.packing is None else self.packing.unpack(states)

    def _after_memory(self, attention: Any, segment: Tensor, keys: Tensor, values: Tensor) -> tuple[Any, ...]:
        if not self.states.shape[1]:
            return None, keys, values
        past_keys, past_values = self._project_memory(attention, self.states.to(segment))
        return None, torch.cat([past_keys, keys], dim=2), torch.cat([past_values, values], dim=2)

    @staticmethod
    def _project_memory(attention: Any, states: Tensor) -> list[Tensor]:
        """The keys and values [B, H, M, D] of `states` [B, M, C]."""
        length = states.shape[1]
        if states.stride(1) == 0 and not attention.training:  # The initial zeros are one state, repeated.
            states = states[:, :1]
        if states.is_inference() and torch.is_grad_enabled():  # Autograd refuses to save such a tensor.
            states = states.clone()
        parts = project(attention, states.contiguous(), "kv")
        return [split_heads(part, attention.n_head).expand(-1, -1, length, -1) for part in parts]
