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


def passed_on(base: Any) -> dict[str, Any]:
    """The fields that every head takes from its base model's output, which may also be one of transformers'."""
    return {"mems": base.mems, "hidden_states": base.hidden_states, "attentions": base.attentions}


@dataclass
class LogitsOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None
    mems: Memory | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: Attentions | None = None


@dataclass
class SegmentedOutput(LogitsOutput):
    """Of a classifier that read its input in N segments."""

    segment_logits: Tensor | None = None
    """[B, N, num_labels] what `logits` was pooled from."""
    segment_lengths: Tensor | None = None
    """[B, N] each segment's tokens, without the closing ones. It is 0 where a row has ended."""


@dataclass
class LanguageModelOutput(LogitsOutput):
    losses: Tensor | None = None
    """[B, labels per row] each label's loss in position order, zero where it is ignored."""

    @property
    def prediction_scores(self) -> Tensor | None:
        """The name of `logits` in transformers 4."""
        return self.logits

    def __getitem__(self, key: str | int | slice) -> Any:
        if key in ("logits", "prediction_scores") and self.logits is None:
            raise KeyError(f"{key}: with labels, an adaptive softmax computes the logits only if output_logits=True.")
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

    def to_tuple(self) -> tuple[Any, ...]:
        """With a loss, transformers' tuple has no beams. They can still be read by name."""
        names = ("loss", "mems", "hidden_states", "attentions")
        return tuple(self[name] for name in self if self.loss is None or name in names)
