"""Taking validation examples out of the training data."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from ..reading.findings import Example
from ..reading.labels import labels_of
from .catalogue import Task

DEFAULT_SHARE = 0.1
MIN_EXAMPLES = 20
"""Fewer are split only on request."""


def hold_out(task: Task, examples: Sequence[Example], share: float) -> tuple[list[Example], list[Example]]:
    """The examples to train on and those to validate on, each in the file's order, and the same for any seed.

    Each class gives its share, and keeps at least one example. Examples with one text or passage stay together,
    unless the texts are so few that nothing could be held out.
    """
    if not 0 <= share < 1:
        raise ValueError(f"--validation-split must be at least 0 and below 1, not {share}.")

    def text_of(index: int) -> str:
        return str([examples[index].get(field) for field in ("text", "text_pair", "words", "context")])

    classes = _rarest_classes(task, examples)
    held = _drawn(classes, text_of, share) or _drawn(classes, int, share)
    return [row for index, row in enumerate(examples) if index not in held], [examples[i] for i in sorted(held)]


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
