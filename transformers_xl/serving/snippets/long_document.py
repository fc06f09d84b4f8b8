"""Classes or a number for a text of any length, which is read in segments with memory."""

from typing import Any

import numpy as np

from .base import Arrays, ExportedModel
from .labels import decide
from .texts import as_arrays, take


class Predictor(ExportedModel):
    def predict(self, text: str, text_pair: str | None = None) -> dict[str, Any]:
        texts = {"text": text} | ({} if text_pair is None else {"text_pair": text_pair})
        if self.settings["original_pairs"] and not (text_pair or "").strip():
            text_pair = None
        tokens = as_arrays(self.tokenizer.encode(text, text_pair))
        if not (text + (text_pair or "")).strip() or not len(tokens["side"]):
            raise ValueError("The text is empty.")
        # XLNet's last two tokens, <sep> and <cls>, close every segment.
        body, closing = np.split(np.arange(len(tokens["side"])), [len(tokens["side"]) - self.settings["closing_len"]])
        step = self.settings["max_length"] - len(closing)
        segments = np.split(body, range(step, len(body), step))
        outputs, by_segment = None, []
        for segment in segments:
            outputs = self.run(take(tokens, segment, closing), outputs)
            by_segment.append(outputs["logits"])
        passages = [passage(tokens, segments[max(index - 1, 0) : index + 1], texts) for index in range(len(segments))]
        return self.pooled(np.array(by_segment), np.array([max(len(part), 1) for part in segments]), passages)

    def pooled(self, by_segment: Any, lengths: Any, passages: list[Arrays]) -> dict[str, Any]:
        """A class gets its highest logit in any segment, and a number the mean. `evidence` is the deciding segment."""
        if self.settings["kind"] == "regression":
            logits = np.average(by_segment, axis=0, weights=lengths)
            deciding = abs(by_segment - logits)[:, 0] * lengths / np.maximum(lengths.sum() - lengths, 1)
        else:
            logits = by_segment.max(axis=0)
            deciding = by_segment[:, logits.argmax()]
        prediction = decide(logits, self.settings)
        prediction.update(truncated=False, evidence=passages[deciding.argmax()])
        if self.settings["kind"] == "multi-label":
            best = dict(zip(self.settings["labels"], by_segment.argmax(axis=0), strict=True))
            prediction["evidence_by_label"] = [{"label": name, **passages[best[name]]} for name in prediction["labels"]]
        return prediction


def passage(tokens: Arrays, segments: list[Any], texts: dict[str, str]) -> Arrays:
    """Where the last of these segments lies in the text. One with only a special token stands for the one before."""
    own = next((part for part in reversed(segments) if (tokens["side"][part] >= 0).any()), segments[0])
    sides = tokens["side"][own]
    side = int((sides == 1).sum() > (sides == 0).sum())
    offsets, (field, text) = tokens["offsets"][own[sides == side]].tolist(), list(texts.items())[side]
    start, end = (offsets[0][0], offsets[-1][1]) if offsets else (0, 0)
    found, start = text[start:end].strip(), end - len(text[start:end].lstrip())
    return {"start": start, "end": start + len(found), "text": found} | ({"field": field} if len(texts) > 1 else {})
