"""Multiple choice: the best of some options, for a question about a passage."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from string import ascii_uppercase
from typing import Any

import numpy as np

from ...inference.infilling import BLANK
from ...tables.columns import as_list, as_text, by_name_or_number
from ...tables.files import File
from ...tables.reading import Row, Source, read_table
from ...tables.report import ReadReport
from .base import Task, expecting, labels_of
from .formats import Example, Feature, Format, Outputs, Prediction, softmax

_OPTION_COLUMN = re.compile(r"(?:(?:option|choice|ending|answer|op)[ _-]?(\d+|[a-z])|([a-z]))", re.IGNORECASE)


@dataclass
class Question(Example):
    text: str
    question: str
    options: Sequence[str]

    @property
    def inputs(self) -> dict[str, Any]:
        return {"text": self.text, "question": self.question, "options": self.options}

    @property
    def texts(self) -> list[str]:
        return [self.text, self.question, *self.options]

    @property
    def sequences(self) -> list[Any]:
        """The passage, then the question with one option in its blank, or else after it.

        A blank may touch a word if it is too long for a name, or if it ends the sentence, as RACE's often do.
        """
        parts = re.split(rf"{BLANK}|_{{3,}}|_+(?=\.\s*$)", self.question)
        return [(self.text, own.join(parts) if len(parts) > 1 else f"{self.question} {own}") for own in self.options]


class ChoicePrediction(Prediction, total=False):
    label: str
    option: str
    score: float
    scores: dict[str, float]


@dataclass(kw_only=True)
class ChoiceFormat(Format[Question, ChoicePrediction]):
    """A feature's inputs are [options, tokens], padded on the right."""

    pad_token_id: int
    example_class = Question

    def encode(self, examples: Sequence[Question]) -> list[list[Feature]]:
        return [[self._stacked(self._truncated(example.sequences))] for example in examples]

    def _stacked(self, options: list[Feature]) -> Feature:
        shape = len(options), max(len(option.inputs["input_ids"]) for option in options)
        inputs = {
            name: np.full(shape, self.pad_token_id * (name == "input_ids"), np.int64) for name in options[0].inputs
        }
        for index, option in enumerate(options):
            for name, row in option.inputs.items():
                inputs[name][index, : len(row)] = row
        return Feature(inputs, options[0].tokens, any(option.is_cut for option in options))

    def decode(self, example: Question, features: Sequence[Feature], outputs: Sequence[Outputs]) -> ChoicePrediction:
        logits = outputs[0]["logits"]
        scores, best = softmax(logits).tolist(), int(logits.argmax())
        prediction = ChoicePrediction(label=ascii_uppercase[best], option=example.options[best], score=scores[best])
        if self.all_scores:
            prediction["scores"] = dict(zip(ascii_uppercase, scores, strict=False))
        return prediction | {"for_scoring": logits}


@dataclass(frozen=True)
class Choice(Task[Question]):
    texts: tuple[tuple[str, ...], ...] = (("article", "context", "passage", "paragraph", "story"),)
    head, usual_task, usual_labels, shown = "MultipleChoice", "race", ("answer", "label"), ("question",)
    options = ("text_column", "label_column", "labels", "all_scores", "label_smoothing_factor")

    def format_for(self, config: Any, tokenizer: Any, **shared: Any) -> ChoiceFormat:
        return ChoiceFormat(**shared, pad_token_id=tokenizer.pad_token_id)

    def read(
        self, source: Source, labelled: bool, report: ReadReport, known: Collection[str] = ()
    ) -> Iterator[Question]:
        """A table, one of RACE's JSON passages with its questions, or a folder of those."""
        examples: Iterator[Question]
        if isinstance(source, File) and source.path.is_dir():
            paths = sorted(source.path.rglob("[!.]*.txt"), key=lambda path: path.parts)
            examples = (row for path in paths for row in _race_questions(replace(source, path=path), labelled, report))
        elif isinstance(source, File) and "questions" in (source.document or ()):
            examples = _race_questions(source, labelled, report)
        else:
            examples = self._table_questions(source, labelled, report)
        count = None
        for example in examples:
            count = count or len(example.options)
            if len(example.options) != count or not 2 <= count <= len(ascii_uppercase):
                advice = "Every question needs the same number, from 2 to 26."
                raise ValueError(f"{example.place} has {len(example.options)} options. {advice}")
            yield example

    def _table_questions(self, source: Source, labelled: bool, report: ReadReport) -> Iterator[Question]:
        columns, passage = {"question": ("question", "prompt")}, {"text": self.texts[0]}
        optional = {"options": ("options", "choices", "endings"), "id": ("example_id",)}
        is_named = len(self.texts[0]) == 1  # A single name is the user's.
        wanted = self.wanted({**columns, **passage} if is_named else columns, labelled, **optional, **passage)
        for row in read_table(source, *wanted, report):
            if "text" in row.values:  # Show whether a passage was found.
                report.columns["text"] = list(row.record)[by_name_or_number(list(row.record), passage)["text"]]
            example = Question(row.text("text"), row.text("question"), _options(row), place=row.place)
            example.gold, example.subset = row.values.get("label"), _level(row.values.get("id"))
            yield example if labelled else replace(example, record=row.record)

    def tidy(self, examples: list[Question], report: ReadReport, for_training: bool) -> list[Question]:
        """Answers that are numbers, or the names that the user listed, become letters."""
        written = [as_text(example.gold, f"{example.place}: the answer") for example in examples]
        answers = [answer.strip().removesuffix(".0") for answer in written]
        names, count = list(self.classes), len(examples[0].options) if examples else 0
        if names and len(names) != count:
            raise ValueError(f"--labels names {len(names)} answers, but {report.source} has {count} options.")
        if not names and any(map(str.isdecimal, answers)):
            for example, answer in zip(examples, answers, strict=True):
                if not answer.isdecimal():
                    raise ValueError(f"{example.place} has the answer {answer!r}, but other rows have numbers.")
            from_zero, from_one = (list(map(str, range(first, first + count))) for first in (0, 1))
            fitting = [order for order in (from_zero, from_one) if set(answers) <= set(order)]
            may_be_texts = all(answer in example.options for answer, example in zip(answers, examples, strict=True))
            if len(fitting) != 1 or may_be_texts:
                raise ValueError(
                    f"The answers in {report.source} do not show whether they count the options from 0 or from 1. "
                    f"Pass --labels {','.join(from_zero)} or --labels {','.join(from_one)}."
                )
            names = fitting[0]
        for example, answer, own in zip(examples, answers, written, strict=True):
            example.labels = [ascii_uppercase[names.index(answer)] if answer in names else own]
        return examples

    def target(self, example: Question, ids: list[int]) -> int:
        (label,), letters = labels_of(example), list(ascii_uppercase[: len(example.options)])
        if label.upper() not in letters:
            raise ValueError(f"{example.place} has the answer {label!r}, but its options are {', '.join(letters)}.")
        return letters.index(label.upper())

    def twin_texts(self, example: Question) -> list[str]:
        """Questions on one passage stay together. Those without a passage are not all alike."""
        return [example.text] if example.text.strip() else example.texts

    def size_of(self, example: Question, outputs: int) -> int:
        return super().size_of(example, outputs) * len(example.options)

    def show_target(self, format: ChoiceFormat, example: Question, inputs: Mapping[str, Any], tokens: list[str]) -> str:
        return f"option {ascii_uppercase[example.target]}, {example.options[example.target]!r}. The tokens are A's"

    def score(self, format: ChoiceFormat, examples: Sequence[Question], predictions: Sequence[Any]) -> dict[str, Any]:
        """Also the accuracy on RACE's middle school and high school questions, which the paper reports apart."""
        is_right = defaultdict(list)
        for example, row in zip(examples, predictions, strict=True):
            for name in dict.fromkeys(["accuracy", f"{example.subset}_accuracy".lstrip("_")]):
                is_right[name].append(row["label"] == ascii_uppercase[example.target])
        return {name: fmean(own) for name, own in is_right.items()}


def _options(row: Row) -> list[str]:
    """From a list, or from columns that count up, such as `A`, `B`, `C` or `option_1`, `option_2`."""
    if "options" in row.values:
        options = as_list(row.values["options"], row.place)
    else:
        found = ((match, name) for name in row.record if (match := _OPTION_COLUMN.fullmatch(name.strip())))
        marks = {(match[1] or match[2]).upper(): name for match, name in found}
        orders = (ascii_uppercase, [str(index) for index in range(26)], [str(index) for index in range(1, 27)])
        order = next((order[: len(marks)] for order in orders if set(order[: len(marks)]) == marks.keys()), "")
        options = [as_text(row.record[marks[mark]], f"{row.place}: an option") for mark in order]
    if not options:
        raise ValueError(f"{row.place} needs a list in `options`, or a column for each option: A, B, C and so on.")
    return options


def _race_questions(file: File, labelled: bool, report: ReadReport) -> Iterator[Question]:
    passage = report.whole_characters(file.document, str(file))
    with expecting("RACE", file):
        for index, question in enumerate(passage["questions"]):
            example = Question(passage["article"], question, passage["options"][index], record={"file": str(file)})
            gold = passage["answers"][index] if labelled else passage.get("answers")
            yield replace(example, place=f"{file}, question {index + 1}", gold=gold, subset=_level(passage.get("id")))


def _level(passage_id: object) -> str:
    """RACE's ids, such as `middle13.txt`, say which school a passage is from."""
    return found[1] if (found := re.fullmatch(r"(middle|high)\d+\.txt", str(passage_id))) else ""
