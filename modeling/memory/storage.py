"""`mems` outside the process: in a safetensors file."""

import shutil
import zlib
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

FILE_FORMAT = {"content": "mems", "version": "1"}
"""The file holds `states.<layer>` [B, M, C] and perhaps `attention_mask`. A reader ignores any other tensors."""
CHECKSUM = "crc32"
"""A tensor with the checksum of those. Earlier releases wrote none."""


def save_states(layers: Sequence[Tensor], mask: Tensor | None, path: str | PathLike[str]) -> None:
    tensors = {f"states.{depth}": states.detach().transpose(0, 1) for depth, states in enumerate(layers)}
    tensors |= {} if mask is None else {"attention_mask": mask}
    copies = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    copies[CHECKSUM] = torch.tensor(_checksum(copies))
    path = Path(path).resolve()  # Write through a link.
    with TemporaryDirectory(dir=path.parent) as folder:
        try:
            save_file(copies, Path(folder, "mems"), FILE_FORMAT)
        except SafetensorError as error:  # A full disk, for example.
            raise OSError(f"Could not save the memory in {path} ({error}).") from error
        if path.exists():
            shutil.copymode(path, Path(folder, "mems"))
        Path(folder, "mems").replace(path)


def load_states(path: str | PathLike[str], device: str | torch.device) -> tuple[list[Tensor], Tensor | None]:
    try:
        with safe_open(path, "pt") as file:
            if file.metadata() != FILE_FORMAT:
                raise ValueError(f"{path} was not written by Memory.save, or by a later release of it.")
            names = list(file.keys())
            tensors = {name: file.get_tensor(name) for name in names if name.startswith(("states.", "attention_mask"))}
            checksum = file.get_tensor(CHECKSUM).tolist() if CHECKSUM in names else None
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}  # They map the file.
    except SafetensorError as error:
        raise ValueError(f"{path} is not a complete file from Memory.save: {error}") from None
    if checksum not in (None, _checksum(tensors)):
        raise ValueError(f"{path} is damaged: its checksum is wrong.")
    lacking = {"attention_mask", f"states.{len(tensors.keys() - {'attention_mask'})}"} - tensors.keys()
    if any(_differ_in_one_character(name, expected) for name in names if name not in tensors for expected in lacking):
        raise ValueError(f"{path} is damaged: the name of a tensor is misspelt.")
    mask = tensors.pop("attention_mask", None)
    layers = [tensors.get(f"states.{depth}", torch.empty(0)) for depth in range(len(tensors))]
    shapes = {states.shape[::2] for states in layers}  # Layers may differ in length.
    is_whole = len(shapes) == 1 and all(states.dim() == 3 and states.is_floating_point() for states in layers)
    if not is_whole or (
        mask is not None and (mask.dtype, mask.shape) != (torch.bool, max(one.shape[:2] for one in layers))
    ):
        raise ValueError(f"{path} is damaged: its tensors do not form a memory.")
    return [states.to(device).transpose(0, 1) for states in layers], None if mask is None else mask.to(device)


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    total = 0
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        total = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, total)
    return total


def _differ_in_one_character(first: str, second: str) -> bool:
    return len(first) == len(second) and sum(map(str.__ne__, first, second)) == 1
