"""What the kinds with one answer for a whole text share: classification, multi-label and regression."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile, zip_longest
from statistics import fmean
from typing import Any, TypedDict

import numpy as np

from ...tables.columns import as_text, by_name
from ...tables.files import File
from ...tables.grids import UNQUOTED, is_table, tab_head
from ...tables.reading import Row, Source, read_table
from ...tables.report import ReadReport
from .base import Task, labels_of, skipping
from .formats import Array, Example, Feature, Format, Outputs, Prediction, Tokens, trimmed

TEXT_FIELDS = ("text", "text_pair")
TEXT_OPTIONS = ("text_column", "text_pair_column", "label_column", "long_documents")
MAX_WITHOUT_TEXT = 0.1
"""A greater share of rows without text means that the column is wrong."""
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


class Evidence(TypedDict, total=False):
    label: str
    start: int | None
    end: int | None
    text: str | None
    field: str | None
    """For a pair: the text in which it lies."""


class TextPrediction(Prediction, total=False):
    label: str | float | None
    labels: list[str]
    score: float | None
    scores: dict[str, float | None]
    evidence: Evidence
    evidence_by_label: list[Evidence]


class Segments:
    """The segments in which a model read one document, and which of them decided."""

    def __init__(self, example: Text, tokens: Tokens, output: Outputs) -> None:
        self.example, self.tokens = example, tokens
        lengths = output.get("segment_lengths", np.array([max(len(tokens.ids), 1)]))  # A short text is read whole.
        self.logits: Array = output.get("segment_logits", output["logits"][None])[lengths > 0]
        self.lengths: Array = lengths[lengths > 0]

    def passage(self, segment: Any) -> Evidence:
        """A segment that holds the end of one text and the start of the other counts for the one it has more of."""
        stop = self.lengths[: segment + 1].sum()
        span = slice(stop - self.lengths[segment], stop)
        sides = self.tokens.sides[span]
        side = int((sides == 1).sum() > (sides == 0).sum())
        offsets, text = self.tokens.offsets[span][sides == side], self.example.texts[side]
        if not len(offsets) and segment:  # It has only a closing token, which saw the segment before it in the memory.
            return self.passage(segment - 1)
        start, end = trimmed(text, offsets[0, 0], offsets[-1, 1]) if len(offsets) else (0, 0)
        found = Evidence(start=start, end=end, text=text[start:end])
        return found if self.example.text_pair is None else found | {"field": TEXT_FIELDS[side]}


@dataclass(kw_only=True)
class TextFormat(Format[Text, TextPrediction]):
    reads_segments: bool
    """Then nothing is cut, and a prediction has `evidence`."""
    example_class = Text

    def _decide(self, logits: Array | None) -> TextPrediction:
        """The logits are None for a row without text."""
        raise NotImplementedError

    def _evidence(self, segments: Segments, logits: Array) -> TextPrediction:
        """The segment whose logit became that of the likeliest class."""
        return {"evidence": segments.passage(segments.logits[:, logits.argmax()].argmax())}

    def _scores(self, probabilities: Array | None) -> TextPrediction:
        values = [] if probabilities is None else probabilities.tolist()
        return {"scores": dict(zip_longest(self.names, values))} if self.all_scores else {}

    def encode(self, examples: Sequence[Text]) -> list[list[Feature]]:
        sequences = [example.sequences[0] for example in examples]
        features = map(self._feature, self._tokens(sequences)) if self.reads_segments else self._truncated(sequences)
        return [[feature] for feature in features]

    def decode(self, example: Text, features: Sequence[Feature], outputs: Sequence[Outputs]) -> TextPrediction:
        prediction = self._decide(logits := outputs[0]["logits"])
        if self.reads_segments and example.target is None:
            prediction |= self._evidence(Segments(example, features[0].tokens, outputs[0]), logits)
        return prediction | {"for_scoring": logits} if self.keeps_logits else prediction

    def blank(self, example: Text) -> TextPrediction | None:
        if "".join(example.texts).strip():
            return None
        evidence = Evidence(start=None, end=None, text=None)
        evidence = evidence if example.text_pair is None else evidence | {"field": None}
        return self._decide(None) | {"evidence": evidence} if self.reads_segments else self._decide(None)


@dataclass(frozen=True)
class TextTask(Task[Text]):
    unnamed_columns: tuple[str, ...] = ()
    """The fields of the columns in those of a benchmark's files that have no header."""
    head = "SequenceClassification"

    def suits(self, config: Any) -> bool:
        is_multi_label = config.problem_type == "multi_label_classification"
        by_classes = config.problem_type if is_multi_label else "single_label_classification"
        return bool(self.problem_type == ("regression" if config.num_labels == 1 else by_classes))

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
