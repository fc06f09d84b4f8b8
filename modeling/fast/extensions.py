"""The parts of the fast path that are not saved as remote code. Importing the package attaches them here."""

from collections.abc import Callable
from typing import Any, ClassVar


class Extensions:
    """Without these, calls go through the layers and the blocked attention."""

    decoder: ClassVar[Callable[..., Any] | None] = None
    """Builds a `Decoder` from a model's layers."""
    attention_kernels: ClassVar[list[Callable[..., Any]]] = []
    """Each takes the arguments of `naive_attention`, and returns None for an input that does not suit it."""
