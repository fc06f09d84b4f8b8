"""The one check of whether held-out data was trained on. It goes by content, whatever the file's name or format."""

import unicodedata
from collections import Counter
from collections.abc import Iterable


def normalised(text: str) -> str:
    """Equal for texts that differ only in spaces, letter case or Unicode forms."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


class Overlap:
    """The rows of held-out data that the training data has too. RAM grows only with the held-out data."""

    def __init__(self, training: Iterable[str | bytes], held_out: Iterable[str | bytes]) -> None:
        self._held_out = Counter(map(_key, held_out))
        self._training = Counter(filter(self._held_out.__contains__, map(_key, training)))

    @property
    def rows(self) -> int:
        return sum(self._held_out[key] for key in self._training)

    def refuse_copy(self, name: str, role: str) -> None:
        """Refuse a copy of the training data, or of a part of it.

        Where rows repeat a lot, as in a log, even a fresh sample may have no new row. That is only counted.
        """
        are_rare = 2 * list(self._training.values()).count(1) > len(self._training)
        if self.rows == self._held_out.total() and (are_rare or self._training == self._held_out):
            raise ValueError(
                f"{name} is both training and {role} data: the training data has all of its rows. Hold a part of the "
                "data out. To score the training data itself, use `evaluate`."
            )


def _key(row: str | bytes) -> int:
    return hash(normalised(row) if isinstance(row, str) else row)
