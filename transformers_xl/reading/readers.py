"""Reading a file, a folder or a Hub split into a task's examples, one at a time."""

from collections.abc import Collection, Iterator
from itertools import zip_longest
from pathlib import Path

from ..tasks.catalogue import Task
from .columns import Columns, as_list, as_text, by_name, number_in
from .conll import is_conll, read_conll
from .delimited import first_lines
from .files import format_of, open_text
from .findings import Example, Reading
from .questions import read_choices, read_questions
from .tables import RECORD_FORMATS, SPREADSHEETS, Source, read_table

TEXT_FIELDS = ("text", "text_pair")


def read_examples(
    task: Task, source: Source, labelled: bool, reading: Reading, known_labels: Collection[str] = ()
) -> Iterator[Example]:
    """`known_labels` are the model's, which tell a tagged text file from a plain one."""
    if isinstance(source, Path) and not (source.is_file() or (source.is_dir() and task.layout in ("race", "imdb"))):
        raise FileNotFoundError(f"There is no file {source}.")
    if task.kind == "answering":
        return read_questions(source, labelled, reading)
    if task.kind == "choice":
        return read_choices(source, labelled, reading)
    columns = dict(zip(TEXT_FIELDS, task.texts, strict=False)) | ({"label": task.label_columns} if labelled else {})
    if isinstance(source, Path) and source.is_dir():
        return _reviews(task, source, labelled)
    if task.kind == "tagging":
        return _tagged(task, source, columns, reading, known_labels)
    if isinstance(source, Path) and len(columns) == 1 and format_of(source) == ".txt":
        is_numbered = number_in(columns["text"]) and len(first_lines(source)["\t"][0][1]) > 1
        if not (is_numbered or _has_header(source, columns)):
            return _lines(source)
    return _texts(task, source, columns, reading)


def _has_header(path: Path, columns: Columns) -> bool:
    """Whether the first line names the text's column among others."""
    first_rows = (rows[0][1] for rows in first_lines(path).values())
    return any(len(cells) > 1 and "text" in by_name(cells, columns) for cells in first_rows)


def _lines(path: Path) -> Iterator[Example]:
    with open_text(path) as file:
        for number, line in enumerate(file, start=1):
            yield {"text": line.removesuffix("\n"), "place": f"{path}, row {number}"}


def read_plain_lines(path: Path) -> list[Example]:
    """One text on each line that is not blank."""
    return [example for example in _lines(path) if example["text"].strip()]


def _texts(task: Task, source: Source, columns: Columns, reading: Reading) -> Iterator[Example]:
    is_glue = task.layout == "glue" and isinstance(source, Path) and format_of(source) == ".tsv"
    header = task.header
    if is_glue and task.name == "cola" and isinstance(source, Path) and len(first_lines(source)["\t"][0][1]) == 4:
        # CoLA's labelled files have no header: source, label, the author's mark, sentence.
        columns = {field: [*names, "2" if field == "label" else "4"] for field, names in columns.items()}
        header = None if _has_header(source, columns) else False
    # For prediction, these only help to find the header and to number a submission.
    optional = {} if "label" in columns else {"index": ("index", "id", "idx"), "gold": task.label_columns}
    nested = ["index", "gold", *["label"] * (task.kind == "multi-label")]
    rows = read_table(source, columns, optional, reading=reading, nested=nested, header=header, quoted=not is_glue)
    for row in rows:
        if task.layout == "imdb":
            row.values["text"] = row.values["text"].replace("<br />", " ")
        yield {**row.values, "place": row.place} | ({} if "label" in columns else {"record": row.record})


def _tagged(
    task: Task, source: Source, columns: Columns, reading: Reading, known_labels: Collection[str]
) -> Iterator[Example]:
    """Sentences as `words`. For prediction, a line or a cell may be raw `text` instead."""
    if isinstance(source, Path) and format_of(source) not in (".csv", *RECORD_FORMATS, *SPREADSHEETS):
        rows = first_lines(source)["\t"]
        has_sentences = 2 * sum(any(" " in cell for cell in cells) for _, cells in rows[1:]) >= len(rows) - 1
        is_table = has_sentences and "text" in by_name(rows[0][1], columns)
        if not is_table:
            may_be_plain = format_of(source) == ".txt" and "label" not in columns
            is_plain = may_be_plain and not is_conll(source, columns, known_labels)
            yield from _lines(source) if is_plain else read_conll(source, columns, reading)
            return
    optional = {} if "label" in columns else {"index": ["id"]}
    nested = ["text", "label", "index"]
    for row in read_table(source, columns, optional, reading=reading, nested=nested, header=task.header):
        text, place = row.values["text"], row.place
        if "label" in columns:
            words, tags = (as_list(cell, place) or _spaced(cell, place) for cell in (text, row.values["label"]))
            if len(words) != len(tags):
                raise ValueError(f"{place} has {len(words)} words and {len(tags)} tags. Each word needs one tag.")
            yield {"words": words, "tags": tags, "place": place}
        elif isinstance(text, list) or (str(text)[:2] in ("['", '["') and str(text)[-2:] in ("']", '"]')):
            yield {"words": as_list(text, place), "place": place, "record": row.record}
        else:
            yield {"text": as_text(text, f"{place}: the text"), "place": place, "record": row.record}


def _spaced(cell: object, place: str) -> list[str]:
    return [] if cell in ([], "[]") else as_text(cell, f"{place}: a cell").split()


def _reviews(task: Task, folder: Path, labelled: bool) -> Iterator[Example]:
    """Folders `neg` and `pos` with a review in each file. They take turns, so that the first N reviews are balanced."""
    for files in zip_longest(*(sorted((folder / label).glob("[!.]*.txt")) for label in task.labels)):
        for file in filter(None, files):
            text = "\n".join(line["text"] for line in _lines(file)).replace("<br />", " ")
            own = {"label": file.parent.name} if labelled else {"record": {"file": str(file)}}
            yield {"text": text, **own, "place": str(file)}
