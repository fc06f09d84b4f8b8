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
from ..ranking import best_f1_threshold, ranking_scores
from .base import Feature, Outputs, Prediction, TaskFormat, sigmoid, softmax
from .evidence import EVIDENCE_FIELDS, Segments

MAX_CLASSES_IN_MATRIX = 100


class _TextFormat(TaskFormat):
    """A model with `segment_len` reads whole texts, so nothing is cut, and its predictions have `evidence`."""

    auto_class = transformers.AutoModelForSequenceClassification

    @property
    def reads_segments(self) -> bool:
        return bool(getattr(self.model.config, "segment_len", None))

    def encode(self, examples: Sequence[Example]) -> list[list[Feature]]:
        texts = [[example[name] for example in examples] for name in TEXT_FIELDS if name in examples[0]]
        whole = {"truncation": False, "max_length": None} if self.reads_segments else {}
        features, encoded = self._tokenize(*texts, **whole)
        for feature, example, encoding in zip(features, examples, encoded.encodings, strict=True):
            if "labels" in example:
                feature["labels"] = self._target(example["labels"])
            elif self.reads_segments:
                feature["encoding"] = encoding
        return [[feature] for feature in features]

    def collate(self, features: Sequence[Feature]) -> dict[str, Any]:
        return super().collate(features) | ({"output_segments": True} if "encoding" in features[0] else {})

    def decode(self, example: Example, features: Sequence[Feature], outputs: Sequence[Outputs]) -> Prediction:
        prediction = self._prediction(outputs[0]["logits"])
        if "encoding" in features[0]:
            prediction |= self._evidence(Segments(example, features[0]["encoding"], outputs[0]), outputs[0]["logits"])
        is_ranked = self.task.kind == "multi-label" or len(self.names) == 2
        return prediction | ({"logits": outputs[0]["logits"]} if is_ranked or self.compute_metrics else {})

    def blank(self, example: Example) -> Prediction | None:
        if any(example.get(name, "").strip() for name in TEXT_FIELDS):
            return None
        scores = {"scores": dict.fromkeys(self.names)} if self.all_scores else {}
        evidence = dict.fromkeys([*EVIDENCE_FIELDS, *["field"] * ("text_pair" in example)])
        return self._nothing() | scores | ({"evidence": evidence} if self.reads_segments else {})

    def _prediction(self, logits: NDArray[Any]) -> Prediction:
        raise NotImplementedError

    def _evidence(self, segments: Segments, logits: NDArray[Any]) -> Prediction:
        return {"evidence": segments.for_class(int(logits.argmax()))}

    def _target(self, labels: Any) -> object:
        return labels

    def _nothing(self) -> Prediction:
        raise NotImplementedError

    def _scores(self, probabilities: NDArray[Any]) -> Prediction:
        return {"scores": dict(zip(self.names, probabilities.tolist(), strict=True))} if self.all_scores else {}


class ClassificationFormat(_TextFormat):
    def _prediction(self, logits: NDArray[Any]) -> Prediction:
        probabilities = softmax(logits)
        best = probabilities.argmax()
        return {"label": self.names[best], "score": float(probabilities[best])} | self._scores(probabilities)

    def score(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        names = self.task.labels or self.names  # The task's order says which class is the positive one.
        ids = {name: index for index, name in enumerate(names)}
        predicted = [ids[row["label"]] for row in predictions]
        true = [ids[self.names[example["labels"]]] for example in examples]
        scores = dict(GlueMetric(self.task.name).compute(predictions=predicted, references=true))
        if len(names) == 2:
            logits = np.stack([row["logits"] for row in predictions]).astype(np.float64)
            negative, positive = map(self.names.index, names)
            scores |= ranking_scores(logits[:, [positive]] - logits[:, [negative]], np.array(true)[:, None] == 1)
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
    """A text has each class whose probability is above the config's `multi_label_threshold`, or else one half."""

    @property
    def tuned_threshold(self) -> float | None:
        return getattr(self.model.config, "multi_label_threshold", None)

    def _chosen(self, logits: NDArray[Any]) -> list[int]:
        threshold = 0.5 if self.tuned_threshold is None else self.tuned_threshold
        return np.flatnonzero(sigmoid(logits.astype(np.float64)) > threshold).tolist()

    def _prediction(self, logits: NDArray[Any]) -> Prediction:
        return {"labels": [self.names[index] for index in self._chosen(logits)]} | self._scores(sigmoid(logits))

    def _evidence(self, segments: Segments, logits: NDArray[Any]) -> Prediction:
        by_label = [{"label": self.names[index], **segments.for_class(index)} for index in self._chosen(logits)]
        return super()._evidence(segments, logits) | {"evidence_by_label": by_label}

    def score(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        true = [[self.names[index] for index in example["labels"]] for example in examples]
        scores = multi_label_scores([row["labels"] for row in predictions], true, self.names)
        scores |= ranking_scores(*self._logits_and_truth(examples, predictions))
        return scores | ({} if self.tuned_threshold is None else {"threshold": self.tuned_threshold})

    def tune_threshold(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]) -> None:
        best = best_f1_threshold(*self._logits_and_truth(examples, predictions))
        self.model.config.multi_label_threshold = float(sigmoid(best))

    def for_metrics(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]) -> tuple[Any, Any]:
        logits, is_true = self._logits_and_truth(examples, predictions)
        return logits, is_true.astype(np.float32)

    def _logits_and_truth(
        self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Both [rows, classes]."""
        is_true = np.zeros((len(examples), len(self.names)), bool)
        for row, example in zip(is_true, examples, strict=True):
            row[example["labels"]] = True
        return np.stack([row["logits"] for row in predictions]), is_true

    def show(self, feature: Feature) -> tuple[list[str], str]:
        return self._tokens(feature["input_ids"]), str([self.names[index] for index in feature["labels"]])

    def collate(self, features: Sequence[Feature]) -> dict[str, Any]:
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
        return {"labels": []} | ({"evidence_by_label": []} if self.reads_segments else {})


class RegressionFormat(_TextFormat):
    @property
    def scale(self) -> tuple[float, float]:
        """The mean and spread by which the model's outputs are standardised, as they are until training ends."""
        mean, spread = (getattr(self.model.config, "finetuning", None) or {}).get("target_scale", (0.0, 1.0))
        return mean, spread

    def _prediction(self, logits: NDArray[Any]) -> Prediction:
        mean, spread = self.scale
        return {"label": mean + spread * float(logits[0])}

    def _evidence(self, segments: Segments, logits: NDArray[Any]) -> Prediction:
        return {"evidence": segments.for_mean()}

    def for_metrics(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]) -> tuple[Any, Any]:
        """On the targets' own scale."""
        return np.array([[row["label"]] for row in predictions]), np.array([row["labels"] for row in examples])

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
        return prediction | ({"scores": scores} if self.all_scores else {}) | {"logits": outputs[0]["logits"]}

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
