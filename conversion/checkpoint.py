"""What every reader yields and every weight map consumes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from ..options.declaring import refuse_unused

MAX_BYTES = 32 * 2**30
"""The most that a checkpoint or an archive may declare. The largest released model has 3.3 GB of weights."""
MAX_TENSORS = 100_000


class ConversionError(ValueError):
    """A checkpoint is damaged, unsupported or incomplete."""


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    identity: object = None
    """Equal for two names of one tensor."""


class Checkpoint:
    """Named tensors, read one at a time. It knows which have not been taken."""

    def __init__(self, tensors: Mapping[str, StoredTensor], on_read: Callable[[], Any] = lambda: None) -> None:
        self.tensors, self.unused, self.on_read = dict(tensors), set(tensors), on_read

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def shape(self, name: str, dims: int | None = None) -> tuple[int, ...]:
        if name not in self.tensors:
            raise ConversionError(f"The checkpoint lacks the tensor {name}.")
        shape = self.tensors[name].shape
        if (dims is not None and len(shape) != dims) or 0 in shape:
            raise ConversionError(f"The tensor {name} has the unexpected shape {list(shape)}.")
        return shape

    def count(self, pattern: str) -> int:
        """How many of `pattern.format(0)`, `pattern.format(1)` and so on there are."""
        return next(index for index in range(len(self.tensors) + 1) if pattern.format(index) not in self)

    def take(self, name: str, dims: int | None = None) -> Tensor:
        self.shape(name, dims)
        tensor = self.tensors[name].read()
        if name in self.unused:
            self.unused.remove(name)
            self.on_read()
        return tensor.float()

    def take_transposed(self, name: str) -> Tensor:
        """TensorFlow's kernels are [in, out]."""
        return self.take(name, dims=2).T.contiguous()


@dataclass
class Settings:
    """The values that a checkpoint does not store: the user's if given, else a released model's, else a guess."""

    given: dict[str, Any]
    recognised: str | None = None
    assumed: dict[str, Any] = field(default_factory=dict)
    read: dict[str, Any] = field(default_factory=dict)
    """What the files said."""
    notes: list[str] = field(default_factory=list)
    _asked: set[str] = field(default_factory=set)

    def choose(self, name: str, fallback: object, stored: bool = False) -> Any:
        """`stored` says that the fallback comes from a file, and so is no assumption."""
        self._asked.add(name)
        if name in self.given:
            return self.given[name]
        if fallback is not None or not stored:
            (self.read if stored else self.assumed)[name] = fallback
        return fallback

    def require(self, name: str, doubt: str) -> None:
        """The files leave two readings, so the user must settle it."""
        if name not in self.given:
            raise ConversionError(doubt)

    def choose_case(self, lower_case: bool | None, vocabulary: Path) -> bool:
        if lower_case is None:
            self.require(
                "lower_case", f"{vocabulary.name} has only a few capitals. Pass --lower-case or --no-lower-case."
            )
        return bool(self.choose("lower_case", lower_case, stored=True))

    def refuse_unasked(self, model: str) -> None:
        unasked = (name for name in self.given if name not in self._asked)
        refuse_unused(f"on this checkpoint of a {model}", **dict.fromkeys(unasked, True))


@dataclass(frozen=True)
class Converted:
    model_class: Any
    config: Any
    weights: dict[str, Tensor]
    """Under the stock names and in the stock shapes."""
