"""The JSON files and the tensors of a folder that transformers 4 saved."""

from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open

from ..tokenization.damaged_files import check_file, read_json_object
from .checkpoint import ConversionError, StoredTensor
from .torch_file import read_torch_file


def read_json(path: Path) -> dict[str, Any]:
    return check_file(path, read_json_object)


def read_folder(folder: Path) -> dict[str, StoredTensor]:
    """The tensors of a transformers folder, sharded or not."""
    model_type = read_json(folder / "config.json").get("model_type", "transfo-xl")
    if model_type != "transfo-xl":
        advice = "It needs no conversion" if model_type == "xlnet" else "Only Transformer-XL folders are converted"
        raise ConversionError(f"{folder} is a transformers folder of the type {model_type!r}. {advice}.")
    name = "model.safetensors" if any(folder.glob("model*.safetensors")) else "pytorch_model.bin"
    index, files = folder / f"{name}.index.json", {name}
    if index.is_file() and not (folder / name).is_file():
        files = {Path(str(file)).name for file in read_json(index).get("weight_map", {}).values()}
    tensors: dict[str, StoredTensor] = {}
    for file in sorted(files):
        if not (folder / file).is_file():
            raise ConversionError(f"The weights file or shard {file} is missing from {folder}.")
        tensors |= read_torch_file(folder / file).tensors if file.endswith(".bin") else _safetensors(folder / file)
    return tensors


def _safetensors(path: Path) -> dict[str, StoredTensor]:
    file = check_file(path, partial(safe_open, framework="pt"))
    names = file.keys()
    return {
        name: StoredTensor(tuple(file.get_slice(name).get_shape()), partial(file.get_tensor, name)) for name in names
    }
