"""How each kind of task meets a model: examples become features, and the model's outputs become predictions."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from ..modeling.checks import IGNORE_INDEX
from ..reading.readers import Example
from .catalogue import Task
from .metrics import EntityMetric, GlueMetric

Feature = dict[str, Any]
Outputs = dict[str, NDArray[Any]]
"""What a model returned for one feature."""
TOKEN_INPUTS = ("input_ids", "token_type_ids", "attention_mask")
PADDING = {"labels": IGNORE_INDEX, "p_mask": 1}


@dataclass
class TaskFormat:
    """A feature has the model's inputs, and `cut`, which says that its text was truncated."""

    task: Task
    model: Any
    tokenizer: Any
    max_length: int
    auto_class: ClassVar[Any]

    def encode(self, examples: Sequence[Example]) -> list[list[Feature]]:
        """The features of each example."""
        raise NotImplementedError

    def decode(self, example: Example, features: Sequence[Feature], outputs: Sequence[Outputs]) -> dict[str, Any]:
        raise NotImplementedError

    def score(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        raise NotImplementedError

    def collate(self, features: Sequence[Feature]) -> dict[str, Tensor]:
        """Pad to the longest, on the right, so that positions need no shift. Only what the model names is passed."""
        accepted = inspect.signature(self.model.forward).parameters
        padding = PADDING | {"input_ids": self.tokenizer.pad_token_id}
        names = [name for name in features[0] if name in accepted]
        return {name: _stack([feature[name] for feature in features], padding.get(name, 0)) for name in names}

    def _tokenize(self, *texts: Any, **options: Any) -> tuple[list[Feature], Any]:
        options = {"truncation": True, "max_length": self.max_length, "verbose": False, **options}
        encoded = self.tokenizer(*texts, **options)
        features = [
            {name: encoded[name][index] for name in TOKEN_INPUTS if name in encoded} | {"cut": bool(row.overflowing)}
            for index, row in enumerate(encoded.encodings)
        ]
        for feature in features:
            if not feature["input_ids"]:  # An empty text, and a tokenizer that adds nothing.
                feature |= {name: [0] for name in TOKEN_INPUTS if name in feature}
        return features, encoded

    def _names(self) -> list[str]:
        return [self.model.config.id2label[index] for index in range(self.model.config.num_labels)]


def _stack(rows: Sequence[Any], padding: int) -> Tensor:
    if not isinstance(rows[0], list):
        return torch.tensor(rows)
    if rows[0] and isinstance(rows[0][0], list):
        if len({len(choices) for choices in rows}) > 1:
            raise ValueError("All questions must have the same number of options.")
        return _stack([row for choices in rows for row in choices], padding).view(len(rows), len(rows[0]), -1)
    length = max(map(len, rows))
    return torch.tensor([row + [padding] * (length - len(row)) for row in rows])


def _best(logits: NDArray[Any]) -> tuple[int, float]:
    """The likeliest class and its probability."""
    return int(logits.argmax()), float(1 / np.exp(logits - logits.max()).sum())


def _labels(example: Example) -> Feature:
    return {"labels": example["labels"]} if "labels" in example else {}


class ClassificationFormat(TaskFormat):
    """Also for regression. A model with `segment_len` reads whole texts, so nothing is cut."""

    auto_class = transformers.AutoModelForSequenceClassification

    def encode(self, examples: Sequence[Example]) -> list[list[Feature]]:
        texts = [[example[name] for example in examples] for name in ("text", "text_pair") if name in examples[0]]
        whole = {"truncation": False, "max_length": None} if getattr(self.model.config, "segment_len", None) else {}
        features, _ = self._tokenize(*texts, **whole)
        return [[feature | _labels(example)] for feature, example in zip(features, examples, strict=True)]

    def decode(self, example: Example, features: Sequence[Feature], outputs: Sequence[Outputs]) -> dict[str, Any]:
        logits = outputs[0]["logits"]
        if self.task.kind == "regression":
            return {"label": float(logits[0])}
        index, probability = _best(logits)
        return {"label": self._names()[index], "score": probability}

    def score(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        predicted, true = [row["label"] for row in predictions], [example["labels"] for example in examples]
        if self.task.kind == "classification":  # In the task's order, which says which class is the positive one.
            names = self._names()
            order = {name: self.task.labels.index(name) if self.task.labels else i for i, name in enumerate(names)}
            predicted, true = [order[name] for name in predicted], [order[names[index]] for index in true]
        return dict(GlueMetric(self.task.name).compute(predictions=predicted, references=true))


class ChoiceFormat(TaskFormat):
    """The passage, then the question with one option in its gap or after it."""

    auto_class = transformers.AutoModelForMultipleChoice

    def encode(self, examples: Sequence[Example]) -> list[list[Feature]]:
        return [[self._encode_one(example)] for example in examples]

    def _encode_one(self, example: Example) -> Feature:
        question = example["question"]
        filled = [
            question.replace("_", option) if "_" in question else f"{question} {option}"
            for option in example["options"]
        ]
        choices, _ = self._tokenize([example["text"]] * len(filled), filled)
        feature = {name: [choice[name] for choice in choices] for name in choices[0]}
        return feature | {"cut": any(feature["cut"])} | _labels(example)

    def decode(self, example: Example, features: Sequence[Feature], outputs: Sequence[Outputs]) -> dict[str, Any]:
        index, probability = _best(outputs[0]["logits"])
        return {"label": chr(ord("A") + index), "option": example["options"][index], "score": probability}

    def score(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        predicted = [ord(row["label"]) - ord("A") for row in predictions]
        return dict(GlueMetric("race").compute(predictions=predicted, references=[row["labels"] for row in examples]))


class TaggingFormat(TaskFormat):
    """Each word is tagged at its first token. A word that is cut off gets `O`."""

    auto_class = transformers.AutoModelForTokenClassification

    def encode(self, examples: Sequence[Example]) -> list[list[Feature]]:
        features, encoded = self._tokenize([example["words"] for example in examples], is_split_into_words=True)
        for index, (feature, example) in enumerate(zip(features, examples, strict=True)):
            first_tokens = {word: token for token, word in reversed(list(enumerate(encoded.word_ids(index))))}
            feature["first_tokens"] = [first_tokens.get(word, -1) for word in range(len(example["words"]))]
            if "labels" in example:
                tags = dict(zip(feature["first_tokens"], example["labels"], strict=True))
                feature["labels"] = [tags.get(token, IGNORE_INDEX) for token in range(len(feature["input_ids"]))]
        return [[feature] for feature in features]

    def decode(self, example: Example, features: Sequence[Feature], outputs: Sequence[Outputs]) -> dict[str, Any]:
        names, best = self._names(), outputs[0]["logits"].argmax(axis=-1)
        return {"tags": ["O" if token < 0 else names[best[token]] for token in features[0]["first_tokens"]]}

    def score(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        names = self._names()
        true = [[names[index] for index in example["labels"]] for example in examples]
        return dict(EntityMetric().compute(predictions=[row["tags"] for row in predictions], references=true))
