"""Questions about a passage: in SQuAD's own layout, or as the table that the Hub has of it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .columns import as_text
from .files import File, read_json
from .findings import Example, Reading
from .tables import Source, read_table

NEARBY = 100
"""How many characters an answer may lie from its `answer_start`, if the passage has it more than once."""


@contextmanager
def expecting(layout: str, place: object) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, IndexError, AttributeError) as error:
        raise ValueError(f"{place} is not in {layout}'s layout ({type(error).__name__}: {error}).") from None


def mentions(file: File, key: str) -> bool:
    """Whether a file is JSON with this key near its start."""
    if file.format not in (".json", ".txt"):
        return False
    with file.open() as text:
        return f'"{key}"' in text.read(2**20)


def read_questions(source: Source, labelled: bool, reading: Reading) -> Iterator[Example]:
    """`answers` has `text` and `answer_start`, which is -1 for an answer that is not in its passage."""
    if isinstance(source, File) and mentions(source, "paragraphs"):
        examples = _squad_questions(source, reading)
    else:
        columns = {"question": ["question"], "context": ["context"]} | ({"answers": ["answers"]} if labelled else {})
        rows = read_table(source, columns, {"id": ["id"]}, reading=reading, nested=["answers"])
        examples = (
            {"id": str(number), **row.values, "place": row.place} | ({} if labelled else {"record": row.record})
            for number, row in enumerate(rows)
        )
    for example in examples:
        answers = example.pop("answers", None)
        if labelled:
            with expecting("SQuAD", example["place"]):
                example["answers"] = _located(answers, example["context"], example["place"], reading)
        elif answers:
            example["gold"] = answers
        yield example


def _squad_questions(file: File, reading: Reading) -> Iterator[Example]:
    with expecting("SQuAD", file):
        for article in reading.whole_characters(read_json(file), str(file))["data"]:
            for paragraph in article["paragraphs"]:
                for question in paragraph["qas"]:
                    place = f"{file}, question {question['id']}"
                    yield {
                        "id": str(question["id"]),
                        "question": as_text(question["question"], place).strip(),
                        "context": as_text(paragraph["context"], f"{place}: its context"),
                        "answers": question.get("answers"),
                        "place": place,
                    }


def _located(answers: Any, context: str, place: str, reading: Reading) -> dict[str, list[Any]]:
    """The answers where they really start. One that is in the passage comes first, since training uses the first."""
    if answers is None or isinstance(answers, str):
        raise ValueError(f"{place} needs `answers` with `text` and `answer_start`, as JSON or Parquet can hold them.")
    if isinstance(answers, dict):
        stated = list(zip(answers["text"], answers["answer_start"], strict=False))
    else:
        stated = [(answer["text"], answer["answer_start"]) for answer in answers]
    stated = [(as_text(text, f"{place}: an answer"), _offset(start, place)) for text, start in stated]
    found = sorted((_nearest(context, *answer) for answer in stated if answer[0].strip()), key=lambda a: a[1] < 0)
    if found and found[0][1] >= 0 and found[0] not in stated:
        reading.note("mended", "whose answer was found beside its answer_start", place)
    return {"text": [text for text, _ in found], "answer_start": [start for _, start in found]}


def _offset(start: object, place: str) -> int:
    """-1 where there is none."""
    text = as_text(start, f"{place}: answer_start").strip()
    return int(text) if text.isdecimal() else -1


def _nearest(context: str, text: str, start: int) -> tuple[str, int]:
    if start >= 0 and context.startswith(text, start):
        return text, start
    starts = [match.start() for match in re.finditer(f"(?={re.escape(text.strip())})", context)]
    nearest = min(starts, key=lambda found: abs(found - start), default=-1)
    is_clear = len(starts) == 1 or (start >= 0 and abs(nearest - start) <= NEARBY)
    return text.strip(), nearest if is_clear else -1
