"""Classes or a number for a text, or for a pair of texts."""

from typing import Any

from .base import ExportedModel
from .labels import decide
from .texts import as_arrays
from .truncation import truncated


class Predictor(ExportedModel):
    def predict(self, text: str, text_pair: str | None = None) -> dict[str, Any]:
        if self.settings["original_pairs"] and not (text_pair or "").strip():
            text_pair = None
        tokens = as_arrays(self.tokenizer.encode(text, text_pair))
        if not (text + (text_pair or "")).strip() or not len(tokens["side"]):
            raise ValueError("The text is empty.")
        kept = truncated(tokens, self.settings)
        prediction = decide(self.run(kept)["logits"], self.settings)
        return prediction | {"truncated": len(kept["side"]) < len(tokens["side"])}
