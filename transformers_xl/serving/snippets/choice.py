"""The best of some options, for a question about a passage."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .base import ExportedModel, log_softmax
from .texts import as_arrays
from .truncation import truncated


class Predictor(ExportedModel):
    def predict(self, text: str, question: str, options: Sequence[str]) -> dict[str, Any]:
        """Each option goes into the question's gap, `_`, or else after the question."""
        logits, is_cut = [], False
        for option in options:
            filled = question.replace("_", option) if "_" in question else f"{question} {option}"
            is_blank = self.settings["original_pairs"] and not filled.strip()
            tokens = as_arrays(self.tokenizer.encode(text, None if is_blank else filled))
            kept = truncated(tokens, self.settings)
            logits.append(self.run({name: array[None] for name, array in kept.items()})["logits"][0])
            is_cut |= len(kept["side"]) < len(tokens["side"])
        letters, best = [chr(ord("A") + index) for index in range(len(options))], int(np.argmax(logits))
        scores = dict(zip(letters, np.exp(log_softmax(np.array(logits))).tolist(), strict=True))
        prediction = {"label": letters[best], "option": options[best], "score": scores[letters[best]]}
        return prediction | {"scores": scores, "truncated": is_cut}
