"""What only a whole labelled file shows: rows that are no examples, how its labels are written, and misreadings."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from ..tasks.catalogue import Task
from .choices import number_answers
from .findings import Example, Reading
from .label_lists import split_labels
from .labels import labels_of
from .readers import TEXT_FIELDS

MAX_WITHOUT_TEXT = 0.1
"""A greater share of rows without text means that the column is wrong."""
_SUMMARY = re.compile(r"(grand )?(totals?|sum|average|mean|count):?", re.IGNORECASE)


def tidy(task: Task, reading: Reading, for_training: bool) -> None:
    if task.kind == "answering":
        _tidy_answers(task, reading, for_training)
    elif task.kind == "tagging":
        _skip(reading, "without words", lambda example: not example["words"])
        if len(reading.examples) > 10 and all(len(example["words"]) == 1 for example in reading.examples):
            advice = "Put a sentence in each row of a table, or use CoNLL's layout with tabs or spaces."
            raise ValueError(f"Every sentence of {reading.source} has just one word. {advice}")
    elif task.kind == "choice":
        number_answers(task, reading)
    else:
        _tidy_texts(task, reading)
    if task.has_classes:
        _name_classes(task, reading)


def _skip(reading: Reading, what: str, is_skipped: Callable[[Example], bool]) -> None:
    for example in filter(is_skipped, reading.examples):
        reading.note("skipped", what, example["place"])
    reading.examples = [example for example in reading.examples if not is_skipped(example)]


def _tidy_answers(task: Task, reading: Reading, for_training: bool) -> None:
    if task.name == "squad":  # Version 1.1 is the answerable part of 2.0.
        _skip(reading, "without an answer, which only squad_v2 uses", lambda example: not example["answers"]["text"])
    if for_training:  # Scoring compares texts, and needs no offset.
        _skip(reading, "whose answer is not in its passage", lambda row: row["answers"]["answer_start"][:1] == [-1])


def _tidy_texts(task: Task, reading: Reading) -> None:
    def empty_sides(example: Example) -> int:
        return sum(not example[field].strip() for field in TEXT_FIELDS if field in example)

    def has_no_text(example: Example) -> bool:
        return empty_sides(example) == len(task.texts)

    _skip(reading, "without text or label", lambda row: has_no_text(row) and not str(row["label"] or "").strip())
    examples = reading.examples
    if len(examples) > 2 and _is_summary(examples[-1], examples[:-1]):
        reading.note("skipped", "that sums up the rows above it", examples.pop()["place"])
    textless = list(filter(has_no_text, examples))
    if len(textless) > MAX_WITHOUT_TEXT * len(examples):
        share = f"{len(textless):,} of {len(examples):,} rows"
        raise ValueError(f"{textless[0]['place']} has a label but no text ({share}). Is --text-column right?")
    _skip(reading, "without text", has_no_text)
    for example in filter(empty_sides, reading.examples):
        reading.note("kept", "with one side of the pair empty", example["place"])
    if task.kind == "multi-label":
        split_labels(task, reading)
    if task.kind == "regression":
        _check_decimal_marks(reading)
    if not reading.has_header and task.header is None and task.layout != "glue" and reading.examples:
        _check_first_row(task, reading.examples)


def _is_summary(last: Example, others: list[Example]) -> bool:
    """Whether a row is a spreadsheet's footer: it says so, and holds the others' sum, mean or count."""
    if not _SUMMARY.fullmatch(last["text"].strip()):
        return False
    try:
        *numbers, stated = (float(str(row["label"]).replace(",", ".")) for row in (*others, last))
    except ValueError:
        return str(last["label"]).strip() == str(len(others))
    rounding = 0.5 * 10.0 ** -len(re.split("[.,]", str(last["label"]).strip() + ".")[1])
    is_rounded_class = all(number.is_integer() for number in numbers) and stated in numbers
    candidates = (sum(numbers), sum(numbers) / len(numbers), len(numbers))
    return not is_rounded_class and any(abs(stated - candidate) <= rounding for candidate in candidates)


def _check_first_row(task: Task, examples: Sequence[Example]) -> None:
    """Where columns are given by number, a header would pass for an example."""
    labels = [labels_of(task, example) for example in examples]
    counts = Counter(label for own in labels for label in own)
    is_odd = len(counts) < counts.total() and all(counts[label] == 1 for label in labels[0])
    if labels[0] and (is_odd or task.kind == "regression") and not re.fullmatch(r"[-+\d.,eE\s]+", labels[0][0]):
        raise ValueError(
            f"{examples[0]['place']} may be a header: no other row has a label like {labels[0][0]!r}. "
            "Pass --header or --no-header."
        )


def _check_decimal_marks(reading: Reading) -> None:
    """Where a comma marks the decimals, a point marks the thousands. Tables there have semicolons."""
    labels = {example["label"].strip(): example["place"] for example in reversed(reading.examples)}
    pointed = [label for label in labels if "." in label]
    doubtful = [label for label in pointed if re.fullmatch(r"[+\-−]?[1-9]\d{0,2}\.\d{3}", label)]
    may_be_whole = reading.dialect == "semicolon" or (reading.dialect and len(pointed) < len(labels))
    if doubtful and (any("," in label for label in labels) or (doubtful == pointed and may_be_whole)):
        label = doubtful[0]
        raise ValueError(
            f"{labels[label]} has the label {label!r}, whose point may mark decimals or thousands. "
            f"Write {label.replace('.', '')} or {label}0."
        )


def _name_classes(task: Task, reading: Reading) -> None:
    """Turn class ids into the names that the file stores or, where a label is none of them, that the user gave."""
    if reading.classes and task.kind == "classification":
        _skip(reading, "with the class id -1, which means no label", lambda example: example["label"] == "-1")
    names = {str(index): name for index, name in enumerate(reading.classes or task.classes)}
    if not reading.classes and (task.labels or any(name in names for name in task.classes)):
        return
    field = "tags" if task.kind == "tagging" else "label"
    for example in reading.examples if names else ():
        own = example[field]
        example[field] = [names.get(label, label) for label in own] if isinstance(own, list) else names.get(own, own)
