"""Reading each benchmark's files into examples.

By kind of task, an example has `text`, perhaps `text_pair`, and `label`; or `text`, `question`, `options` and `label`;
or `words` and `tags`; or `id`, `question`, `context` and `answers`. Its `place` names the file and row for messages.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ..tasks.catalogue import Task
from .files import format_of, open_text, read_json
from .tables import read_table

logger = logging.getLogger(__name__)
Example = dict[str, Any]
TEXT_FIELDS = ("text", "text_pair")
_SUMMARY = re.compile(r"(grand )?(totals?|sum|average|mean|count):?", re.IGNORECASE)


def read_rows(task: Task, path: Path, labelled: bool) -> list[Example]:
    """A GLUE file or a user's table."""
    columns = dict(zip(TEXT_FIELDS, task.texts, strict=False))
    if labelled:
        columns["label"] = (task.label_column, "label") if task.layout == "glue" else (task.label_column,)
    is_glue = task.layout == "glue" and format_of(path) == ".tsv"
    if is_glue and task.name == "cola" and (rows := _headless_cola(path)):
        return rows
    optional = {"index": ("index", "id", "idx")} if is_glue and not labelled else {}
    examples = [{**row.values, "place": row.place} for row in read_table(path, columns, optional, quoted=not is_glue)]
    if labelled and len(examples) > 2 and _is_summary(examples[-1], examples[:-1]):
        logger.warning("%s sums up the rows above it, and is left out.", examples.pop()["place"])
    return examples


def _is_summary(last: Example, others: list[Example]) -> bool:
    """Whether a row is a spreadsheet's footer: it says so, and holds the others' sum, mean or count."""
    if not _SUMMARY.fullmatch(last["text"].strip()):
        return False
    try:
        *numbers, stated = (float(row["label"].replace(",", ".")) for row in (*others, last))
    except ValueError:
        return str(last["label"]).strip() == str(len(others))
    rounding = 0.5 * 10.0 ** -len(re.split("[.,]", last["label"].strip() + ".")[1])
    is_rounded_class = all(number.is_integer() for number in numbers) and stated in numbers
    candidates = (sum(numbers), sum(numbers) / len(numbers), len(numbers))
    return not is_rounded_class and any(abs(stated - candidate) <= rounding for candidate in candidates)


def _headless_cola(path: Path) -> list[Example]:
    """CoLA's labelled files have no header: source, label, the author's mark, sentence."""
    rows = [(place, line.split("\t")) for place, line in _lines(path) if line.strip()]
    if not rows or len(rows[0][1]) != 4 or not rows[0][1][1].isdigit():
        return []
    for place, cells in rows:
        if len(cells) != 4:
            raise ValueError(f"{place} has {len(cells)} fields, and CoLA has 4.")
    return [{"text": cells[3], "label": cells[1], "place": place} for place, cells in rows]


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    with open_text(path) as file:
        for number, line in enumerate(file, start=1):
            yield f"{path}, row {number}", line.removesuffix("\n")


def read_plain_lines(path: Path) -> list[Example]:
    """One text on each line."""
    return [{"text": line, "place": place} for place, line in _lines(path) if line.strip()]


@contextmanager
def _expecting(layout: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, IndexError, AttributeError) as error:
        raise ValueError(f"{path} is not in {layout}'s layout ({type(error).__name__}: {error}).") from None


def read_squad(task: Task, path: Path, labelled: bool) -> list[Example]:
    if format_of(path) != ".json":
        rows = read_table(path, {"question": ("question",), "context": ("context",)}, {"id": ("id",)})
        if labelled:
            raise ValueError(f"{path} has no answers. Training and evaluation need SQuAD's JSON layout.")
        return [{"id": str(number), **row.values, "place": row.place} for number, row in enumerate(rows)]
    with _expecting("SQuAD", path):
        examples = [
            {
                "id": str(question["id"]),
                "question": question["question"].strip(),
                "context": paragraph["context"],
                "answers": {
                    key: [answer[key] for answer in (question["answers"] if labelled else [])]
                    for key in ("text", "answer_start")
                },
                "place": f"{path}, question {question['id']}",
            }
            for article in read_json(path)["data"]
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
    # Version 1.1 is the answerable part of 2.0.
    return [example for example in examples if example["answers"]["text"] or task.name != "squad" or not labelled]


def read_race(task: Task, path: Path, labelled: bool) -> list[Example]:
    """One JSON passage in a file, or a folder of them."""
    examples = []
    for file in sorted(path.rglob("[!.]*.txt")) if path.is_dir() else [path]:
        passage = read_json(file)
        with _expecting("RACE", file):
            for index, question in enumerate(passage["questions"]):
                example = {"text": passage["article"], "question": question, "options": passage["options"][index]}
                label = {"label": passage["answers"][index]} if labelled else {}
                examples.append({**example, **label, "place": f"{file}, question {index + 1}"})
    return examples


def read_conll(task: Task, path: Path, labelled: bool) -> list[Example]:
    """A word and its tag on each line, and a blank line after each sentence."""
    examples: list[Example] = []
    in_sentence = False
    for place, line in _lines(path):
        cells = [cell.strip(" ") for cell in line.strip("\t ").split("\t")] if "\t" in line else line.split()
        if not any(cells) or cells[0] == "-DOCSTART-":
            in_sentence = False
            continue
        if labelled and len(cells) < 2:
            raise ValueError(f"{place} has a word without a tag.")
        if not in_sentence:
            examples.append({"words": [], **({"tags": []} if labelled else {}), "place": place})
        in_sentence = True
        examples[-1]["words"].append(cells[0])
        if labelled:
            examples[-1]["tags"].append(cells[-1])
    return examples


def read_imdb(task: Task, path: Path, labelled: bool) -> list[Example]:
    """Folders `neg` and `pos` with a review in each file. They take turns, so that the first N reviews are balanced."""
    if not path.is_dir():
        return read_rows(task, path, labelled)
    by_class = [sorted((path / label).glob("[!.]*.txt")) for label in task.labels]
    return [
        {
            "text": "\n".join(line for _, line in _lines(file)).replace("<br />", " "),
            "label": file.parent.name,
            "place": str(file),
        }
        for files in zip_longest(*by_class)
        for file in filter(None, files)
    ]


READERS = {
    "table": read_rows,
    "glue": read_rows,
    "squad": read_squad,
    "race": read_race,
    "conll": read_conll,
    "imdb": read_imdb,
}
