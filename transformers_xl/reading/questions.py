"""Questions about a passage: in SQuAD's and RACE's own layouts, or as the tables that the Hub has of them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .columns import as_list, as_text
from .files import format_of, open_text, read_json
from .findings import Example, Reading
from .tables import RECORD_FORMATS, Source, read_table

NEARBY = 100
"""How many characters an answer may lie from its `answer_start`, if the passage has it more than once."""


@contextmanager
def _expecting(layout: str, place: object) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, IndexError, AttributeError) as error:
        raise ValueError(f"{place} is not in {layout}'s layout ({type(error).__name__}: {error}).") from None


def _mentions(source: Source, key: str) -> bool:
    if not isinstance(source, Path) or format_of(source) not in (".json", ".txt"):
        return False
    with open_text(source) as file:
        return f'"{key}"' in file.read(2**20)


def read_questions(source: Source, labelled: bool, reading: Reading) -> Iterator[Example]:
    """`answers` has `text` and `answer_start`, which is -1 for an answer that is not in its passage."""
    if isinstance(source, Path) and _mentions(source, "paragraphs"):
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
        with _expecting("SQuAD", example["place"]):
            found = {"answers": _located(answers, example["context"], example["place"], reading)} if labelled else {}
        yield example | found


def _squad_questions(path: Path, reading: Reading) -> Iterator[Example]:
    with _expecting("SQuAD", path):
        for article in reading.whole_characters(read_json(path), str(path))["data"]:
            for paragraph in article["paragraphs"]:
                for question in paragraph["qas"]:
                    place = f"{path}, question {question['id']}"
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


def read_choices(source: Source, labelled: bool, reading: Reading) -> Iterator[Example]:
    """A table, one JSON passage with its questions, or a folder of such passages."""
    if isinstance(source, Path) and (format_of(source) not in RECORD_FORMATS or _mentions(source, "questions")):
        for file in sorted(source.rglob("[!.]*.txt")) if source.is_dir() else [source]:
            yield from _race_questions(file, labelled, reading)
        return
    columns = {"passage": ["article", "context"], "question": ["question"], "options": ["options", "choices"]}
    columns |= {"label": ["answer", "label"]} if labelled else {}
    for row in read_table(source, columns, reading=reading, nested=["options"]):
        if not (options := as_list(row.values["options"], row.place)):
            raise ValueError(f"{row.place} needs a list of options.")
        example = {"text": row.values.pop("passage"), **row.values, "options": options, "place": row.place}
        yield example if labelled else example | {"record": row.record}


def _race_questions(path: Path, labelled: bool, reading: Reading) -> Iterator[Example]:
    passage = reading.whole_characters(read_json(path), str(path))
    with _expecting("RACE", path):
        for index, question in enumerate(passage["questions"]):
            example = {"text": passage["article"], "question": question, "options": passage["options"][index]}
            own = {"label": passage["answers"][index]} if labelled else {"record": {"file": str(path)}}
            yield {**example, **own, "place": f"{path}, question {index + 1}"}
