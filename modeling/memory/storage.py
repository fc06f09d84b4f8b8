"""`mems` outside the process: in a safetensors file, in a pickle, and in an exported graph."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.utils import _pytree as pytree

from .cache import Cache
from .layer import LayerMemory

FILE_FORMAT = {"content": "mems", "version": "1"}
"""The file holds `states.<layer>` [B, M, C] and perhaps `attention_mask`. A reader may ignore the other tensors."""
PARTS = ("states", "keys", "values")


def save_layers(layers: Sequence[LayerMemory], mask: Tensor | None, path: str | PathLike[str]) -> None:
    tensors = {} if mask is None else {"attention_mask": mask}
    for depth, layer in enumerate(layers):
        tensors |= {f"{name}.{depth}": part for name, part in zip(PARTS, layer.parts(), strict=False)}
        if layer.cache and layer.is_cached:
            tensors[f"answer.{depth}"] = layer.cache.answer
    copies = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    with TemporaryDirectory(dir=Path(path).parent) as folder:
        save_file(copies, Path(folder, "mems"), FILE_FORMAT)
        Path(folder, "mems").replace(path)


def load_layers(path: str | PathLike[str], device: str | torch.device) -> tuple[list[LayerMemory], Tensor | None]:
    try:
        with safe_open(path, "pt") as file:
            if file.metadata() != FILE_FORMAT:
                raise ValueError(f"{path} was not written by Memory.save, or by a later release of it.")
            tensors = {name: file.get_tensor(name).to(device, copy=True) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole file from Memory.save: {error}") from None
    layers: list[LayerMemory] = []
    while f"states.{len(layers)}" in tensors:
        states, *cached = (tensors[name] for part in PARTS if (name := f"{part}.{len(layers)}") in tensors)
        cache = Cache(tensors[f"answer.{len(layers)}"]) if cached else None
        layers.append(LayerMemory(states, cache=cache).with_parts(states, *cached))
    return layers, tensors.get("attention_mask")


def register_container(memory_class: Any) -> None:
    """Let `torch.load` open a saved `Memory`, and `torch.export` make its tensors inputs and outputs of a graph."""

    def flatten(memory: Any) -> tuple[list[Tensor], bool]:
        masks = [] if memory.attention_mask is None else [memory.attention_mask]
        return [*memory, *masks], bool(masks)

    def flatten_with_keys(memory: Any) -> tuple[list[tuple[Any, Tensor]], bool]:
        leaves, has_mask = flatten(memory)
        keys = [*map(pytree.SequenceKey, range(len(memory))), pytree.GetAttrKey("attention_mask")]
        return list(zip(keys, leaves, strict=False)), has_mask

    def unflatten(leaves: Iterable[Any], has_mask: bool) -> object:
        # Tracers rebuild the tree with placeholders for leaves, so nothing here may treat them as tensors.
        states = list(leaves)
        mask = states.pop() if has_mask else None
        return memory_class._of(map(LayerMemory, states), mask)

    # Stored files name the class by its package, whichever file defines it.
    memory_class.__module__ = memory_class.__module__.removesuffix(".mems")
    name = f"{memory_class.__module__}.Memory"
    torch.serialization.add_safe_globals([memory_class])
    pytree.register_pytree_node(
        memory_class, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
    )
