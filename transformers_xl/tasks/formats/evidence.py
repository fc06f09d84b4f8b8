"""Which passage of a long document decided a prediction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...reading.findings import Example
from ...reading.readers import TEXT_FIELDS
from .base import Outputs, trimmed

EVIDENCE_FIELDS = ("start", "end", "text")


class Segments:
    """One document's segments. `encoding` is the tokenizer's, and `output` the model's for that document."""

    def __init__(self, example: Example, encoding: Any, output: Outputs) -> None:
        self.example, self.offsets, self.sides = example, encoding.offsets, encoding.sequence_ids
        lengths = output.get("segment_lengths", np.array([max(len(encoding), 1)]))  # A short text is read whole.
        self.logits = output.get("segment_logits", output["logits"][None])[lengths > 0]
        self.lengths: NDArray[Any] = lengths[lengths > 0]

    def for_class(self, index: int) -> dict[str, Any]:
        """The segment whose logit became the class's."""
        return self._passage(int(self.logits[:, index].argmax()))

    def for_mean(self) -> dict[str, Any]:
        """The segment without which the mean by length would change the most."""
        values, total = self.logits[:, 0], self.lengths.sum()
        changes = np.abs(values - values @ self.lengths / total) * self.lengths / np.maximum(total - self.lengths, 1)
        return self._passage(int(changes.argmax()))

    def _passage(self, segment: int) -> dict[str, Any]:
        """A segment that holds the end of one text and the start of the other counts for the one it has more of."""
        stop = int(self.lengths[: segment + 1].sum())
        tokens = range(stop - int(self.lengths[segment]), min(stop, len(self.sides)))
        by_side = [[token for token in tokens if self.sides[token] == side] for side in range(len(TEXT_FIELDS))]
        own: Sequence[int] = max(by_side, key=len)
        if not own and segment:  # It has only a closing token, which saw the segment before it in the memory.
            return self._passage(segment - 1)
        field = TEXT_FIELDS[self.sides[own[0]] if own else 0]
        text = self.example[field]
        start, end = trimmed(text, self.offsets[own[0]][0], self.offsets[own[-1]][1]) if own else (0, 0)
        found = {"start": start, "end": end, "text": text[start:end]}
        return found | ({"field": field} if "text_pair" in self.example else {})
