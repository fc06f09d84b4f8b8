"""Taking validation examples out of the training data."""

import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from ..reading.findings import Example
from ..reading.labels import labels_of
from .catalogue import Task

DEFAULT_SHARE = 0.1
MIN_EXAMPLES = 20
"""Fewer are split only on request."""
THRESHOLD_SHARE, MIN_FOR_THRESHOLD, MAX_FOR_THRESHOLD = 0.05, 50, 2000
LABELS_SHARE, MIN_FOR_LABELS = 0.1, 5


def hold_out(
    task: Task, examples: Sequence[Example], share: float, is_new_format: bool = True
) -> tuple[list[Example], list[Example]]:
    """The examples to train on and those to hold out, each in the file's order, and the same for any seed.

    Each class gives its share, and keeps at least one example. Examples with the same text or passage stay together,
    also if their spaces, letter case or Unicode forms differ. A run that began in format 1 or 2 compared texts exactly,
    and split them if there was no other way. It must go on with that split.
    """
    if not 0 <= share < 1:
        raise ValueError(f"--validation-split must be at least 0 and below 1, not {share}.")

    def text_of(index: int) -> str:
        texts = [examples[index].get(field) for field in ("text", "text_pair", "words", "context")]
        return str([_normalised(text) for text in texts if text is not None] if is_new_format else texts)

    classes = _rarest_classes(task, examples)
    held = _drawn(classes, text_of, share) or (set() if is_new_format else _drawn(classes, int, share))
    return [row for index, row in enumerate(examples) if index not in held], [examples[i] for i in sorted(held)]


def hold_out_for_threshold(task: Task, examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and those to tune a threshold on: multi-label's, or SQuAD 2.0's if there are enough.

    A threshold that was tuned on the validation data would flatter the score on it.
    """
    if task.kind == "multi-label":
        kept, held = hold_out(task, examples, min(LABELS_SHARE, MAX_FOR_THRESHOLD / len(examples)))
        if sum(bool(row["label"]) for row in held) < MIN_FOR_LABELS:
            raise ValueError(
                f"--tune-threshold holds out {LABELS_SHARE:.0%} of the training data, and needs {MIN_FOR_LABELS} rows "
                "with a label among them. There are too few different texts for that."
            )
        return kept, held
    kept, held = hold_out(task, examples, min(THRESHOLD_SHARE, MAX_FOR_THRESHOLD / len(examples)))
    return (kept, held) if len(held) >= MIN_FOR_THRESHOLD else (examples, [])


def _normalised(text: str | list[str]) -> str:
    joined = text if isinstance(text, str) else " ".join(text)
    return "".join(unicodedata.normalize("NFKC", joined).casefold().split())


def _rarest_classes(task: Task, examples: Sequence[Example]) -> list[str]:
    if not task.has_classes:
        return [""] * len(examples)
    labels = [labels_of(task, example) for example in examples]
    counts = Counter(label for own in labels for label in own)
    return [min(own, key=counts.__getitem__, default="") for own in labels]


def _drawn(classes: Sequence[str], group_of: Callable[[int], Hashable], share: float) -> set[int]:
    """Go through the groups class by class, in a random order, and take one whenever the share calls for it."""
    groups = defaultdict(list)
    for index in range(len(classes)):
        groups[group_of(index)].append(index)
    draw = random.Random(0)
    held: set[int] = set()
    seen, previous = 0, None
    for group in sorted(groups.values(), key=lambda group: (classes[group[0]], draw.random())):
        seen += len(group)
        if classes[group[0]] == previous and share * seen - len(held) >= len(group) / 2:
            held.update(group)
        previous = classes[group[0]]
    return held
