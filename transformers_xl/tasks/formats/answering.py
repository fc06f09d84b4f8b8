"""Extractive question answering: sliding windows, answers aligned by character, and decoding for both heads."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ...reading.findings import Example
from ..metrics import SquadMetric
from .base import Feature, Outputs, Prediction, TaskFormat, sigmoid, trimmed

MAX_QUESTION_TOKENS = 64
MAX_ANSWER_TOKENS = 64
"""Both as in the authors' SQuAD script."""
SPANS_PER_WINDOW = 25


@dataclass
class AnsweringFormat(TaskFormat):
    """A long passage is read in windows that overlap by `doc_stride` tokens, so nothing of it is cut."""

    max_answer_length: int = MAX_ANSWER_TOKENS
    auto_class = transformers.AutoModelForQuestionAnswering

    @property
    def threshold(self) -> float:
        """The doubt above which the answer is empty. Fine-tuning on SQuAD 2.0 stores the best one in the config."""
        stored = getattr(self.model.config, "no_answer_threshold", None)
        return math.inf if self.task.name == "squad" else 0.0 if stored is None else float(stored)

    def encode(self, examples: Sequence[Example]) -> list[list[Feature]]:
        longest = min(MAX_QUESTION_TOKENS, self.max_length // 4)
        room = self.max_length - longest - self.tokenizer.num_special_tokens_to_add(pair=True)
        if room < 2:
            raise ValueError(f"max_length {self.max_length} leaves no room for a passage.")
        questions = [example["question"].strip() for example in examples]
        shortened = [self._shortened(question, longest) for question in questions]
        passages = [example["context"] for example in examples]
        passage_side = int(reads_question_first(self.model.config, self.tokenizer))
        features, encoded = self._tokenize(
            *((shortened, passages) if passage_side else (passages, shortened)),
            truncation="only_second" if passage_side else "only_first",
            stride=min(self.doc_stride, room // 2),
            return_overflowing_tokens=True,
        )
        windows: list[list[Feature]] = [[] for _ in examples]
        for feature, row, index in zip(features, encoded.encodings, encoded["overflow_to_sample_mapping"], strict=True):
            feature |= _window(row, passage_side, self.tokenizer.cls_token_id)
            feature["cut"] = shortened[index] != questions[index]
            windows[index].append(feature | (_gold(feature, examples[index]) if "answers" in examples[index] else {}))
        return windows

    def _shortened(self, question: str, longest: int) -> str:
        while len((tokens := self.tokenizer(question, add_special_tokens=False, verbose=False)).input_ids) > longest:
            question = question[: min(tokens.encodings[0].offsets[longest][0], len(question) - 1)].rstrip()
        return question

    def candidates(
        self, example: Example, features: Sequence[Feature], outputs: Sequence[Outputs]
    ) -> tuple[list[dict[str, Any]], float]:
        """The answers, best first, and the doubt that there is any: the lowest of all windows."""
        spans: dict[tuple[int, int], float] = {}
        doubts = []
        for feature, output in zip(features, outputs, strict=True):
            search = _beam_spans if "cls_logits" in output else _independent_spans
            found = list(search(feature, output, self.max_answer_length))
            for first, last, log_prob in found:
                span = trimmed(example["context"], feature["starts"][first], feature["stops"][last])
                spans[span] = max(log_prob, spans.get(span, -math.inf))
            if "cls_logits" in output:
                doubts.append(float(output["cls_logits"]))
            elif found:
                starts, ends = _log_probs(feature, output)
                doubts.append(float(starts[feature["cls_index"]] + ends[feature["cls_index"]]) - found[0][2])
        answers = [
            {"answer": example["context"][start:end], "start": start, "end": end, "score": math.exp(log_prob)}
            for (start, end), log_prob in sorted(spans.items(), key=lambda item: -item[1])
        ]
        return answers or [no_answer(1.0)], min(doubts, default=0.0)

    def decode(self, example: Example, features: Sequence[Feature], outputs: Sequence[Outputs]) -> Prediction:
        (best, *_), doubt = self.candidates(example, features, outputs)
        chosen = no_answer(float(sigmoid(doubt))) if doubt > self.threshold else best
        return {**chosen, "best_span": best["answer"], "no_answer_score": doubt}

    def blank(self, example: Example) -> Prediction | None:
        has_both = example["question"].strip() and example["context"].strip()
        return None if has_both else dict.fromkeys(["answer", "start", "end", "score", "no_answer_score"])

    def show(self, feature: Feature) -> tuple[list[str], str]:
        tokens = self._tokens(feature["input_ids"])
        answer = " ".join(tokens[feature["start_positions"] : feature["end_positions"] + 1])
        return tokens, "no answer in this window" if feature["is_impossible"] else answer

    def for_metrics(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]) -> tuple[Any, Any]:
        """The answers and the references, as transformers' question-answering scripts give them."""
        predicted = [
            {"id": example["id"], "prediction_text": row["answer"]}
            | ({} if self.task.name == "squad" else {"no_answer_probability": float(sigmoid(row["no_answer_score"]))})
            for example, row in zip(examples, predictions, strict=True)
        ]
        return predicted, [{"id": example["id"], "answers": example["answers"]} for example in examples]

    def score(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, object]]) -> dict[str, float]:
        predicted = [
            {"id": str(index), "prediction_text": row["best_span"], "no_answer_probability": row["no_answer_score"]}
            for index, row in enumerate(predictions)
        ]
        references = [{"id": str(index), "answers": example["answers"]} for index, example in enumerate(examples)]
        scores = SquadMetric().compute(predictions=predicted, references=references, no_answer_threshold=self.threshold)
        if self.task.name == "squad":
            return {name: scores[name] for name in ("exact", "f1")}
        # A sample without unanswerable questions has no search, but still needs a score to pick checkpoints by.
        scores.setdefault("best_f1", scores["f1"])
        return {name: value for name, value in scores.items() if name != "total"}


def reads_question_first(config: Any, tokenizer: Any) -> bool:
    """The order that the model was trained with. The config's `question_first` states it.

    Without that field, our own XLNets read passage `<sep>` question `<sep>` `<cls>`, as its authors' did. Any other
    follows transformers' scripts, which put the question first if the tokenizer pads on the right.
    """
    if (stated := getattr(config, "question_first", None)) is not None:
        return bool(stated)
    is_ours = getattr(config, "finetuning", None) or getattr(config, "soft_answer_start", False)
    return bool(config.model_type != "xlnet" or (not is_ours and tokenizer.padding_side == "right"))


def no_answer(score: float) -> dict[str, Any]:
    return {"answer": "", "start": 0, "end": 0, "score": score}


def _window(row: Any, passage_side: int, cls_token_id: int | None) -> Feature:
    """Where `<cls>` and the passage are. `starts` and `stops` are each token's characters, or -1 outside it."""
    sides = row.sequence_ids
    cls_index = next((i for i, id_ in enumerate(row.ids) if id_ == cls_token_id and sides[i] is None), 0)
    spans = [span if side == passage_side else (-1, -1) for span, side in zip(row.offsets, sides, strict=True)]
    return {
        "cls_index": cls_index,
        "p_mask": [int(side != passage_side and index != cls_index) for index, side in enumerate(sides)],
        "starts": [start for start, _ in spans],
        "stops": [stop for _, stop in spans],
    }


def _gold(window: Feature, example: Example) -> Feature:
    """The first answer's tokens. A window that does not hold all of it points at `<cls>`."""
    unanswerable = {"start_positions": window["cls_index"], "end_positions": window["cls_index"], "is_impossible": 1.0}
    if not example["answers"]["text"] or example["answers"]["answer_start"][0] < 0:
        return unanswerable
    text, start = example["answers"]["text"][0], example["answers"]["answer_start"][0]
    start, stop = trimmed(example["context"], start, start + len(text))
    starts, stops = np.array(window["starts"]), np.array(window["stops"])
    inside, passage = np.flatnonzero((stops > start) & (starts < stop)), np.flatnonzero(starts >= 0)
    if not len(inside) or starts[passage[0]] > start or stops[passage[-1]] < stop:
        return unanswerable
    return {"start_positions": int(inside[0]), "end_positions": int(inside[-1]), "is_impossible": 0.0}


def _log_probs(window: Feature, output: Outputs) -> tuple[NDArray[Any], NDArray[Any]]:
    """Of each start and each end, among the passage's tokens and `<cls>`."""
    allowed = np.array(window["p_mask"]) == 0
    start, end = (np.where(allowed, output[name][: len(allowed)], -np.inf) for name in ("start_logits", "end_logits"))
    return start - np.logaddexp.reduce(start), end - np.logaddexp.reduce(end)


def _independent_spans(window: Feature, output: Outputs, longest: int) -> Iterator[tuple[int, int, float]]:
    """The best first and last tokens with their log-probability, best first."""
    passage = np.flatnonzero(np.array(window["starts"]) >= 0)
    if not len(passage):
        return
    starts, ends = (log_probs[passage] for log_probs in _log_probs(window, output))
    ends_by_length = sliding_window_view(np.pad(ends, (0, longest - 1), constant_values=-np.inf), longest)
    scores = (starts[:, None] + ends_by_length).ravel()
    for index in np.argsort(-scores)[:SPANS_PER_WINDOW]:
        first, extra = divmod(int(index), longest)
        if np.isfinite(scores[index]):
            yield int(passage[first]), int(passage[first + extra]), float(scores[index])


def _beam_spans(window: Feature, output: Outputs, longest: int) -> Iterator[tuple[int, int, float]]:
    def in_passage(token: int) -> bool:
        return bool(token < len(window["starts"]) and window["starts"][token] >= 0)

    ends_per_start = len(output["end_top_index"]) // len(output["start_top_index"])
    for beam, last in enumerate(output["end_top_index"].tolist()):
        start_beam = beam // ends_per_start
        first = int(output["start_top_index"][start_beam])
        if in_passage(first) and in_passage(last) and 0 <= last - first < longest:
            yield first, last, float(output["start_top_log_probs"][start_beam] + output["end_top_log_probs"][beam])
