"""What every kind of task does with a tokenizer and a model."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import EvalPrediction

from ...modeling.checks import IGNORE_INDEX
from ...reading.findings import Example
from ..catalogue import Task

Feature = dict[str, Any]
Outputs = dict[str, NDArray[Any]]
"""What a model returned for one feature."""
Prediction = dict[str, Any]
TOKEN_INPUTS = ("input_ids", "token_type_ids", "attention_mask")
CHARACTERS_PER_TOKEN = 4
WORD_MARGIN = 128
"""More tokens than a word has, so a cut this far away changes none of those that are kept."""
FOR_SCORING = ("best_span", "logits")
"""The fields of a prediction that users do not get."""
PADDING = {"labels": IGNORE_INDEX, "p_mask": 1}


@dataclass
class TaskFormat:
    """A feature has the model's inputs, and `cut`, which says that its text was truncated."""

    task: Task
    model: Any
    tokenizer: Any
    max_length: int
    doc_stride: int = 128
    """The tokens that neighbouring windows share, where a long input is read in windows."""
    all_scores: bool = False
    compute_metrics: Callable[[EvalPrediction], Mapping[str, Any]] | None = None
    """The user's own metrics. With them, every prediction keeps its `logits`."""
    auto_class: ClassVar[Any]

    def encode(self, examples: Sequence[Example]) -> list[list[Feature]]:
        """The features of each example."""
        raise NotImplementedError

    def decode(self, example: Example, features: Sequence[Feature], outputs: Sequence[Outputs]) -> Prediction:
        raise NotImplementedError

    def score(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, object]]) -> dict[str, Any]:
        raise NotImplementedError

    def for_metrics(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]) -> tuple[Any, Any]:
        """What Trainer would give `compute_metrics`: the logits and the labels."""
        return np.stack([row["logits"] for row in predictions]), np.array([row["labels"] for row in examples])

    def blank(self, example: Example) -> Prediction | None:
        """The prediction for an example that leaves the model nothing to read. None for any other."""
        return None

    def show(self, feature: Feature) -> tuple[list[str], str]:
        """A training feature's tokens and its target, for a person to read."""
        raise NotImplementedError

    def size_of(self, example: Example) -> int:
        """A measure of the RAM that an example takes on its way through the model: its characters and its outputs."""
        texts = [example.get(name, "") for name in ("text", "text_pair", "question", "context")]
        options, words = example.get("options", ()), example.get("words", ())
        characters = sum(map(len, texts)) * max(len(options), 1) + sum(map(len, [*options, *words])) + len(words)
        tokens = characters // CHARACTERS_PER_TOKEN if self.task.kind == "tagging" else 1
        return characters + tokens * int(self.model.config.num_labels) // CHARACTERS_PER_TOKEN

    def collate(self, features: Sequence[Feature]) -> dict[str, Tensor]:
        """Pad to the longest, on the right, so that positions need no shift. Only what the model names is passed."""
        accepted = inspect.signature(self.model.forward).parameters
        padding = PADDING | {"input_ids": self.tokenizer.pad_token_id}
        names = [name for name in features[0] if name in accepted]
        return {name: _stack([feature[name] for feature in features], padding.get(name, 0)) for name in names}

    @cached_property
    def names(self) -> list[str]:
        return [self.model.config.id2label[index] for index in range(self.model.config.num_labels)]

    def _tokens(self, ids: Sequence[int]) -> list[str]:
        return list(self.tokenizer.convert_ids_to_tokens(ids))

    def _tokenize(self, *texts: Any, **options: Any) -> tuple[list[Feature], Any]:
        options = {"truncation": True, "max_length": self.max_length, "verbose": False, **options}
        if len(texts) == 2 and options["truncation"] is True:
            texts = tuple(map(list, zip(*map(self._bounded, *texts), strict=True)))
        elif options["truncation"] is True and not options.get("is_split_into_words"):
            texts = (list(map(self._kept_part, texts[0])),)
        encoded = self.tokenizer(*texts, **options)
        features = [
            {name: encoded[name][index] for name in TOKEN_INPUTS if name in encoded} | {"cut": bool(row.overflowing)}
            for index, row in enumerate(encoded.encodings)
        ]
        for feature in features:
            if not feature["input_ids"]:  # An empty text, and a tokenizer that adds nothing.
                feature |= {name: [0] for name in TOKEN_INPUTS if name in feature}
        return features, encoded

    def _kept_part(self, text: str) -> str:
        """Enough of a long text to give the same tokens after truncation. The tokenizer would encode all of it."""
        keep = self.max_length + WORD_MARGIN
        size = 2 * CHARACTERS_PER_TOKEN * keep
        while 4 * size < len(text):
            part = text[-size:] if self.tokenizer.truncation_side == "left" else text[:size]
            if len(self.tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"]) > keep:
                return part
            size *= 4
        return text

    def _bounded(self, *pair: str) -> list[str]:
        """The tokenizer pairs each piece that it cuts from one text with each from the other, which is quadratic.

        So the shorter text is first cut to twice what could stay of it, and the result is the same.
        """
        texts, keep = list(pair), 2 * self.max_length
        if min(map(len, texts)) > 4 * keep:
            rows = self.tokenizer(texts, add_special_tokens=False, verbose=False).encodings
            side = int(len(rows[1]) < len(rows[0]))
            if len(offsets := rows[side].offsets) > keep:
                from_left = self.tokenizer.truncation_side == "left"
                texts[side] = texts[side][offsets[-keep][0] :] if from_left else texts[side][: offsets[keep - 1][1]]
        return texts


def public(prediction: Prediction) -> Prediction:
    return {name: value for name, value in prediction.items() if name not in FOR_SCORING}


def trimmed(text: str, start: int, stop: int) -> tuple[int, int]:
    """A span without the spaces at its ends."""
    part = text[start:stop]
    start += len(part) - len(part.lstrip())
    return start, start + len(part.strip())


def _stack(rows: Sequence[Any], padding: int) -> Tensor:
    if not isinstance(rows[0], list):
        return torch.tensor(rows)
    if rows[0] and isinstance(rows[0][0], list):
        return _stack([row for choices in rows for row in choices], padding).view(len(rows), len(rows[0]), -1)
    length = max(map(len, rows))
    return torch.tensor([row + [padding] * (length - len(row)) for row in rows])


def softmax(logits: NDArray[Any]) -> NDArray[Any]:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: NDArray[Any] = weights / weights.sum(axis=-1, keepdims=True)
    return probabilities


def sigmoid(logits: Any) -> Any:
    return np.exp(-np.logaddexp(0, -logits))
