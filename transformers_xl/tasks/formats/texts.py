"""Tasks with one answer for a whole text: a class, several classes, a number, or one of some options."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from ...reading.findings import Example
from ...reading.readers import TEXT_FIELDS
from ..metrics import GlueMetric, class_report, confusion_matrix, multi_label_scores
from .base import Feature, Outputs, Prediction, TaskFormat, softmax

MAX_CLASSES_IN_MATRIX = 100


class _TextFormat(TaskFormat):
    """A model with `segment_len` reads whole texts, so nothing is cut."""

    auto_class = transformers.AutoModelForSequenceClassification

    def encode(self, examples: Sequence[Example]) -> list[list[Feature]]:
        texts = [[example[name] for example in examples] for name in TEXT_FIELDS if name in examples[0]]
        whole = {"truncation": False, "max_length": None} if getattr(self.model.config, "segment_len", None) else {}
        features, _ = self._tokenize(*texts, **whole)
        return [
            [feature | ({"labels": self._target(example["labels"])} if "labels" in example else {})]
            for feature, example in zip(features, examples, strict=True)
        ]

    def blank(self, example: Example) -> Prediction | None:
        has_text = any(example.get(name, "").strip() for name in TEXT_FIELDS)
        return (
            None if has_text else self._nothing() | ({"scores": dict.fromkeys(self.names)} if self.all_scores else {})
        )

    def _target(self, labels: Any) -> object:
        return labels

    def _nothing(self) -> Prediction:
        raise NotImplementedError

    def _scores(self, probabilities: NDArray[Any]) -> Prediction:
        return {"scores": dict(zip(self.names, probabilities.tolist(), strict=True))} if self.all_scores else {}


class ClassificationFormat(_TextFormat):
    def decode(self, example: Example, features: Sequence[Feature], outputs: Sequence[Outputs]) -> Prediction:
        probabilities = softmax(outputs[0]["logits"])
        best = probabilities.argmax()
        return {"label": self.names[best], "score": float(probabilities[best])} | self._scores(probabilities)

    def score(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        names = self.task.labels or self.names  # The task's order says which class is the positive one.
        ids = {name: index for index, name in enumerate(names)}
        predicted = [ids[row["label"]] for row in predictions]
        true = [ids[self.names[example["labels"]]] for example in examples]
        scores = dict(GlueMetric(self.task.name).compute(predictions=predicted, references=true))
        found, wanted = ({(names[index], row) for row, index in enumerate(own)} for own in (predicted, true))
        scores["per_class"] = class_report(found, wanted, names)
        if len(names) <= MAX_CLASSES_IN_MATRIX:
            scores["confusion_matrix"] = confusion_matrix(predicted, true, len(names))
        return scores

    def show(self, feature: Feature) -> tuple[list[str], str]:
        return self._tokens(feature["input_ids"]), self.names[feature["labels"]]

    def _nothing(self) -> Prediction:
        return {"label": None, "score": None}


class MultiLabelFormat(_TextFormat):
    """A text has each class whose probability is above one half."""

    def decode(self, example: Example, features: Sequence[Feature], outputs: Sequence[Outputs]) -> Prediction:
        logits = outputs[0]["logits"]
        chosen = [self.names[index] for index in np.flatnonzero(logits > 0)]
        return {"labels": chosen} | self._scores(np.exp(-np.logaddexp(0, -logits)))

    def score(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        true = [[self.names[index] for index in example["labels"]] for example in examples]
        return multi_label_scores([row["labels"] for row in predictions], true, self.names)

    def show(self, feature: Feature) -> tuple[list[str], str]:
        return self._tokens(feature["input_ids"]), str([self.names[index] for index in feature["labels"]])

    def collate(self, features: Sequence[Feature]) -> dict[str, torch.Tensor]:
        """A feature has only the ids of its classes, since a 0 or 1 for each of thousands would fill the RAM."""
        batch = super().collate([{name: own[name] for name in own if name != "labels"} for own in features])
        if "labels" in features[0]:
            batch["labels"] = torch.zeros(len(features), len(self.names))
            for row, feature in zip(batch["labels"], features, strict=True):
                row[feature["labels"]] = 1
        return batch

    def _target(self, labels: Sequence[int]) -> list[int]:
        return sorted(set(labels))

    def _nothing(self) -> Prediction:
        return {"labels": []}


class RegressionFormat(_TextFormat):
    @property
    def scale(self) -> tuple[float, float]:
        """The mean and spread by which the model's outputs are standardised, as they are until training ends."""
        mean, spread = (getattr(self.model.config, "finetuning", None) or {}).get("target_scale", (0.0, 1.0))
        return mean, spread

    def decode(self, example: Example, features: Sequence[Feature], outputs: Sequence[Outputs]) -> Prediction:
        mean, spread = self.scale
        return {"label": mean + spread * float(outputs[0]["logits"][0])}

    def score(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, object]]) -> dict[str, Any]:
        predicted, true = [row["label"] for row in predictions], [example["labels"] for example in examples]
        return dict(GlueMetric(self.task.name).compute(predictions=predicted, references=true))

    def show(self, feature: Feature) -> tuple[list[str], str]:
        mean, spread = self.scale
        return self._tokens(feature["input_ids"]), f"{mean + spread * feature['labels']:.7g}"

    def _target(self, labels: float) -> float:
        mean, spread = self.scale
        return (labels - mean) / spread

    def _nothing(self) -> Prediction:
        return {"label": None}


class ChoiceFormat(TaskFormat):
    """The passage, then the question with one option in its gap or after it."""

    auto_class = transformers.AutoModelForMultipleChoice

    def encode(self, examples: Sequence[Example]) -> list[list[Feature]]:
        return [[self._encode_one(example)] for example in examples]

    def _encode_one(self, example: Example) -> Feature:
        filled = option_texts(example)
        choices, _ = self._tokenize([example["text"]] * len(filled), filled)
        feature = {name: [choice[name] for choice in choices] for name in choices[0]}
        return feature | {"cut": any(feature["cut"])} | ({"labels": example["labels"]} if "labels" in example else {})

    def decode(self, example: Example, features: Sequence[Feature], outputs: Sequence[Outputs]) -> Prediction:
        scores = {_letter(index): score for index, score in enumerate(softmax(outputs[0]["logits"]).tolist())}
        best = int(outputs[0]["logits"].argmax())
        prediction = {"label": _letter(best), "option": example["options"][best], "score": scores[_letter(best)]}
        return prediction | ({"scores": scores} if self.all_scores else {})

    def score(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Also the accuracy on RACE's middle school and high school questions, which the paper reports apart."""
        is_right = defaultdict(list)
        for example, row in zip(examples, predictions, strict=True):
            for name in ("accuracy", *([f"{example['level']}_accuracy"] if "level" in example else [])):
                is_right[name].append(row["label"] == _letter(example["labels"]))
        return {name: fmean(own) for name, own in is_right.items()}

    def show(self, feature: Feature) -> tuple[list[str], str]:
        return self._tokens(feature["input_ids"][feature["labels"]]), f"this option, {_letter(feature['labels'])}"


def option_texts(example: Example) -> list[str]:
    question = example["question"]
    return [
        question.replace("_", option) if "_" in question else f"{question} {option}" for option in example["options"]
    ]


def _letter(index: int) -> str:
    return chr(ord("A") + index)
