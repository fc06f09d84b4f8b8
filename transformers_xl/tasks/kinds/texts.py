"""What the kinds with one answer for a whole text share: classification, multi-label and regression."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile, zip_longest
from statistics import fmean
from typing import Any

import numpy as np

from ...modeling.heads.classifying import pooling_of
from ...tables.columns import as_text, by_name
from ...tables.files import File
from ...tables.grids import UNQUOTED, is_table, tab_head
from ...tables.reading import Row, Source, read_table
from ...tables.report import ReadReport
from .base import Task, labels_of, skipping
from .formats import Array, Example, Feature, Format, Outputs, Prediction
from .passages import (
    TEXT_FIELDS,
    Evidence,
    by_segment,
    by_window,
    deciding_window,
    no_evidence,
    passage,
    pooled,
    window_spans,
    windows,
)

TEXT_OPTIONS = ("text_column", "text_pair_column", "label_column", "long_documents")
MAX_WITHOUT_TEXT = 0.1
"""A greater share of rows without text means that the column is wrong."""
Show = Callable[[int | None], Evidence]
"""Gives the passage of a window, or no evidence."""
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|average|avg|mean|median|count|(min|max)(imum)?):?", re.IGNORECASE)


@dataclass
class Text(Example):
    text: str
    text_pair: str | None = None

    @property
    def inputs(self) -> dict[str, Any]:
        return {"text": self.text} | ({} if self.text_pair is None else {"text_pair": self.text_pair})

    @property
    def sequences(self) -> list[Any]:
        return [self.text if self.text_pair is None else (self.text, self.text_pair)]


class TextPrediction(Prediction, total=False):
    label: str | float | None
    labels: list[str]
    score: float | None
    scores: dict[str, float | None]
    evidence: Evidence
    evidence_by_label: list[Evidence]
    for_pooling: dict[str, Array]
    """A labelled document's logits under each pooling. Users do not get them."""
    for_evidence: list[bool]
    """If there are several windows, one flag: whether even the weakest speaks strongly for the predicted class."""


@dataclass(kw_only=True)
class TextFormat(Format[Text, TextPrediction]):
    reading: str | None
    """How a long text is read: in segments with `memory`, or in separate `windows`. If neither, it is cut."""
    pooling: str
    without_evidence: list[str]
    """The classes that no single passage decides."""
    example_class = Text

    def _decide(self, logits: Array | None) -> TextPrediction:
        """The logits are None for a row without text."""
        raise NotImplementedError

    def _evidence(self, logits: Array, window_logits: Array, spans: list[Array], show: Show) -> TextPrediction:
        """The window that speaks most for the predicted class, against the strongest other class there."""
        chosen = logits.argmax()
        log_odds = window_logits[:, chosen] - np.delete(window_logits, chosen, axis=1).max(axis=1)
        has_evidence = self.names[chosen] not in self.without_evidence
        evidence = show(deciding_window(spans, log_odds) if has_evidence else None)
        return {"evidence": evidence, "for_evidence": [bool(log_odds.min() > log_odds.max() / 2)] * (len(spans) > 1)}

    def _scores(self, probabilities: Array | None) -> TextPrediction:
        values = [] if probabilities is None else probabilities.tolist()
        return {"scores": dict(zip_longest(self.names, values))} if self.all_scores else {}

    def encode(self, examples: Sequence[Text]) -> list[list[Feature]]:
        """A memory carries a cause on into later segments, so evidence always comes from windows read alone."""
        sequences = [example.sequences[0] for example in examples]
        if not self.reading:
            return [[feature] for feature in self._truncated(sequences)]
        by_example = []
        for example, tokens in zip(examples, self._tokens(sequences), strict=True):
            whole = [self._feature(tokens)] * (self.reading == "memory" and len(tokens.ids) > self.max_length)
            if example.target is None:  # Each window keeps the tokens of the whole text, to which the evidence points.
                apart = [replace(self._feature(window), tokens=tokens) for window in windows(tokens, self.max_length)]
                by_example.append(whole + apart)
            else:
                by_example.append(whole or list(map(self._feature, windows(tokens, self.max_length))))
        return by_example

    def decode(self, example: Text, features: Sequence[Feature], outputs: Sequence[Outputs]) -> TextPrediction:
        has_memory = self.reading == "memory"
        by_passage, lengths = by_segment(outputs[0]) if has_memory else (by_window(outputs), np.ones(len(outputs)))
        prediction = self._decide(logits := pooled(by_passage, lengths, self.pooling))
        if self.reading and example.target is not None:
            prediction["for_pooling"] = {pooling: pooled(by_passage, lengths, pooling) for pooling in ("max", "mean")}
        elif self.reading:
            spans = window_spans(tokens := features[0].tokens, self.max_length)

            def show(window: int | None) -> Evidence:
                return no_evidence(example.texts) if window is None else passage(example.texts, tokens, spans[window])

            prediction |= self._evidence(logits, by_window(outputs[-len(spans) :]), spans, show)
        return prediction | {"for_scoring": logits} if self.keeps_logits else prediction

    def blank(self, example: Text) -> TextPrediction | None:
        if "".join(example.texts).strip():
            return None
        return self._decide(None) | {"evidence": no_evidence(example.texts)} if self.reading else self._decide(None)


@dataclass(frozen=True)
class TextTask(Task[Text]):
    unnamed_columns: tuple[str, ...] = ()
    """The fields of the columns in those of a benchmark's files that have no header."""
    head = "SequenceClassification"

    def suits(self, config: Any) -> bool:
        is_multi_label = config.problem_type == "multi_label_classification"
        by_classes = config.problem_type if is_multi_label else "single_label_classification"
        return bool(self.problem_type == ("regression" if config.num_labels == 1 else by_classes))

    def text_settings(self, config: Any) -> dict[str, Any]:
        """The fields that every `TextFormat` has."""
        reading = "memory" if getattr(config, "segment_len", None) else "windows" * hasattr(config, "window_len")
        without_evidence = (getattr(config, "finetuning", None) or {}).get("without_evidence", [])
        return {"reading": reading or None, "pooling": pooling_of(config), "without_evidence": without_evidence}

    def read(self, source: Source, labelled: bool, report: ReadReport, known: Collection[str] = ()) -> Iterator[Text]:
        for row in self._rows(source, labelled, report):
            texts = [row.text(name) for name in TEXT_FIELDS[: len(self.texts)]]
            texts[0] = texts[0].replace("<br />", " ") if self.layout == "imdb" else texts[0]
            flags = [row.values.get(f"label {number + 1}") for number in range(len(self.flag_columns))]
            gold = flags or without_wrapping(row.values.get("label"))
            yield Text(*texts, place=row.place, record={} if labelled else row.record, gold=gold)

    def _rows(self, source: Source, labelled: bool, report: ReadReport) -> Iterator[Row]:
        texts = dict(zip(TEXT_FIELDS, self.texts, strict=False))
        columns, optional = self.wanted(texts, labelled, index=("index", "id", "idx"))  # It helps to find the header.
        if not isinstance(source, File):
            return read_table(source, columns, optional, report)
        if self.layout == "imdb" and source.path.is_dir():
            return self._reviews(source)
        if is_glue := self.layout == "glue" and source.format == ".tsv":
            source, first = replace(source, dialect=source.dialect or UNQUOTED), (tab_head(source) or [[]])[0]
            if len(first) == len(self.unnamed_columns) > 0 and not by_name(first, texts):
                numbers = {name: str(self.unnamed_columns.index(name) + 1) for name in ("text", "label")}
                columns = {name: [*columns.get(name, ()), number] for name, number in numbers.items()}
                source, optional = replace(source, header=False), {}
        may_be_lines = len(columns) == 1 and source.format == ".txt" and source.kind == "text"
        if may_be_lines and not is_table(source, columns, optional):
            return lines_as_rows(source)
        return read_table(source, columns, optional, report, ragged=is_glue)

    def _reviews(self, folder: File) -> Iterator[Row]:
        """A folder for each class, with a review in each file. They take turns, so that the first N are balanced."""
        for files in zip_longest(*(sorted((folder.path / name).glob("[!.]*.txt"), key=str) for name in self.labels)):
            for path in filter(None, files):
                text = "".join(replace(folder, path=path).lines()).removesuffix("\n")
                yield Row(str(path), {"text": text, "label": path.parent.name}, {"file": str(path)})

    def read_labels(self, examples: list[Text], report: ReadReport, for_training: bool) -> list[Text]:
        """Set each example's `labels` from its cell. Labelling tools write even one label as a list."""
        for example in examples:
            cell = example.gold
            cell = next(iter(cell), "") if isinstance(cell, list) and len(cell) < 2 else cell
            example.labels = [as_text(cell, f"{example.place}: the label")]
        return examples

    def tidy(self, examples: list[Text], report: ReadReport, for_training: bool) -> list[Text]:
        def has_no_text(example: Text) -> bool:
            return not "".join(example.texts).strip()

        examples = skipping(examples, report, "without text or label", lambda row: has_no_text(row) and not _cell(row))
        examples = _without_footer(examples, report)
        textless = list(filter(has_no_text, examples))
        if len(textless) > MAX_WITHOUT_TEXT * len(examples):
            share = f"{len(textless):,} of {len(examples):,} rows"
            raise ValueError(f"{textless[0].place} has a label but no text ({share}). Is --text-column right?")
        examples = self.read_labels(skipping(examples, report, "without text", has_no_text), report, for_training)
        for example in (example for example in examples if not all(map(str.strip, example.texts))):
            report.note("kept", "with one side of the pair empty", example.place)
        if report.may_have_header and self.layout != "glue" and examples:
            self._check_first_row(examples)
        return examples

    def _check_first_row(self, examples: Sequence[Text]) -> None:
        """Where columns are given by number, a header would pass for an example."""
        counts, first = Counter(label for example in examples for label in labels_of(example)), labels_of(examples[0])
        is_odd = len(counts) < counts.total() and all(counts[label] == 1 for label in first)
        if first and (is_odd or not self.has_classes) and not re.fullmatch(r"[-+\d.,eE\s]+", first[0]):
            raise ValueError(
                f"{examples[0].place} may be a header: no other row has a label like {first[0]!r}. "
                "Pass --header or --no-header."
            )


def lines_as_rows(file: File) -> Iterator[Row]:
    return (Row(f"{file}, row {n}", {"text": line.removesuffix("\n")}, {}) for n, line in enumerate(file.lines(), 1))


def without_wrapping(cell: object) -> object:
    """Label Studio writes labels as `{"choices": [...]}`, and in CSV as that text."""
    if isinstance(cell, str) and re.match(r"""\s*\{\s*["']choices["']""", cell):
        with suppress(ValueError):
            cell = json.loads(cell)
    return cell["choices"] if isinstance(cell, dict) and list(cell) == ["choices"] else cell


def _cell(example: Text) -> str:
    """Its label's cell as text, or the first item of a list."""
    cell = example.gold
    return str(next(iter(cell), "") if isinstance(cell, (list, dict)) else as_text(cell, example.place)).strip()


def _without_footer(examples: list[Text], report: ReadReport) -> list[Text]:
    """A spreadsheet's last rows may sum up the others. They say so, and one holds their sum, mean or count."""
    named = sum(1 for _ in takewhile(lambda row: _SUMMARY.fullmatch(row.text.strip()), reversed(examples[2:])))
    for end in range(len(examples) - min(named, 6), len(examples)):
        if any(_is_summary(_cell(row), list(map(_cell, examples[:end]))) for row in examples[end:]):
            return examples[:end] + skipping(examples[end:], report, "that sums up the rows above it", bool)
    return examples


def _is_summary(stated: str, others: list[str]) -> bool:
    try:
        *numbers, figure = (float(cell.replace(",", ".")) for cell in (*others, stated))
    except ValueError:
        return stated in ("", str(len(others)))
    rounding = 0.5 * 10.0 ** -len(re.split("[.,]", stated + ".")[1])
    is_rounded_class = all(number.is_integer() for number in numbers) and figure in numbers
    figures = (summary(numbers) for summary in (sum, fmean, len))
    return not is_rounded_class and any(abs(figure - own) <= rounding for own in figures)
