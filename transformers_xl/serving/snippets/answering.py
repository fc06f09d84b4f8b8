"""The part of a passage of any length that answers a question."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .base import Arrays, ExportedModel, log_softmax
from .texts import as_arrays, take


class Predictor(ExportedModel):
    def predict(self, question: str, context: str) -> dict[str, Any]:
        if not (question.strip() and context.strip()):
            raise ValueError("The question or the passage is empty.")
        found, doubts, asked = [], [], question.strip()
        longest = self.settings["max_question_length"]
        while len(alone := self.tokenizer.encode(asked, add_special_tokens=False)) > longest:
            asked = asked[: min(alone.offsets[longest][0], len(asked) - 1)].rstrip()
        for window in self.windows(asked, context):
            outputs = self.run(window)
            spans = [
                (log_prob, *window["offsets"][[first, last], [0, 1]].tolist())
                for log_prob, first, last in self.candidates(window, outputs)
                if window["in_passage"][[first, last]].all() and 0 <= last - first < self.settings["max_answer_length"]
            ]
            found += spans
            if "cls_logits" in outputs:
                doubts.append(float(outputs["cls_logits"]))
            elif spans:
                doubts.append(float(log_probs(window, outputs)[:, window["cls_index"]].sum() - max(spans)[0]))
        doubt, threshold = min(doubts, default=0.0), self.settings["threshold"]
        best: Any = max(found, default=(0.0, 0, 0))
        log_prob, start, end = best
        if threshold is not None and doubt > threshold:
            log_prob, start, end = -np.logaddexp(0, -doubt), 0, 0
        answer, start = context[start:end].strip(), end - len(context[start:end].lstrip())
        prediction = {"answer": answer, "start": start, "end": start + len(answer), "score": float(np.exp(log_prob))}
        return prediction | {"no_answer_score": doubt, "truncated": asked != question.strip()}

    def windows(self, question: str, context: str) -> Iterator[Arrays]:
        """The question with each part of the passage. The parts overlap."""
        settings, side = self.settings, int(self.settings["question_first"])
        tokens = as_arrays(self.tokenizer.encode(*((question, context) if side else (context, question))))
        passage, others = np.flatnonzero(tokens["side"] == side), np.flatnonzero(tokens["side"] != side)
        passage = passage[::-1] if settings["truncation_side"] == "left" else passage
        room, overlap = settings["max_length"] - len(others), settings["doc_stride"]
        for start in range(0, max(len(passage) - overlap, 1), room - overlap):
            window = take(tokens, others, passage[start : start + room])
            cls_index = np.argmax((window["input_ids"] == settings["cls_token_id"]) & (window["side"] < 0))
            p_mask = (window["side"] != side) & (np.arange(len(window["side"])) != cls_index)
            window |= {"cls_index": np.int64(cls_index), "p_mask": p_mask.astype(np.int64)}
            yield window | {"in_passage": window["side"] == side}

    def candidates(self, window: Arrays, outputs: Arrays) -> Iterator[tuple[float, int, int]]:
        """Log-probability, first token and last token: the head's own beams, or else the best end for each start."""
        if "cls_logits" in outputs:
            for beam, last in enumerate(outputs["end_top_index"]):
                start = beam * len(outputs["start_top_index"]) // len(outputs["end_top_index"])
                log_prob = outputs["start_top_log_probs"][start] + outputs["end_top_log_probs"][beam]
                yield log_prob, outputs["start_top_index"][start], last
            return
        starts, ends = (np.where(window["in_passage"], row, -np.inf) for row in log_probs(window, outputs))
        for first in range(len(starts)):
            last = first + int(ends[first : first + self.settings["max_answer_length"]].argmax())
            yield starts[first] + ends[last], first, last


def log_probs(window: Arrays, outputs: Arrays) -> Any:
    """[2, tokens] of each start and each end, among the passage's tokens and <cls>."""
    return log_softmax(np.where(window["p_mask"], -np.inf, [outputs["start_logits"], outputs["end_logits"]]))
