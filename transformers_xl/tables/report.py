"""What a reader found in a table, so that it can be shown to the user."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Action = Literal["skipped", "repaired", "kept"]
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass
class ReadReport:
    source: str = ""
    columns: dict[str, str] = field(default_factory=dict)
    """The column that each field was read from."""
    classes: Sequence[str] = ()
    """The names of the class ids in the field `label`, if the table stores them."""
    dialect: str | None = None
    """That of a CSV or TSV file."""
    may_have_header: bool = False
    """Whether the first row was taken for data only because no column was asked for by its name."""
    counts: Counter[tuple[Action, str]] = field(default_factory=Counter)
    first_places: dict[tuple[Action, str], str] = field(default_factory=dict)

    def note(self, action: Action, what: str, place: str) -> None:
        self.counts[action, what] += 1
        self.first_places.setdefault((action, what), place)

    def total(self, action: Action) -> int:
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
        if isinstance(value, list) and not (value and type(value[0]) is int):  # Rows of token ids are long.
            return [self.whole_characters(item, place) for item in value]
        if isinstance(value, str) and _HALF_CHARACTER.search(value):
            self.note("repaired", "with half a character, which became \ufffd", place)
            return _HALF_CHARACTER.sub("\ufffd", value)
        return value
