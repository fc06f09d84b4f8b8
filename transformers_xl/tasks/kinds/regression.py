"""Regression: a number for a text, or for a pair of texts."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from ...tables.report import ReadReport
from .base import labels_of
from .formats import Array, Feature
from .metrics import GlueMetric
from .texts import TEXT_OPTIONS, Show, Text, TextFormat, TextPrediction, TextTask


@dataclass(kw_only=True)
class RegressionFormat(TextFormat):
    mean: float
    spread: float
    """The model's outputs are standardised by these two, until training ends."""

    def _decide(self, logits: Array | None) -> TextPrediction:
        return {"label": None if logits is None else self.mean + self.spread * float(logits[0])}

    def _evidence(self, logits: Array, window_logits: Array, spans: list[Array], show: Show) -> TextPrediction:
        """The window without which the mean would change the most."""
        return {"evidence": show(int(abs(window_logits - window_logits.mean()).argmax()))}


@dataclass(frozen=True)
class Regression(TextTask):
    problem_type, usual_task, options = "regression", "regression", TEXT_OPTIONS

    def format_for(self, config: Any, tokenizer: Any, **shared: Any) -> RegressionFormat:
        mean, spread = (getattr(config, "finetuning", None) or {}).get("target_scale", (0.0, 1.0))
        return RegressionFormat(**shared, **self.text_settings(config), mean=mean, spread=spread)

    def read_labels(self, examples: list[Text], report: ReadReport, for_training: bool) -> list[Text]:
        """Where a comma marks the decimals, a point marks the thousands. Tables there have semicolons."""
        labels = {row.labels[0].strip(): row for row in reversed(super().read_labels(examples, report, for_training))}
        pointed = [label for label in labels if "." in label]
        doubtful = [label for label in pointed if re.fullmatch(r"[+\-−]?[1-9]\d{0,2}\.\d{3}", label)]
        are_texts = all(isinstance(labels[label].gold, str) for label in pointed)
        may_be_whole = report.dialect == "semicolon" or (are_texts and len(pointed) < len(labels))
        if doubtful and (any("," in label for label in labels) or (doubtful == pointed and may_be_whole)):
            raise ValueError(
                f"{labels[doubtful[0]].place} has the label {doubtful[0]!r}, whose point may mark decimals or "
                f"thousands. Write {doubtful[0].replace('.', '')} or {doubtful[0]}0."
            )
        return examples

    def target(self, example: Text, ids: list[int]) -> float:
        (text,) = labels_of(example)
        found = f"{example.place} has the label {text!r}"
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
            raise ValueError(f"{found}, whose comma may mark decimals or thousands. Use a point or nothing.")
        try:
            number = float(text.replace("−", "-").replace(",", "."))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise ValueError(f"{found}, but a regression needs a plain number.")
        return number

    def training_inputs(self, format: RegressionFormat, example: Text, feature: Feature) -> dict[str, Any]:
        return {"labels": (example.target - format.mean) / format.spread}

    def score(self, format: TextFormat, examples: Sequence[Text], predictions: Sequence[Any]) -> dict[str, Any]:
        predicted, true = self.for_metrics(format, examples, predictions)
        return dict(GlueMetric(self.name).compute(predictions=predicted[:, 0], references=true))

    def for_metrics(self, format: TextFormat, examples: Sequence[Text], predictions: Sequence[Any]) -> tuple[Any, Any]:
        """On the targets' own scale."""
        return np.array([[row["label"]] for row in predictions]), np.array([row.target for row in examples])

    def describe_labels(self, examples: Sequence[Text], names: Sequence[str]) -> list[tuple[str, str]]:
        values = [example.target for example in examples]
        return [("labels", f"from {min(values):.7g} to {max(values):.7g}, with a mean of {fmean(values):.7g}")]
