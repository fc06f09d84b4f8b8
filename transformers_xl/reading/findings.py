"""What a reader found in a file, so that it can be shown to the user."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

Example = dict[str, Any]
"""By kind of task: `text`, perhaps `text_pair`, and `label`; `text`, `question`, `options` and `label`; `words` and
`tags`; or `id`, `question`, `context` and `answers`. Its `place` names the file and row for messages. One that is read
for prediction has no labels, but the `record` with all the columns of its row. A reader of another layout puts what may
be its labels into `gold`, or CoNLL's into `tag_columns`."""
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass
class Reading:
    source: str = ""
    examples: list[Example] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)
    """The column that each field was read from."""
    classes: Sequence[str] = ()
    """The names of the class ids, if the file stores them."""
    types: dict[str, Any] = field(default_factory=dict)
    """The Arrow type of each column, if the file stores them."""
    dialect: str | None = None
    """That of a CSV or TSV file."""
    has_header: bool = True
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    first_places: dict[tuple[str, str], str] = field(default_factory=dict)

    def note(self, action: str, what: str, place: str) -> None:
        """Count something that was `skipped`, `mended` or `kept`."""
        self.counts[action, what] += 1
        self.first_places.setdefault((action, what), place)

    def total(self, action: str) -> int:
        return sum(count for (own, _), count in self.counts.items() if own == action)

    def notes(self) -> list[tuple[str, str]]:
        """Each action with its count, its reason and the first place."""
        return [
            (action, f"{count:,} {what} (first: {self.first_places[action, what]})")
            for (action, what), count in self.counts.items()
        ]

    def whole_characters(self, value: object, place: str) -> Any:
        """JSON can spell half of an emoji, which no tokenizer takes. One mark replaces it, so that offsets hold."""
        if isinstance(value, dict):
            return {key: self.whole_characters(item, place) for key, item in value.items()}
        if isinstance(value, list):
            return [self.whole_characters(item, place) for item in value]
        if isinstance(value, str) and _HALF_CHARACTER.search(value):
            self.note("mended", "with half a character, which became \ufffd", place)
            return _HALF_CHARACTER.sub("\ufffd", value)
        return value
