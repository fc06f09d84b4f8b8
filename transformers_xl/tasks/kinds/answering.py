"""Extractive question answering: sliding windows, answers aligned by character, and decoding for both heads."""

import math
import re
import string
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np
from datasets import List, Value
from numpy.lib.stride_tricks import sliding_window_view

from ...tables.columns import as_text
from ...tables.files import File
from ...tables.reading import Row, Source, read_table
from ...tables.report import ReadReport
from .base import HoldOut, Task, expecting, skipping
from .formats import Array, Example, Feature, Format, Outputs, Prediction, Tokens, sigmoid, trimmed
from .metrics import LocalMetric, f1_score

MAX_QUESTION_TOKENS = 64
MAX_ANSWER_TOKENS = 64
"""Both as in the authors' SQuAD script."""
SPANS_PER_WINDOW = 25
NEARBY = 100
"""How many characters an answer may lie from its `answer_start`, if the passage has it more than once."""
THRESHOLD_SHARE, MIN_FOR_THRESHOLD, MAX_FOR_THRESHOLD = 0.05, 50, 2000
XLNET_HEADS = {"beam": "XLNetForQuestionAnswering", "simple": "XLNetForQuestionAnsweringSimple"}
_NOT_COUNTED = re.compile(r"\b(a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass
class Query(Example):
    question: str
    context: str
    id: str = ""
    starts: list[int] = field(default_factory=list)
    """Where each of its answers, the `labels`, begins. -1 for one that is not in the passage."""

    @property
    def inputs(self) -> dict[str, Any]:
        return {"id": self.id, "question": self.question, "context": self.context}

    @property
    def texts(self) -> list[str]:
        return [self.question, self.context]

    @property
    def sequences(self) -> list[Any]:
        return [(self.question, self.context)]


class Answer(Prediction, total=False):
    answer: str | None
    start: int | None
    end: int | None
    score: float | None
    no_answer_score: float | None


@dataclass(kw_only=True)
class AnsweringFormat(Format[Query, Answer]):
    """A long passage is read in windows that overlap by `doc_stride` tokens, so nothing of it is cut."""

    question_first: bool
    cls_token_id: int | None
    threshold: float | None
    """The doubt above which the answer is empty. None if every question has an answer."""
    max_answer_length: int = MAX_ANSWER_TOKENS
    example_class = Query

    def encode(self, examples: Sequence[Query]) -> list[list[Feature]]:
        longest = min(MAX_QUESTION_TOKENS, self.max_length // 4)
        questions = [self._shortened(example.question.strip(), longest) for example in examples]
        pairs = zip(questions, (example.context for example in examples), strict=True)
        encoded = self._tokens(pair if self.question_first else pair[::-1] for pair in pairs)
        return [
            list(self._windows(tokens, longest, is_cut=question != example.question.strip()))
            for example, question, tokens in zip(examples, questions, encoded, strict=True)
        ]

    def _shortened(self, question: str, longest: int) -> str:
        while len(tokens := self.tokenize([question], add_special_tokens=False)[0]) > longest:
            question = question[: min(tokens.offsets[longest][0], len(question) - 1)].rstrip()
        return question

    def _windows(self, tokens: Tokens, longest: int, is_cut: bool) -> Iterator[Feature]:
        """The question with each part of the passage. `p_mask` is 0 in the passage and at `<cls>`."""
        passage, others = self.passage(tokens), np.flatnonzero(tokens.sides != self.question_first)
        least_room = self.max_length - longest - len(tokens.at(-1))
        if least_room < 2:
            raise ValueError(f"max_length {self.max_length} leaves no room for a passage.")
        room, overlap = self.max_length - len(others), min(self.doc_stride, least_room // 2)
        for start in range(0, max(len(passage) - overlap, 1), room - overlap):
            window = tokens.take(others, passage[:: -1 if self.cuts_left else 1][start : start + room])
            cls_index = int(np.argmax(np.append((window.ids == self.cls_token_id) & (window.sides < 0), False)))
            p_mask = (window.sides != self.question_first) & (np.arange(len(window.ids)) != cls_index)
            yield self._feature(window, is_cut, cls_index=cls_index, p_mask=p_mask.astype(np.int64))

    def passage(self, tokens: Tokens) -> Array:
        return tokens.at(int(self.question_first))

    def candidates(
        self, example: Query, features: Sequence[Feature], outputs: Sequence[Outputs]
    ) -> tuple[list[Answer], float]:
        """The answers, best first, and the doubt that there is any: the lowest of all windows."""
        spans: dict[tuple[int, int], float] = {}
        doubts = []
        for window, output in zip(features, outputs, strict=True):
            search = self._beam_spans if "cls_logits" in output else self._independent_spans
            found = list(search(window, output))
            for first, last, log_prob in found:
                span = trimmed(example.context, window.tokens.offsets[first, 0], window.tokens.offsets[last, 1])
                spans[span] = max(log_prob, spans.get(span, -math.inf))
            if "cls_logits" in output:
                doubts.append(float(output["cls_logits"]))
            elif found:
                doubts.append(float(_log_probs(window, output)[:, window.inputs["cls_index"]].sum()) - found[0][2])
        answers = [
            Answer(answer=example.context[start:end], start=start, end=end, score=math.exp(log_prob))
            for (start, end), log_prob in sorted(spans.items(), key=lambda item: -item[1])
        ]
        return answers or [Answer(answer="", start=0, end=0, score=1.0)], min(doubts, default=0.0)

    def _independent_spans(self, window: Feature, output: Outputs) -> Iterator[tuple[int, int, float]]:
        """The best first and last tokens with their log-probability, best first."""
        if not len(passage := self.passage(window.tokens)):
            return
        (starts, ends), longest = _log_probs(window, output)[:, passage], self.max_answer_length
        ends_by_length = sliding_window_view(np.pad(ends, (0, longest - 1), constant_values=-np.inf), longest)
        scores = (starts[:, None] + ends_by_length).ravel()
        for index in np.argsort(-scores)[:SPANS_PER_WINDOW]:
            first, extra = divmod(int(index), longest)
            if np.isfinite(scores[index]):
                yield passage[first], passage[first + extra], float(scores[index])

    def _beam_spans(self, window: Feature, output: Outputs) -> Iterator[tuple[int, int, float]]:
        passage = set(self.passage(window.tokens).tolist())
        for beam, last in enumerate(output["end_top_index"].tolist()):
            start_beam = beam * len(output["start_top_index"]) // len(output["end_top_index"])
            first = int(output["start_top_index"][start_beam])
            if {first, last} <= passage and 0 <= last - first < self.max_answer_length:
                yield first, last, float(output["start_top_log_probs"][start_beam] + output["end_top_log_probs"][beam])

    def decode(self, example: Query, features: Sequence[Feature], outputs: Sequence[Outputs]) -> Answer:
        (best, *_), doubt = self.candidates(example, features, outputs)
        abstains = self.threshold is not None and doubt > self.threshold
        chosen = Answer(answer="", start=0, end=0, score=float(sigmoid(doubt))) if abstains else best
        return chosen | {"no_answer_score": doubt, "for_scoring": best["answer"]}

    def blank(self, example: Query) -> Answer | None:
        nothing = Answer(answer=None, start=None, end=None, score=None, no_answer_score=None)
        return None if all(map(str.strip, example.texts)) else nothing


def _log_probs(window: Feature, output: Outputs) -> Array:
    """[2, tokens] of each start and each end, among the passage's tokens and `<cls>`."""
    hidden = window.inputs["p_mask"]
    logits = np.where(hidden, -np.inf, np.stack([output["start_logits"], output["end_logits"]])[:, : len(hidden)])
    log_probs: Array = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return log_probs


def reads_question_first(config: Any, tokenizer: Any) -> bool:
    """The order that the model was trained with. The config's `question_first` states it.

    Without that field, our own XLNets read passage `<sep>` question `<sep>` `<cls>`, as its authors' did. Any other
    follows transformers' scripts, which put the question first if the tokenizer pads on the right.
    """
    if (stated := getattr(config, "question_first", None)) is not None:
        return bool(stated)
    is_ours = getattr(config, "finetuning", None) or getattr(config, "soft_answer_start", False)
    return bool(config.model_type != "xlnet" or (not is_ours and tokenizer.padding_side == "right"))


@dataclass(frozen=True)
class Answering(Task[Query]):
    may_abstain: bool = False
    """Whether a question may have no answer, as in SQuAD 2.0."""
    head, usual_task, options = "QuestionAnswering", "squad", ("doc_stride", "qa_head")
    usual_labels, shown, threshold_field = ("answers",), ("id", "question"), "no_answer_threshold"

    def format_for(self, config: Any, tokenizer: Any, **shared: Any) -> AnsweringFormat:
        threshold = float(getattr(config, self.threshold_field, None) or 0) if self.may_abstain else None
        shared |= {"question_first": reads_question_first(config, tokenizer), "cls_token_id": tokenizer.cls_token_id}
        return AnsweringFormat(**shared, threshold=threshold)

    def configure(self, config: Any, tokenizer: Any, trained: Any, options: Any) -> None:
        if config.model_type != "xlnet":
            if options.qa_head not in (None, "simple"):
                raise ValueError("--qa-head beam is for XLNet on question answering.")
            return
        saved = [name for name, head in XLNET_HEADS.items() if head in (config.architectures or ())]
        if (choice := options.qa_head or (saved or ["beam"])[0]) not in XLNET_HEADS:
            raise ValueError(f"--qa-head must be one of {list(XLNET_HEADS)}, not {choice!r}.")
        if not saved:
            config.soft_answer_start = True  # The true start would give away whether there is an answer.
        config.architectures = [XLNET_HEADS[choice]]
        config.question_first = trained is not None and reads_question_first(trained, tokenizer)

    def read(self, source: Source, labelled: bool, report: ReadReport, known: Collection[str] = ()) -> Iterator[Query]:
        """SQuAD's own JSON, or a table such as the Hub has of it."""
        if isinstance(source, File) and "data" in (source.document or ()):
            rows = _squad_rows(source, report)
        else:
            columns = {"question": ["question"], "context": ["context"]}
            rows = read_table(source, *self.wanted(columns, labelled, id=["id"]), report)
        for number, row in enumerate(rows):
            name, gold = row.text("id") if "id" in row.values else str(number), row.values.get("label")
            query = Query(row.text("question"), row.text("context"), name, place=row.place)
            if labelled:
                with expecting("SQuAD", row.place):
                    query.labels, query.starts = _located(gold, query.context, row.place, report)
            else:
                query.gold, query.record = gold, row.record
            yield query

    def tidy(self, examples: list[Query], report: ReadReport, for_training: bool) -> list[Query]:
        if not self.may_abstain:  # Version 1.1 is the answerable part of 2.0.
            examples = skipping(examples, report, "without an answer, which only squad_v2 uses", lambda q: not q.labels)
        if for_training:  # Scoring compares texts, and needs no offset.
            examples = skipping(examples, report, "whose answer is not in its passage", lambda q: q.starts[:1] == [-1])
        return examples

    def twin_texts(self, example: Query) -> list[str]:
        return [example.context]

    def content(self, example: Query) -> dict[str, Any]:
        return example.inputs | {"place": None, "answers": self.target(example, [])}

    def target(self, example: Query, ids: list[int]) -> dict[str, Any]:
        return {"text": example.labels, "answer_start": example.starts}

    def training_inputs(self, format: AnsweringFormat, example: Query, feature: Feature) -> dict[str, Any]:
        """The first answer's tokens. A window that does not hold all of it points at `<cls>`."""
        passage = format.passage(feature.tokens)
        if example.labels and (start := example.starts[0]) >= 0:
            start, stop = trimmed(example.context, start, start + len(example.labels[0]))
            starts, stops = feature.tokens.offsets[passage].T
            inside = passage[(stops > start) & (starts < stop)].tolist()
            if inside and starts[0] <= start and stops[-1] >= stop:
                return {"start_positions": inside[0], "end_positions": inside[-1], "is_impossible": 0.0}
        return dict.fromkeys(("start_positions", "end_positions"), feature.inputs["cls_index"]) | {"is_impossible": 1.0}

    def show_target(self, format: AnsweringFormat, example: Query, inputs: Mapping[str, Any], tokens: list[str]) -> str:
        answer = " ".join(tokens[inputs["start_positions"] : inputs["end_positions"] + 1])
        return "no answer in this window" if inputs["is_impossible"] else answer

    def for_metrics(self, format: Any, examples: Sequence[Query], predictions: Sequence[Any]) -> tuple[Any, Any]:
        """The answers and the references, as transformers' question-answering scripts give them."""
        predicted = [
            {"id": example.id, "prediction_text": row["answer"]}
            | ({"no_answer_probability": float(sigmoid(row["no_answer_score"]))} if self.may_abstain else {})
            for example, row in zip(examples, predictions, strict=True)
        ]
        return predicted, [{"id": example.id, "answers": example.target} for example in examples]

    def score(self, format: AnsweringFormat, examples: Sequence[Query], predictions: Sequence[Any]) -> dict[str, Any]:
        answers, doubts = ([row[name] for row in predictions] for name in ("for_scoring", "no_answer_score"))
        threshold = math.inf if format.threshold is None else format.threshold
        scores = squad_scores(answers, np.array(doubts), [example.labels for example in examples], threshold)
        if not self.may_abstain:
            return {name: scores[name] for name in ("exact", "f1")}
        # A sample without unanswerable questions has no search, but still needs a score to pick checkpoints by.
        scores.setdefault("best_f1", scores["f1"])
        return {name: value for name, value in scores.items() if name != "total"}

    def for_threshold(self, examples: list[Query], hold_out: HoldOut[Query]) -> tuple[list[Query], list[Query]]:
        kept, held = hold_out(min(THRESHOLD_SHARE, MAX_FOR_THRESHOLD / len(examples)))
        return (kept, held) if len(held) >= MIN_FOR_THRESHOLD else (examples, [])

    def best_threshold(self, format: AnsweringFormat, examples: Sequence[Query], predictions: Sequence[Any]) -> float:
        """The one with the best F1. Without any questions, it is the neutral 0."""
        return float(self.score(format, examples, predictions).get("best_f1_thresh", 0.0)) if examples else 0.0


def _squad_rows(file: File, report: ReadReport) -> Iterator[Row]:
    with expecting("SQuAD", file):
        for article in report.whole_characters(file.document, str(file))["data"]:
            for paragraph in article["paragraphs"]:
                for own in paragraph["qas"]:
                    place = f"{file}, question {own['id']}"
                    texts = {"question": as_text(own["question"], place).strip(), "context": paragraph["context"]}
                    yield Row(place, {"id": own["id"], **texts, "label": own.get("answers")}, {})


def _located(answers: Any, context: str, place: str, report: ReadReport) -> tuple[list[str], list[int]]:
    """The answers, and where they really start. One in the passage comes first, since training uses the first."""
    if answers is None or isinstance(answers, str):
        raise ValueError(f"{place} needs `answers` with `text` and `answer_start`, as JSON or Parquet can hold them.")
    if isinstance(answers, dict):
        texts, starts = (_as_several(answers[name]) for name in ("text", "answer_start"))
        if any(_offset(start, place) >= 0 for start in starts[len(texts) :]):
            raise ValueError(f"{place} has an answer_start without the answer's text.")
        stated = list(zip_longest(texts, starts))
    else:
        stated = [(answer["text"], answer["answer_start"]) for answer in answers]
    stated = [(as_text(text, f"{place}: an answer"), _offset(start, place)) for text, start in stated]
    found = sorted((_nearest(context, *answer) for answer in stated if answer[0].strip()), key=lambda a: a[1] < 0)
    if found and found[0][1] >= 0 and found[0] not in stated:
        report.note("repaired", "whose answer was found beside its answer_start", place)
    return [text for text, _ in found], [start for _, start in found]


def _as_several(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _offset(start: object, place: str) -> int:
    """-1 where there is none."""
    text = as_text(start, f"{place}: answer_start").strip()
    return int(text) if text.isdecimal() else -1


def _nearest(context: str, text: str, start: int) -> tuple[str, int]:
    if start >= 0 and context.startswith(text, start):
        return text, start
    starts = [match.start() for match in re.finditer(f"(?={re.escape(text.strip())})", context)]
    nearest = min(starts, key=lambda found: abs(found - start), default=-1)
    is_clear = len(starts) == 1 or (start >= 0 and abs(nearest - start) <= NEARBY)
    return text.strip(), nearest if is_clear else -1


class SquadMetric(LocalMetric):
    """Exact match and F1 in percent, as SQuAD 2.0's official script gives them; it also serves for 1.1.

    A prediction has `id`, `prediction_text` and `no_answer_probability`, which may be any score that rises with the
    chance of "no answer". Above `no_answer_threshold` it counts as empty. If some questions have no answer, the best
    threshold is searched for as well.
    """

    def _types(self) -> tuple[Any, Any]:
        text = Value("string")
        prediction = {"id": text, "prediction_text": text, "no_answer_probability": Value("float64")}
        return prediction, {"id": text, "answers": {"text": List(text), "answer_start": List(Value("int32"))}}

    def add_batch(self, *, predictions: Any = None, references: Any = None, **others: Any) -> None:
        """`no_answer_probability` may be left out, as in SQuAD 1.1's format.

        Args:
            predictions: Each with `id` and `prediction_text`.
            references: Each with `id` and `answers`.
            others: Passed on to `evaluate.Metric`.
        """
        complete = [{"no_answer_probability": 0.0, **prediction} for prediction in predictions]
        super().add_batch(predictions=complete, references=references, **others)

    def _compute(self, predictions: Any, references: Any, no_answer_threshold: float = 1.0) -> dict[str, float]:
        by_id = {prediction["id"]: prediction for prediction in predictions}
        ordered = [by_id[reference["id"]] for reference in references]
        answers, doubts = ([row[name] for row in ordered] for name in ("prediction_text", "no_answer_probability"))
        golds = [reference["answers"]["text"] for reference in references]
        return squad_scores(answers, np.array(doubts), golds, no_answer_threshold)


def squad_scores(answers: list[str], doubt: Array, golds: list[list[str]], threshold: float) -> dict[str, float]:
    answerable, answered = np.array(list(map(bool, golds))), np.array(list(map(_answer_scores, answers, golds)))
    final = np.where((doubt > threshold)[:, None], ~answerable[:, None], answered)
    scores: dict[str, float] = {}
    for prefix, chosen in (("", answerable | True), ("HasAns_", answerable), ("NoAns_", ~answerable)):
        if chosen.any():
            exact, f1 = (100 * final[chosen].mean(axis=0)).tolist()
            scores |= {f"{prefix}exact": exact, f"{prefix}f1": f1, f"{prefix}total": int(chosen.sum())}
    for name, column in zip(("exact", "f1"), answered.T, strict=True) if not answerable.all() else ():
        scores[f"best_{name}"], scores[f"best_{name}_thresh"] = _best_threshold(column, answerable, doubt)
    return scores


def _words(answer: str) -> list[str]:
    return _NOT_COUNTED.sub(" ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _answer_scores(prediction: str, golds: Sequence[str]) -> tuple[float, float]:
    """The best exact match and F1 of a prediction against any gold answer."""
    predicted, choices = _words(prediction), [words for words in map(_words, golds) if words]
    if not choices:
        return (float(not predicted),) * 2
    f1 = max(f1_score((Counter(predicted) & Counter(own)).total(), len(predicted), len(own)) for own in choices)
    return float(predicted in choices), f1


def _best_threshold(answered: Array, answerable: Array, doubt: Array) -> tuple[float, float]:
    """Begin by answering nothing, and answer ever more doubtful questions. Equally doubtful ones go together."""
    levels, level_of = np.unique(doubt, return_inverse=True)
    gains = np.bincount(level_of, weights=answered - ~answerable)
    totals = (~answerable).sum() + np.concatenate([[0], gains.cumsum()])
    # Halfway to the next level, so that rounding on another machine moves no question across.
    thresholds = np.concatenate([[levels[0] - 1], (levels[:-1] + levels[1:]) / 2, [levels[-1] + 1]])
    best = int(totals.argmax())
    return float(100 * totals[best] / len(doubt)), float(thresholds[best])
