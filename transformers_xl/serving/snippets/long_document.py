"""Classes or a number for a text of any length, which is read in segments with memory."""

from typing import Any

import numpy as np

from .base import ExportedModel
from .labels import decide
from .texts import as_arrays, take


class Predictor(ExportedModel):
    def predict(self, text: str, text_pair: str | None = None) -> dict[str, Any]:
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
        if self.settings["kind"] == "regression":
            logits = np.average(by_segment, axis=0, weights=[max(len(segment), 1) for segment in segments])
        else:
            logits = np.max(by_segment, axis=0)
        return decide(logits, self.settings) | {"truncated": False}
