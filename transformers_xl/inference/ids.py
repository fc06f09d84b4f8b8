"""Token ids in place of text, for a model that has no tokenizer. The exported predictor has a copy of most of this."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers.utils.hub import has_file

from ..loading.models import load_config, load_tokenizer
from ..options.declaring import PathLike

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.pkl", "vocab.bin", "spiece.model")
MAX_ID = 2**31 - 1
_INTEGER = re.compile(r"-?\d{1,18}(\.0*)?")


def as_ids(cell: object, place: str) -> NDArray[np.int32]:
    if isinstance(cell := "" if cell is None else cell, str):
        items = cell.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
        if "..." in items:
            raise ValueError(f"{place} has '...' for most of its ids: NumPy shortened it. Save the table as Parquet.")
        cell = [int(item.partition(".")[0]) if _INTEGER.fullmatch(item) else item for item in items]
    if not isinstance(cell, list):
        raise ValueError(f"{place} must be a list of token ids, not {str(cell)[:40]!r}.")
    for item in cell:
        if type(item) is not int and not (type(item) is float and item.is_integer()):
            raise ValueError(f"{place} holds {str(item)[:40]!r}, but token ids must be integers.")
    if cell and not 0 <= min(cell) <= max(cell) <= MAX_ID:
        raise ValueError(f"{place} holds the id {min(cell) if min(cell) < 0 else max(cell)}. Number the tokens from 0.")
    return np.array(cell, np.int32)


@dataclass(frozen=True)
class BareIds:
    """Stands in for the tokenizer of a model that has none. Its texts are ids, such as `7 14 21`."""

    size: int
    bos_token_id = eos_token_id = pad_token_id = unk_token = unk_token_id = None

    def __len__(self) -> int:
        return self.size

    def __call__(self, texts: Iterable[Any], **_: object) -> dict[str, list[list[int]]]:
        return {"input_ids": list(map(self.encode, texts))}

    def encode(self, text: Any) -> list[int]:
        """It may also be a list, an array or a tensor."""
        place = "This model has no tokenizer, so it reads token ids. The input"
        ids: list[int] = as_ids(text.tolist() if hasattr(text, "tolist") else text, place).tolist()
        if max(ids, default=0) >= self.size:
            raise ValueError(f"The input holds the id {max(ids)}, but the model knows only 0 to {self.size - 1}.")
        return ids

    def decode(self, ids: Iterable[int], **_: object) -> str:
        return " ".join(map(str, ids))


def tokenizer_of(model: PathLike) -> Any:
    """A model that was trained on token ids has none."""
    return load_tokenizer(model) if any(has_file(str(model), name) for name in TOKENIZER_FILES) else None


def tokenizer_or_ids(model: PathLike) -> Any:
    size = load_config(model).vocab_size  # It comes first, since it names what is wrong with a path.
    return BareIds(size) if (tokenizer := tokenizer_of(model)) is None else tokenizer


def text_tokenizer(model: PathLike, command: str) -> Any:
    if isinstance(tokenizer := tokenizer_or_ids(model), BareIds):
        raise ValueError(f"`{command}` reads text, and {model} has no tokenizer. `generate` and `score` take ids.")
    return tokenizer
