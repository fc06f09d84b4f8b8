"""The parts of the fast path that are not saved as remote code. Importing the package attaches them here."""

from collections.abc import Callable
from typing import Any, ClassVar


def _never(*arguments: object) -> None:
    return None


class Extensions:
    """Without these, calls go through the layers and PyTorch's operations."""

    decoder: ClassVar[Callable[..., Any] | None] = None
    """A subclass of `Decoder`."""
    triton_attention: ClassVar[Callable[..., Any]] = _never
    # Each of the following returns None for an input that does not suit it.
    attention_kernels: ClassVar[list[Callable[..., Any]]] = []
    linear: ClassVar[Callable[..., Any]] = _never
    dropout: ClassVar[Callable[..., Any]] = _never
    activate_in_place: ClassVar[Callable[..., Any]] = _never
