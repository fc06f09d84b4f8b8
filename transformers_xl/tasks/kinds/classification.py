"""Classification: one class for a text, or for a pair of texts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...tables.report import ReadReport
from .base import skipping
from .formats import Array, softmax
from .metrics import GlueMetric, class_report, ranking_scores
from .texts import TEXT_OPTIONS, Text, TextFormat, TextPrediction, TextTask

MAX_CLASSES_IN_MATRIX = 100


class ClassificationFormat(TextFormat):
    def _decide(self, logits: Array | None) -> TextPrediction:
        if logits is None:
            return TextPrediction(label=None, score=None) | self._scores(None)
        probabilities, best = softmax(logits), logits.argmax()
        return TextPrediction(label=self.names[best], score=float(probabilities[best])) | self._scores(probabilities)


@dataclass(frozen=True)
class Classification(TextTask):
    problem_type, usual_task, has_classes = "single_label_classification", "classification", True
    options = (*TEXT_OPTIONS, "pooling", "labels", "all_scores", "class_weights", "label_smoothing_factor")

    def format_for(self, config: Any, tokenizer: Any, **shared: Any) -> ClassificationFormat:
        shared["keeps_logits"] |= config.num_labels == 2  # Two classes are also ranked.
        return ClassificationFormat(**shared, **self.text_settings(config))

    def tidy(self, examples: list[Text], report: ReadReport, for_training: bool) -> list[Text]:
        examples, reason = super().tidy(examples, report, for_training), "with the class id -1, which means no label"
        return skipping(examples, report, reason, lambda row: row.labels == ["-1"]) if report.classes else examples

    def target(self, example: Text, ids: list[int]) -> int:
        return ids[0]

    def score(self, format: TextFormat, examples: Sequence[Text], predictions: Sequence[Any]) -> dict[str, Any]:
        names = self.labels or format.names
        ids = {name: index for index, name in enumerate(names)}
        predicted = [ids[row["label"]] for row in predictions]
        true = [ids[format.names[row.target]] for row in examples]
        scores = dict(GlueMetric(self.name).compute(predictions=predicted, references=true))
        if len(names) == 2:
            logits = np.stack([row["for_scoring"] for row in predictions]).astype(np.float64)
            positive = self._positive_class(names, true)
            column = format.names.index(names[positive])
            scores |= ranking_scores(logits[:, [column]] - logits[:, [1 - column]], np.array(true)[:, None] == positive)
            scores["positive_class"] = names[positive]
        found, wanted = ({(names[index], row) for row, index in enumerate(own)} for own in (predicted, true))
        scores["per_class"] = class_report(found, wanted, names)
        if len(names) <= MAX_CLASSES_IN_MATRIX:  # A row for each true class, and a column for each predicted one.
            counts = Counter(zip(true, predicted, strict=True))
            scores["confusion_matrix"] = [[counts[row, column] for column in ids.values()] for row in ids.values()]
        return scores

    def _positive_class(self, names: Sequence[str], true: Sequence[int]) -> int:
        """The benchmark's second, or the class 1, or the rarer one. A common class gets a high precision by chance."""
        numbers = [name.removesuffix(".0") for name in names]
        if sorted(numbers) == ["0", "1"]:
            return numbers.index("1")
        return int(bool(self.labels) or true.count(1) <= true.count(0))
