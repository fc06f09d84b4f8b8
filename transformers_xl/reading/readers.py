"""Reading a file, a folder or a Hub split into a task's examples, one at a time."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from ..tasks.catalogue import Task
from .choices import read_choices
from .columns import Columns, as_list, as_text, by_name, number_in
from .conll import is_conll, read_conll
from .delimited import UNQUOTED, first_records, heads_by_dialect
from .files import DIALECTS, File
from .findings import Example, Reading
from .label_lists import as_flag, without_wrapping
from .questions import read_questions
from .spans import are_spans, tagged_words
from .tables import RECORD_FORMATS, SPREADSHEETS, Source, read_table

TEXT_FIELDS = ("text", "text_pair")


def read_examples(
    task: Task, source: Source, labelled: bool, reading: Reading, known_labels: Collection[str] = ()
) -> Iterator[Example]:
    """`known_labels` are the model's, which tell a tagged text file from a plain one."""
    is_folder = isinstance(source, File) and source.path.is_dir() and task.layout in ("race", "imdb")
    if isinstance(source, File) and not (is_folder or source.path.is_file()):
        raise FileNotFoundError(f"There is no file {source}.")
    if task.kind == "answering":
        return read_questions(source, labelled, reading)
    if task.kind == "choice":
        return read_choices(task, source, labelled, reading)
    columns = dict(zip(TEXT_FIELDS, task.texts, strict=False)) | ({"label": task.label_columns} if labelled else {})
    if isinstance(source, File) and is_folder:
        return _reviews(task, source, labelled)
    if task.kind == "tagging":
        return _tagged(task, source, columns, reading, known_labels)
    if labelled and task.flag_columns:
        return _flagged(task, source, reading)
    if isinstance(source, File) and len(columns) == 1 and source.format == ".txt" and not _is_table(task, source):
        return _lines(source)
    return _texts(task, source, columns, reading)


def _is_table(task: Task, file: File) -> bool:
    """Whether a text file has columns. A line of prose, such as "Text, images and sound", may look like a header."""
    if file.dialect or task.header or (number_in(task.texts[0]) and _tab_columns(file) > 1):
        return True
    for dialect, (first, *others) in heads_by_dialect(file).items() if task.header is None else ():
        names = by_name(first.cells, {"text": task.texts[0], "label": task.label_columns, "id": ["id"]})
        if "text" in names and len(first.cells) > 1:
            is_spaced = dialect != "tab" and f"{DIALECTS[dialect]} " in " ".join(next(_lines(file))["text"].split())
            if len(names) > 1 or not is_spaced:
                return True
            if len(others) > 1 and all(len(record.cells) == len(first.cells) for record in others):
                raise ValueError(f"{file} may be a table, or a text on each line. Pass --header or --no-header.")
    return False


def _tab_columns(file: File) -> int:
    return next((len(record.cells) for record in first_records(file, UNQUOTED)), 0)


def _lines(file: File) -> Iterator[Example]:
    with file.open() as text:
        for number, line in enumerate(text, start=1):
            yield {"text": line.removesuffix("\n"), "place": f"{file}, row {number}"}


def read_plain_lines(path: Path, encoding: str | None = None) -> list[Example]:
    """One text on each line that is not blank."""
    return [example for example in _lines(File(path, encoding)) if example["text"].strip()]


def _texts(task: Task, source: Source, columns: Columns, reading: Reading) -> Iterator[Example]:
    header, is_glue, gold = task.header, False, task.label_columns
    if isinstance(source, File) and task.layout == "glue" and source.format == ".tsv":
        source, is_glue = replace(source, dialect=source.dialect or UNQUOTED), True
        if task.name == "cola" and _tab_columns(source) == 4 and not _names_text(source, columns):
            # CoLA's labelled files have no header: source, label, the author's mark, sentence.
            columns = {field: [*names, "2" if field == "label" else "4"] for field, names in columns.items()}
            header, gold = False, ("2",)
    # For prediction, these help to find the header, number a submission, and show whether there are labels.
    optional = {} if "label" in columns else {"index": ("index", "id", "idx"), "gold": gold}
    nested = ["index", "gold", "label"]
    for row in read_table(source, columns, optional, reading=reading, nested=nested, header=header, ragged=is_glue):
        if task.layout == "imdb":
            row.values["text"] = row.values["text"].replace("<br />", " ")
        if "label" in columns and task.kind != "multi-label":
            row.values["label"] = _single_label(row.values["label"], row.place)
        yield {**row.values, "place": row.place} | ({} if "label" in columns else {"record": row.record})


def _names_text(file: File, columns: Columns) -> bool:
    return any("text" in by_name(record.cells, columns) for record in first_records(file, UNQUOTED)[:1])


def _single_label(cell: object, place: str) -> str:
    """Labelling tools write even one label as a list."""
    cell = without_wrapping(cell)
    return as_text(next(iter(cell), "") if isinstance(cell, list) and len(cell) < 2 else cell, f"{place}: the label")


def _flagged(task: Task, source: Source, reading: Reading) -> Iterator[Example]:
    """A table with a column for each class, which is named after it."""
    flags = {f"label {number}": (name,) for number, name in enumerate(task.flag_columns, start=1)}
    columns = dict(zip(TEXT_FIELDS, task.texts, strict=False)) | flags
    for row in read_table(source, columns, reading=reading, header=task.header):
        reading.classes = task.classes or [reading.columns.get(field, name).strip() for field, (name,) in flags.items()]
        cells = zip(map(row.values.pop, flags), reading.classes, strict=True)
        label = [as_flag(cell, f"{row.place}: {name!r}") for cell, name in cells]
        yield {**row.values, "label": label, "place": row.place}


def _tagged(
    task: Task, source: Source, columns: Columns, reading: Reading, known_labels: Collection[str]
) -> Iterator[Example]:
    """Sentences as `words`. For prediction, a line or a cell may be raw `text` instead."""
    if (
        isinstance(source, File)
        and not source.dialect
        and source.format not in (".csv", *RECORD_FORMATS, *SPREADSHEETS)
    ):
        first, *others = next(iter(heads_by_dialect(replace(source, dialect=UNQUOTED)).values()))
        has_sentences = 2 * sum(any(" " in cell for cell in record.cells) for record in others) >= len(others)
        if not (has_sentences and "text" in by_name([cell.strip('"') for cell in first.cells], columns)):
            may_be_plain = source.format == ".txt" and "label" not in columns
            is_plain = may_be_plain and not is_conll(source, columns, task.header, known_labels)
            yield from _lines(source) if is_plain else read_conll(source, columns, task.header, reading)
            return
    optional = {} if "label" in columns else {"index": ["id"]}
    nested = ["text", "label", "index"]
    for row in read_table(source, columns, optional, reading=reading, nested=nested, header=task.header):
        text, label, place = row.values["text"], row.values.get("label"), row.place
        if "label" in columns:
            if are_spans(text, label):
                words, tags = tagged_words(text, row.values["label"], place)
            else:
                words, tags = (as_list(cell, place) or _spaced(cell, place) for cell in (text, label))
            if len(words) != len(tags):
                raise ValueError(f"{place} has {len(words)} words and {len(tags)} tags. Each word needs one tag.")
            yield {"words": words, "tags": tags, "place": place}
        elif isinstance(text, list) or (str(text)[:2] in ("['", '["') and str(text)[-2:] in ("']", '"]')):
            yield {"words": as_list(text, place), "place": place, "record": row.record}
        else:
            yield {"text": as_text(text, f"{place}: the text"), "place": place, "record": row.record}


def _spaced(cell: object, place: str) -> list[str]:
    return [] if cell in ([], "[]") else as_text(cell, f"{place}: a cell").split()


def _reviews(task: Task, folder: File, labelled: bool) -> Iterator[Example]:
    """Folders `neg` and `pos` with a review in each file. They take turns, so that the first N reviews are balanced."""
    by_label = (sorted((folder.path / label).glob("[!.]*.txt"), key=str) for label in task.labels)
    for files in zip_longest(*by_label):
        for file in filter(None, files):
            text = "\n".join(line["text"] for line in _lines(replace(folder, path=file))).replace("<br />", " ")
            own = {"label": file.parent.name} if labelled else {"record": {"file": str(file)}, "gold": file.parent.name}
            yield {"text": text, **own, "place": str(file)}
