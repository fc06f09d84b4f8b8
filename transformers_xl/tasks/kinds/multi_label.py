"""Multi-label classification. The labels are a list, a cell that spells one, or a 0 or 1 for each class."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from ...tables.columns import as_list, as_text
from ...tables.report import ReadReport
from .base import HoldOut
from .formats import Array, sigmoid
from .metrics import best_f1_threshold, class_report, f1_score, ranking_scores
from .passages import Evidence, deciding_window
from .texts import TEXT_OPTIONS, Show, Text, TextFormat, TextPrediction, TextTask

SEPARATORS = ",;|\n，、；"
FLAGS = {"0": False, "1": True, "0.0": False, "1.0": True, "false": False, "true": True}
THRESHOLD_SHARE, MIN_FOR_THRESHOLD, MAX_FOR_THRESHOLD = 0.1, 5, 2000
_UNREAD_LIST = re.compile(r"""[(\[{]\s*['"]|['"]\s*[)\]}]|^\(\d+$|^\{.*\}$""")
"""What is left in a label if its cell spelled a collection in a way that was not understood."""


@dataclass(kw_only=True)
class MultiLabelFormat(TextFormat):
    threshold: float | None
    """A text has each class whose probability is above this, or else above one half."""

    def _chosen(self, logits: Array) -> list[int]:
        threshold = 0.5 if self.threshold is None else self.threshold
        return np.flatnonzero(sigmoid(logits.astype(np.float64)) > threshold).tolist()

    def _decide(self, logits: Array | None) -> TextPrediction:
        if logits is None:
            nothing = TextPrediction(labels=[], evidence_by_label=[]) if self.reading else {"labels": []}
            return nothing | self._scores(None)
        labels = [self.names[index] for index in self._chosen(logits)]
        return TextPrediction(labels=labels) | self._scores(sigmoid(logits))

    def _evidence(self, logits: Array, window_logits: Array, spans: list[Array], show: Show) -> TextPrediction:
        """`evidence` is that of the likeliest label, if there is any label."""
        found = {index: show(deciding_window(spans, window_logits[:, index])) for index in self._chosen(logits)}
        by_label = [Evidence(label=self.names[index]) | own for index, own in found.items()]
        return {"evidence": found.get(int(logits.argmax()), show(None)), "evidence_by_label": by_label}


@dataclass(frozen=True)
class MultiLabel(TextTask):
    problem_type, usual_task, has_classes = "multi_label_classification", "multi-label", True
    options = (*TEXT_OPTIONS, "pooling", "labels", "all_scores", "class_weights", "label_separator", "tune_threshold")
    usual_labels = ("label", "labels", "tags")
    threshold_field = "multi_label_threshold"

    def format_for(self, config: Any, tokenizer: Any, **shared: Any) -> MultiLabelFormat:
        shared |= {"keeps_logits": True, **self.text_settings(config)}
        return MultiLabelFormat(**shared, threshold=getattr(config, self.threshold_field, None))

    def read_labels(self, examples: list[Text], report: ReadReport, for_training: bool) -> list[Text]:
        if self.flag_columns:  # The columns are named after their classes.
            names = [report.columns.get(f"label {n}", name).strip() for n, name in enumerate(self.flag_columns, 1)]
            report.classes = self.classes or names
            for example in examples:
                example.gold = [_flag(*own, example.place) for own in zip(example.gold, report.classes, strict=True)]
        cells = [_listed(example.gold, example.place) for example in examples]
        separator = self.label_separator or _separator([cell for cell in cells if isinstance(cell, str)], report.source)
        parts = (cell.split(separator) if isinstance(cell, str) else cell for cell in cells)
        lists = [[label.strip() for label in labels if label.strip()] for labels in parts]
        if _are_flags(lists, report.source):
            lists = [[str(index) for index, flag in enumerate(flags) if FLAGS[flag.lower()]] for flags in lists]
        for example, cell, labels in zip(examples, cells, lists, strict=True):
            if isinstance(cell, str) and any(map(_UNREAD_LIST.search, set(labels) - set(self.classes))):
                raise ValueError(f'{example.place} has the labels {cell!r}. Write a list as ["a", "b"], or as a,b.')
            example.labels = list(dict.fromkeys(labels))
        if for_training and not (self.label_separator or self.classes):  # Other data must have the trained classes.
            _check_unparted(
                [own for cell, own in zip(cells, lists, strict=True) if isinstance(cell, str)], lists, report
            )
        return examples

    def content(self, example: Text) -> dict[str, Any]:
        return example.inputs | {"label": example.labels, "place": None}

    def target(self, example: Text, ids: list[int]) -> list[int]:
        """Only the ids of its classes, since a 0 or 1 for each of thousands would fill the RAM."""
        return sorted(set(ids))

    def collate_labels(self, rows: Sequence[Any], config: Any) -> Sequence[Any]:
        return list(_as_flags(rows, config.num_labels))

    def for_metrics(self, format: TextFormat, examples: Sequence[Text], predictions: Sequence[Any]) -> tuple[Any, Any]:
        """Both [rows, classes]."""
        logits = np.stack([row["for_scoring"] for row in predictions])
        return logits, _as_flags([example.target for example in examples], len(format.names))

    def score(self, format: MultiLabelFormat, examples: Sequence[Text], predictions: Sequence[Any]) -> dict[str, Any]:
        """`accuracy` is the share of rows whose labels are all right."""
        found = {(name, row) for row, own in enumerate(predictions) for name in own["labels"]}
        wanted = {(format.names[index], row) for row, own in enumerate(examples) for index in own.target}
        report = class_report(found, wanted, format.names)
        logits, flags = self.for_metrics(format, examples, predictions)
        return {
            "micro_f1": f1_score(len(found & wanted), len(found), len(wanted)),
            "macro_f1": fmean(row["f1"] for row in report),
            "accuracy": 1 - len({row for _, row in found ^ wanted}) / len(examples),
            "per_class": report,
            **ranking_scores(logits, flags > 0),
            **({} if format.threshold is None else {"threshold": format.threshold}),
        }

    def for_threshold(self, examples: list[Text], hold_out: HoldOut[Text]) -> tuple[list[Text], list[Text]]:
        kept, held = hold_out(min(THRESHOLD_SHARE, MAX_FOR_THRESHOLD / len(examples)))
        if sum(bool(row.labels) for row in held) < MIN_FOR_THRESHOLD:
            raise ValueError(
                f"--tune-threshold holds out {THRESHOLD_SHARE:.0%} of the training data, and needs {MIN_FOR_THRESHOLD} "
                "rows with a label among them. There are too few different texts for that."
            )
        return kept, held

    def best_threshold(self, format: TextFormat, examples: Sequence[Text], predictions: Sequence[Any]) -> float:
        logits, flags = self.for_metrics(format, examples, predictions)
        return float(sigmoid(best_f1_threshold(logits, flags > 0)))


def _as_flags(rows: Sequence[Any], classes: int) -> Array:
    flags = np.zeros((len(rows), classes), np.float32)
    for own, ids in zip(flags, rows, strict=True):
        own[list(ids)] = 1
    return flags


def _flag(cell: object, name: str, place: str) -> str:
    text = as_text(cell, f"{place}: {name!r}").strip()
    if text.lower() not in FLAGS:
        raise ValueError(f"{place}: {name!r} is {text!r}, but a label's own column must hold 0 or 1 in every row.")
    return text


def _listed(cell: object, place: str) -> list[str] | str:
    """The cell's items, or its text if separators part them."""
    if isinstance(cell, str) and re.fullmatch(r"\s*(\(.*\)|\{.*\}|set\(\))\s*", cell, re.DOTALL):
        with suppress(ValueError, SyntaxError, TypeError):
            value = ast.literal_eval(cell.strip())
            if isinstance(value, (tuple, set)):
                cell = list(value) if isinstance(value, tuple) else sorted(value)
    listed = as_list(cell, place)
    return as_text(cell, f"{place}: the label").strip() if listed is None else listed


def _separator(cells: list[str], source: str) -> str:
    used = [mark for mark in SEPARATORS if any(mark in cell.replace(",\n", ",") for cell in cells)]
    if len(used) > 1:
        marks = " and ".join(map(repr, used))
        raise ValueError(f"The labels of {source} have {marks}. Say with --label-separator which parts them.")
    return (used or [","])[0]


def _check_unparted(from_texts: list[list[str]], lists: list[list[str]], report: ReadReport) -> None:
    """Other marks may part labels, as in doccano's `a#b`, or belong to a name.

    A name is in doubt if no row has several labels, or if more than a space joins names that also stand alone.
    """
    names, has_several = {name for labels in lists for name in labels}, any(len(labels) > 1 for labels in lists)
    for name in sorted({name for labels in from_texts for name in labels}):
        parts = re.split(r"\s*[/+&#]\s*" if has_several else r"[\s/+&#]+", name)
        if sum(map(bool, parts)) > 1 and (not has_several or names.issuperset(parts)):
            raise ValueError(
                f"{report.source} has {name!r}, which may be one label or several. Name the mark between them with "
                "--label-separator. If it is one label, pass --label-separator ','."
            )


def _are_flags(lists: list[list[str]], source: str) -> bool:
    """Whether each row has a 0 or 1 for every class. In rows of different lengths, 0 and 1 are class ids."""
    values, lengths = {label.lower() for labels in lists for label in labels}, set(map(len, lists))
    if not values <= FLAGS.keys():
        return False
    if len(lengths) == 1 and min(lengths) > 1:
        return True
    if values & {"true", "false"} or any(len(set(labels)) < len(labels) for labels in lists):
        raise ValueError(
            f"The labels of {source} say yes or no, but not for two or more classes in every row. With a column for "
            "each class, repeat --label-column. With one class, use --task classification."
        )
    return False
