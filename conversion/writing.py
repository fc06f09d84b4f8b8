"""Checking converted weights against their model, and writing the folder all at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from ..files.model_files import TOKENIZER_FILES, VOCABULARIES, free_name, model_files, superseded
from ..files.saving import LOCK, STAGING, commit, locked, naming_failure, recover, staging_in
from ..hub.cards import CARD, cards_in
from .checkpoint import ConversionError, Converted


def checked_weights(converted: Converted) -> dict[str, Tensor]:
    """The tensors to store: exactly those of the model, in their shapes, with one name for each tied pair."""
    if converted.config.n_layer > len(converted.weights):
        raise ConversionError(f"The config has {converted.config.n_layer:,} layers, more than the checkpoint can hold.")
    with torch.device("meta"):
        model = converted.model_class(converted.config)
    expected, weights = model.state_dict(), dict(converted.weights)
    for target, source in model.all_tied_weights_keys.items():
        del expected[target]
        if target in weights and not torch.equal(weights.setdefault(source, weights[target]), weights.pop(target)):
            raise ConversionError(f"{target} should be tied to {source}, but their values differ.")
    if name := min(expected.keys() ^ weights.keys(), default=None):
        raise ConversionError(f"The checkpoint {'lacks' if name in expected else 'has an unexpected'} tensor {name}.")
    for name, tensor in weights.items():
        if tensor.shape != expected[name].shape:
            raise ConversionError(f"{name} has the shape {list(tensor.shape)}, not {list(expected[name].shape)}.")
    return {name: tensor.contiguous() for name, tensor in weights.items()}


def check_destination(source: Path, dest: Path, overwrite: bool) -> None:
    if dest.exists() and not dest.is_dir():
        raise FileExistsError(f"{dest} exists and is not a folder.")
    if source.resolve().is_relative_to(dest.resolve()):
        raise FileExistsError(f"{dest} holds the source itself. Choose another folder.")
    if (dest / "adapter_config.json").exists():
        raise FileExistsError(f"{dest} holds an adapter, which would hide a model saved there. Choose another folder.")
    recover(dest)
    if dest.is_dir() and {path.name for path in dest.iterdir()} - {LOCK, STAGING} and not overwrite:
        raise FileExistsError(f"{dest} exists and is not empty. Pass --overwrite to replace the model in it.")


@contextmanager
def staged(dest: Path) -> Iterator[Path]:
    """Yield a folder whose files replace the model in `dest` if all goes well. Other files there are kept."""
    with locked(dest), staging_in(dest) as new:
        with naming_failure("the model", dest):
            yield new
        old, cards = model_files(dest), cards_in(dest)
        stale = set(superseded(old, model_files(new)))
        if "config.json" not in old:  # Then a file with the name of some weights is the user's.
            stale &= set(TOKENIZER_FILES)
        elif not (new / "tokenizer.json").exists():  # The old model's tokenizer would not fit the new one.
            stale |= set(old) & {*TOKENIZER_FILES, *VOCABULARIES}
        (new / CARD).replace(new / free_name(CARD, dest, [card.name for card in cards]))
        commit(dest, stale)


def nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path.resolve(), *path.resolve().parents) if folder.is_dir())
