"""`mems` outside the process: in a safetensors file, in a pickle, and in an exported graph."""

import shutil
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

FILE_FORMAT = {"content": "mems", "version": "1"}
"""The file holds `states.<layer>` [B, M, C] and perhaps `attention_mask`. A reader ignores any other tensors."""


def save_states(layers: Sequence[Tensor], mask: Tensor | None, path: str | PathLike[str]) -> None:
    tensors = {f"states.{depth}": states.detach().transpose(0, 1) for depth, states in enumerate(layers)}
    tensors |= {} if mask is None else {"attention_mask": mask}
    copies = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    path = Path(path).resolve()  # Write through a link.
    with TemporaryDirectory(dir=path.parent) as folder:
        save_file(copies, Path(folder, "mems"), FILE_FORMAT)
        if path.exists():
            shutil.copymode(path, Path(folder, "mems"))
        Path(folder, "mems").replace(path)


def load_states(path: str | PathLike[str], device: str | torch.device) -> tuple[list[Tensor], Tensor | None]:
    try:
        with safe_open(path, "pt") as file:
            if file.metadata() != FILE_FORMAT:
                raise ValueError(f"{path} was not written by Memory.save, or by a later release of it.")
            names = [name for name in file.keys() if name.startswith(("states.", "attention_mask"))]  # noqa: SIM118
            tensors = {name: file.get_tensor(name).to(device, copy=True) for name in names}
    except SafetensorError as error:
        raise ValueError(f"{path} is not a complete file from Memory.save: {error}") from None
    mask = tensors.pop("attention_mask", None)
    layers = [tensors.get(f"states.{depth}", torch.empty(0)) for depth in range(len(tensors))]
    shapes = {states.shape for states in layers}
    is_whole = len(shapes) == 1 and all(states.dim() == 3 and states.is_floating_point() for states in layers)
    if not is_whole or (mask is not None and (mask.dtype, mask.shape) != (torch.bool, layers[0].shape[:2])):
        raise ValueError(f"{path} is damaged: its tensors do not form a memory.")
    return [states.transpose(0, 1) for states in layers], mask


def register_container(memory_class: Any) -> None:
    """Let `torch.load` open a saved `Memory`, and `torch.export` make its tensors inputs and outputs of a graph."""

    def flatten(memory: Any) -> tuple[list[Tensor], bool]:
        mask = memory.attention_mask
        return ([*memory], False) if mask is None else ([*memory, mask], True)

    def flatten_with_keys(memory: Any) -> tuple[list[tuple[Any, Tensor]], bool]:
        leaves, has_mask = flatten(memory)
        keys = [*map(pytree.SequenceKey, range(len(memory))), pytree.GetAttrKey("attention_mask")]
        return list(zip(keys, leaves, strict=False)), has_mask

    def unflatten(leaves: Iterable[Any], has_mask: bool) -> object:
        # Tracers rebuild the tree with placeholders for leaves, so nothing here may treat them as tensors.
        states = list(leaves)
        mask = states.pop() if has_mask else None
        memory = memory_class(states)
        memory._mask, memory._knows_mask = mask, True
        return memory

    # Stored files name the class by its package, whichever file defines it.
    memory_class.__module__ = memory_class.__module__.removesuffix(".mems")
    name = f"{memory_class.__module__}.Memory"
    torch.serialization.add_safe_globals([memory_class])
    pytree.register_pytree_node(
        memory_class, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
    )
