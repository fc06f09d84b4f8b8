"""What the models return. Fields keep the names and the order that they have in transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from torch import Tensor
from transformers.utils.generic import ModelOutput, can_return_tuple

from .memory import Memory

Forward = TypeVar("Forward", bound=Callable[..., Any])
Attentions = tuple[Any, ...]
"""For each layer its weights [B, H, T, K], or a pair of them for XLNet's two streams."""


def honours_return_dict(forward: Forward) -> Forward:
    """transformers' `can_return_tuple`, with the signature kept for type checkers."""
    return cast(Forward, can_return_tuple(forward))


@dataclass
class BaseOutput(ModelOutput):
    last_hidden_state: Tensor
    mems: Memory | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: Attentions | None = None

    def extras(self) -> dict[str, Any]:
        """The fields that every head passes on."""
        return {"mems": self.mems, "hidden_states": self.hidden_states, "attentions": self.attentions}


@dataclass
class LogitsOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None
    mems: Memory | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: Attentions | None = None


@dataclass
class LanguageModelOutput(LogitsOutput):
    losses: Tensor | None = None
    """[B, labels per row] each label's loss in position order, zero where it is ignored."""

    @property
    def prediction_scores(self) -> Tensor | None:
        """The name of `logits` in transformers 4."""
        return self.logits

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__("logits" if key == "prediction_scores" else key)


@dataclass
class SpanOutput(ModelOutput):
    loss: Tensor | None = None
    start_logits: Tensor | None = None
    end_logits: Tensor | None = None
    mems: Memory | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: Attentions | None = None


@dataclass
class BeamSpanOutput(ModelOutput):
    """The best starts [B, starts], and the best ends of each: end j of start i is at `i * end_n_top + j`."""

    loss: Tensor | None = None
    start_top_log_probs: Tensor | None = None
    start_top_index: Tensor | None = None
    end_top_log_probs: Tensor | None = None
    end_top_index: Tensor | None = None
    cls_logits: Tensor | None = None
    mems: Memory | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: Attentions | None = None
