"""Where a corpus comes from: a text or JSON Lines file, compressed or not, or a data set on the Hub."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import datasets

from ..reading.files import format_of, json_records, open_text

MAX_PIECE = 2**16
"""A longer line, such as all of text8, is read in pieces."""


@dataclass(frozen=True)
class TextSource:
    """A local file or, if `split` is set, that split of the Hub data set `location`."""

    location: str
    text_column: str = "text"
    split: str | None = None
    config_name: str | None = None

    def __str__(self) -> str:
        return self.location if self.split is None else f"{self.location} ({self.split})"

    def identity(self) -> str:
        """Changes whenever the text may have."""
        if self.split is not None and not Path(self.location).exists():
            return repr(self)
        location, digest = Path(self.location), hashlib.sha256()
        for path in sorted(filter(Path.is_file, location.rglob("*"))) if self.split else [location]:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return repr((digest.hexdigest(), format_of(location), self.text_column, self.split, self.config_name))

    def pieces(self, any_bytes: bool = False) -> Iterator[tuple[str, bool]]:
        """The text a line at a time, without line ends. The flag is false where a long line goes on."""
        path = Path(self.location)
        if self.split is not None or format_of(path) in (".jsonl", ".json", ".ndjson"):
            for text in self._records():
                yield from ((line, True) for line in text.replace("\r\n", "\n").removesuffix("\n").split("\n"))
            return
        with open_text(path, errors="surrogateescape" if any_bytes else "strict") as file:
            pending = file.readline(MAX_PIECE)
            while pending:
                following = file.readline(MAX_PIECE)
                if pending.endswith("\n") or not following:
                    yield pending.removesuffix("\n"), True
                    pending = following
                else:  # Cut before a space, so that no word is split.
                    cut = pending.rfind(" ") if " " in pending[1:] else len(pending)
                    yield pending[:cut], False
                    pending = pending[cut:] + following

    def lines(self, any_bytes: bool = False) -> Iterator[str]:
        return (text for text, _ in self.pieces(any_bytes))

    def _records(self) -> Iterator[str]:
        if self.split is None:
            records = json_records(Path(self.location))
        else:
            records = enumerate(datasets.load_dataset(self.location, self.config_name, split=self.split), start=1)
        for number, record in records:
            by_name = {name.casefold(): value for name, value in record.items()}
            text = record.get(self.text_column, by_name.get(self.text_column.casefold()))
            if not isinstance(text, str):
                raise ValueError(
                    f"{self}, row {number} has no text in a field {self.text_column!r}. Its fields are {list(record)}; "
                    "name one with --text-column."
                )
            yield text
