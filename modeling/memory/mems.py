"""`mems`: what one call hands to the next, and what users can do with it in between."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from os import PathLike
from typing import Any, overload

import torch
from torch import Tensor
from torch.nn import functional as F

from .layer import LayerMemory
from .storage import load_layers, register_container, save_layers


class Memory(Sequence[Tensor]):
    """The `mems` of both models: one detached [length, batch, d_model] tensor for each layer.

    It also knows which positions were padding, and caches keys and values in inference. It is a value, so it can be
    passed any number of times. It is not a `list`, because accelerate rebuilds each list that it finds in an output,
    which would lose the mask.

    Args:
        states: One tensor [length, batch, d_model] for each layer.
        attention_mask: [batch, length], false at padding, or None if there is none. A row that is all padding starts
            afresh.
    """

    _model_is_unchanged = False
    """True between the steps of one `generate`, which need not check the cache."""

    def __init__(self, states: Iterable[Tensor], attention_mask: Tensor | None = None) -> None:
        self._layers = tuple(LayerMemory(state) for state in states)
        self.attention_mask = None if attention_mask is None else attention_mask.bool()

    @classmethod
    def _of(cls, layers: Iterable[LayerMemory], mask: Tensor | None) -> "Memory":
        memory = cls(())
        memory._layers, memory.attention_mask = tuple(layers), mask
        return memory

    def __len__(self) -> int:
        return len(self._layers)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> list[Tensor]: ...
    def __getitem__(self, index: int | slice) -> Tensor | list[Tensor]:
        return list(self)[index] if isinstance(index, slice) else self._layers[index].states

    def __iter__(self) -> Iterator[Tensor]:
        return iter([layer.states for layer in self._layers])

    def __repr__(self) -> str:
        return f"Memory({len(self)} layers of {list(self[0].shape) if self._layers else []})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, ([state.clone() for state in self], self.attention_mask)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Let `torch.stack(mems)` and its like work as they do on a list."""
        kwargs = kwargs or {}
        if not any(isinstance(arg, Memory) for arg in (*args, *kwargs.values())):
            raise TypeError(f"torch.{function.__name__} cannot take several mems. Memory.cat([a, b]) joins their rows.")

        def plain(arg: object) -> object:
            return list(arg) if isinstance(arg, Memory) else arg

        return function(*map(plain, args), **{name: plain(arg) for name, arg in kwargs.items()})

    def select_rows(self, rows: Tensor | Sequence[int]) -> "Memory":
        """The memory of some rows.

        Args:
            rows: Their indices, which may repeat, or one boolean for each row.
        """
        index = self._indices(rows)

        def select(tensor: Tensor) -> Tensor:
            return tensor.index_select(0, index.to(tensor.device))

        layers = (
            layer.with_parts(*map(select, layer.parts()), answer=layer.cache and select(layer.cache.answer))
            for layer in self._layers
        )
        return Memory._of(layers, None if self.attention_mask is None else select(self.attention_mask))

    def reset_rows(self, rows: Tensor | Sequence[int]) -> "Memory":
        """This memory with some rows emptied. The next call treats them as it would with no `mems` at all.

        Args:
            rows: Their indices, or one boolean for each row. Integers are always indices, even 0 and 1.
        """
        index, mask = self._indices(rows), self._mask()
        if len(index) == len(mask) > len(index.unique()) and index.max() <= 1:
            warnings.warn(f"reset_rows reads {index.tolist()} as row numbers. For flags, pass booleans.", stacklevel=2)
        if not len(index):
            return self
        return self._changed(lambda part: part.index_fill(0, index.to(part.device), 0), mask)

    @classmethod
    def cat(cls, memories: Iterable[Sequence[Tensor] | None]) -> "Memory":
        """Join the rows of several memories of one model. The shorter ones are padded on the left.

        Args:
            memories: The `mems` to join. None stands for one row that starts afresh.
        """
        listed = [mems if mems is None or isinstance(mems, Memory) else Memory(mems) for mems in memories]
        given = [mems for mems in listed if mems is not None]
        if not given:
            raise ValueError("Memory.cat needs at least one memory. To start every row afresh, pass mems=None.")
        kinds = {f"{len(mems)} layers of width {mems[0].shape[2]}, {mems[0].dtype}, {mems[0].device}" for mems in given}
        if len(kinds) > 1:
            raise ValueError(f"Memory.cat needs memories of one kind, but got: {'; '.join(sorted(kinds))}.")
        longest = max(given, key=lambda mems: len(mems[0]))
        fresh = longest.select_rows([0]).reset_rows([0]) if len(given) < len(listed) else longest
        joined = [(fresh if mems is None else mems)._padded_to(len(longest[0])) for mems in listed]
        layers = []
        for depth, first in enumerate(longest._layers):
            same_layer = [mems._layers[depth] for mems in joined]
            # A layer without keys ends the zip after the states, and so leaves all rows without them.
            parts = [torch.cat(rows) for rows in zip(*(layer.parts() for layer in same_layer), strict=False)]
            answers = [layer.cache.answer for layer in same_layer if layer.cache]
            layers.append(first.with_parts(*parts, answer=torch.cat(answers) if len(parts) > 1 else None))
        mask = torch.cat([mems._mask() for mems in joined])
        return Memory._of(layers, None if mask.all() else mask)

    def to(self, *args: Any, **kwargs: Any) -> "Memory":
        """Move or cast like `Tensor.to`. That drops the cached keys and values.

        Args:
            *args, **kwargs: Those of `Tensor.to`.
        """
        states = [state.to(*args, **kwargs) for state in self]
        if all(new is old for new, old in zip(states, self, strict=True)):
            return self
        return Memory(states, None if self.attention_mask is None else self.attention_mask.to(states[0].device))

    def save(self, path: str | PathLike[str]) -> None:
        """Write a safetensors file, with any cached keys and values.

        Args:
            path: The file. One that exists is replaced only when the new one is whole.
        """
        save_layers(self._layers, self.attention_mask, path)

    @classmethod
    def load(cls, path: str | PathLike[str], device: str | torch.device = "cpu") -> "Memory":
        """Read what `save` wrote.

        Args:
            path: The file.
            device: Where to put the tensors.
        """
        return cls._of(*load_layers(path, device))

    def _for_the_same_model(self) -> "Memory":
        """This memory, for a next call that is known to find the model as it is now."""
        memory = Memory._of(self._layers, self.attention_mask)
        memory._model_is_unchanged = True
        return memory

    def _mask(self) -> Tensor:
        if self.attention_mask is not None:
            return self.attention_mask
        return self[0].new_ones(self[0].shape[1], self[0].shape[0], dtype=torch.bool)

    def _indices(self, rows: Tensor | Sequence[int]) -> Tensor:
        """Checked here, since a GPU answers a wrong index by losing its context."""
        batch, index = self[0].shape[1], torch.as_tensor(rows, device="cpu")
        try:
            return torch.arange(batch, device="cpu")[index if index.numel() else index.long()].flatten()
        except IndexError as error:
            raise IndexError(f"mems has {batch} rows: pass their indices, or a boolean for each. ({error})") from None

    def _padded_to(self, length: int) -> "Memory":
        """A copy with padding on its left."""
        missing = length - len(self[0])
        mask = self._mask() if missing else self.attention_mask
        return self._changed(lambda part: F.pad(part, (0, 0) * (part.dim() - 2) + (missing, 0)), mask)

    def _changed(self, change: Callable[[Tensor], Tensor], mask: Tensor | None) -> "Memory":
        layers = (layer.with_parts(*map(change, layer.parts())) for layer in self._layers)
        return Memory._of(layers, None if mask is None else change(mask))


register_container(Memory)
