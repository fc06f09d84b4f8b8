"""Multiple choice: RACE's own files, or a table with a question in each row."""

import re
from collections.abc import Iterator
from dataclasses import replace
from string import ascii_uppercase

from ..tasks.catalogue import Task
from .columns import as_list, as_text, by_name_or_number
from .files import File, read_json
from .findings import Example, Reading
from .questions import expecting, mentions
from .tables import Row, Source, read_table

_OPTION_COLUMN = re.compile(r"(?:(?:option|choice|ending|answer|op)[ _-]?(\d+|[a-z])|([a-z]))", re.IGNORECASE)


def read_choices(task: Task, source: Source, labelled: bool, reading: Reading) -> Iterator[Example]:
    """A table, one JSON passage with its questions, or a folder of such passages."""
    examples: Iterator[Example]
    if isinstance(source, File) and source.path.is_dir():
        paths = sorted(source.path.rglob("[!.]*.txt"), key=lambda path: path.parts)
        examples = (row for path in paths for row in _race_questions(replace(source, path=path), labelled, reading))
    elif isinstance(source, File) and mentions(source, "questions"):
        examples = _race_questions(source, labelled, reading)
    else:
        examples = _table_questions(task, source, labelled, reading)
    count = None
    for example in examples:
        count = count or len(example["options"])
        if len(example["options"]) != count or not 2 <= count <= len(ascii_uppercase):
            advice = "Every question needs the same number, from 2 to 26."
            raise ValueError(f"{example['place']} has {len(example['options'])} options. {advice}")
        yield example


def _table_questions(task: Task, source: Source, labelled: bool, reading: Reading) -> Iterator[Example]:
    columns = {"question": ("question", "prompt"), **({"label": task.label_columns} if labelled else {})}
    optional = {"options": ("options", "choices", "endings"), "id": ("example_id",)}
    (columns if len(task.texts[0]) == 1 else optional)["text"] = task.texts[0]  # A single name is the user's.
    for row in read_table(source, columns, optional, reading=reading, nested=["options"], header=task.header):
        if "text" in row.values:  # Show whether a passage was found.
            reading.columns["text"] = list(row.record)[by_name_or_number(list(row.record), optional | columns)["text"]]
        example = {"text": row.values.get("text", ""), "question": row.values["question"], "options": _options(row)}
        own = {"label": row.values["label"], **_level(row.values.get("id"))} if labelled else {"record": row.record}
        yield example | own | {"place": row.place}


def _options(row: Row) -> list[str]:
    """From a list, or from columns that count up, such as `A`, `B`, `C` or `option_1`, `option_2`."""
    if "options" in row.values:
        options = as_list(row.values["options"], row.place)
    else:
        found = ((match, name) for name in row.record if (match := _OPTION_COLUMN.fullmatch(name.strip())))
        marks = {(match[1] or match[2]).upper(): name for match, name in found}
        orders = (ascii_uppercase, [str(index) for index in range(26)], [str(index) for index in range(1, 27)])
        order = next((order[: len(marks)] for order in orders if set(order[: len(marks)]) == marks.keys()), "")
        options = [as_text(row.record[marks[mark]], f"{row.place}: an option") for mark in order]
    if not options:
        raise ValueError(f"{row.place} needs a list in `options`, or a column for each option: A, B, C and so on.")
    return options


def _race_questions(file: File, labelled: bool, reading: Reading) -> Iterator[Example]:
    passage = reading.whole_characters(read_json(file), str(file))
    with expecting("RACE", file):
        for index, question in enumerate(passage["questions"]):
            example = {"text": passage["article"], "question": question, "options": passage["options"][index]}
            if labelled:
                example |= {"label": passage["answers"][index], **_level(passage.get("id"))}
            else:
                example |= {"record": {"file": str(file)}, "gold": passage.get("answers")}
            yield example | {"place": f"{file}, question {index + 1}"}


def _level(passage_id: object) -> dict[str, str]:
    """RACE's ids, such as `middle13.txt`, say which school a passage is from."""
    found = re.fullmatch(r"(middle|high)\d+\.txt", str(passage_id))
    return {"level": found[1]} if found else {}


def number_answers(task: Task, reading: Reading) -> None:
    """Turn answers that are numbers, or the names that the user listed, into letters."""
    examples = reading.examples
    answers = [str(example["label"]).strip().removesuffix(".0") for example in examples]
    names, count = list(task.classes), len(examples[0]["options"]) if examples else 0
    if names and len(names) != count:
        raise ValueError(f"--labels names {len(names)} answers, but {reading.source} has {count} options.")
    if not names and any(map(str.isdecimal, answers)):
        for example, answer in zip(examples, answers, strict=True):
            if not answer.isdecimal():
                raise ValueError(f"{example['place']} has the answer {answer!r}, but other rows have numbers.")
        from_zero, from_one = (list(map(str, range(first, first + count))) for first in (0, 1))
        fitting = [order for order in (from_zero, from_one) if set(answers) <= set(order)]
        may_be_texts = all(answer in example["options"] for answer, example in zip(answers, examples, strict=True))
        if len(fitting) != 1 or may_be_texts:
            raise ValueError(
                f"The answers in {reading.source} do not show whether they count the options from 0 or from 1. "
                f"Pass --labels {','.join(from_zero)} or --labels {','.join(from_one)}."
            )
        names = fitting[0]
    for example, answer in zip(examples, answers, strict=True):
        if answer in names:
            example["label"] = ascii_uppercase[names.index(answer)]
