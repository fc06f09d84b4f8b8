"""What the layers of both models have in common, and the names by which other code reaches their parts."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_layers import GradientCheckpointingLayer

from .attention.relative import Biases
from .checks import HostCopy, has_values

AnyModule = TypeVar("AnyModule", bound=nn.Module)


class Attention(Protocol):
    """The attention module of either model. Its projections give [..., H * D], with the heads side by side."""

    n_head: int
    training: bool
    layer_norm: nn.LayerNorm

    def project(self, hidden: Tensor, context: Tensor) -> Sequence[Tensor]:
        """The queries of `hidden` [B, T, C], and the keys and values of `context` [B, K, C]."""

    def keys_and_values(self, states: Tensor) -> Sequence[Tensor]: ...
    def position_keys(self, encodings: Tensor) -> Tensor: ...
    def output(self, attended: Tensor) -> Tensor: ...
    def biases(self) -> Biases: ...


class LayerParts(NamedTuple):
    attention: Attention
    projections: Mapping[str, nn.Module | Tensor]
    """`q`, `k` and `v` or else one `qkv`, and then `r` and `o`. A bare matrix has the shape [outputs, inputs]."""
    feed_forward: nn.Module
    dense: Sequence[nn.Module]
    """The feed-forward network's first linear layer, activation and second one. Empty if it was given other parts."""
    pre_norm: bool


class Layer(GradientCheckpointingLayer):
    """A layer takes its states, its memory and the segment. It returns new states, its context and any weights."""

    def parts(self) -> LayerParts:
        """This layer's modules, by the names that the fast path knows. Any model that has them gets all of it."""
        raise NotImplementedError


def stand_in(
    module: AnyModule, for_child: Callable[[nn.Module], nn.Module] | None = None, **attributes: object
) -> AnyModule:
    """A copy that shares the module's parameters, with other `attributes`, and with `for_child` of each child."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **attributes)
    if for_child is not None:
        vars(copy)["_modules"] = {
            name: None if one is None else for_child(one) for name, one in module._modules.items()
        }
    return copy


def mark_used(output: Tensor, *parameters: Tensor) -> Tensor:
    """Give a zero gradient to parameters that this input does not reach, because DDP waits for all of them."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized() and torch.is_grad_enabled()):
        return output
    return output + sum(parameter.flatten()[0] * 0 for parameter in parameters)


def embed(
    table: nn.Module, input_ids: Tensor | None, inputs_embeds: Tensor | None, transfer: list[HostCopy] | None
) -> tuple[Tensor, HostCopy | None]:
    """The embedded input [B, T, C], and any ids that `check_ids` has yet to see. Without a `transfer`, none."""
    if input_ids is None:
        assert inputs_embeds is not None
        return mark_used(inputs_embeds, *table.parameters()), None
    # The table may be larger than the config says. A user's own kind of module checks its ids itself.
    count = getattr(table, "num_embeddings", None)
    if transfer is None or count is None or not has_values(input_ids):
        return table(input_ids), None
    # They are checked after the call's one transfer. Until then, a wrong one must not crash the GPU.
    return table(input_ids.clamp(0, count - 1)), HostCopy(input_ids, transfer)


class VariationalDropout(nn.Dropout):
    """Drops the same features at every position of a row [B, T, C] (Gal and Ghahramani, 2016)."""

    def forward(self, input: Tensor) -> Tensor:
        return input * F.dropout(torch.ones_like(input[:, :1]), self.p) if self.training and self.p else input
