"""What each `forward` returns, with transformers' fields in their order, and its decorators."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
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


def head_of(base_forward: Callable[..., object]) -> Callable[[Forward], Forward]:
    """Decorate a head's `forward`, whose docstring ends in `Args:` for the arguments that are its own.

    The base model's entries are added for the others. `return_dict` is honoured. And any keyword may be None, because
    other libraries pass `head_mask=None` or `position_ids=None` to whatever model they have.
    """
    entries = re.findall(r"^    (\w[\w, ]*): (.*(?:\n        .*)*)", inspect.getdoc(base_forward) or "", re.MULTILINE)

    def decorate(forward: Forward) -> Forward:
        names, call = frozenset(inspect.signature(forward).parameters), honours_return_dict(forward)

        @wraps(forward)
        def without_unset(*args: object, **kwargs: object) -> object:
            return call(*args, **{name: value for name, value in kwargs.items() if value is not None or name in names})

        own = inspect.getdoc(forward) or ""
        shared = [
            f"    {name}: {text}"
            for group, text in entries
            for name in group.split(", ")
            if name in names and f"\n    {name}:" not in own
        ]
        without_unset.__doc__ = "\n".join([own, *shared])
        return cast(Forward, without_unset)

    return decorate


@dataclass
class BaseOutput(ModelOutput):
    last_hidden_state: Tensor
    mems: Memory | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: Attentions | None = None


def passed_on(base: BaseOutput) -> dict[str, Any]:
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
    """[B, N] each segment's tokens, without the repeated special ones. It is 0 where a row has ended."""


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
