"""CoNLL and CoNLL-U: a word on each line, with its tags in columns, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from ...tables.columns import FLAGS, Columns, by_name, by_name_or_number, check_columns, number_in
from ...tables.files import File
from ...tables.reading import Row
from ...tables.report import ReadReport

SURVEYED_LINES = 5000
CONLLU = ("ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC")
WORD_COLUMNS = ("form", "token", "word", "tokens", "words", "text")
TAG_COLUMNS = ("label", "tag", "tags", "ner", "ner_tags", "ne", "entity", "pos", "upos", "xpos", "chunk")
_SPAN_TAG = re.compile(r"[Oo0]|[BIESLUMbi][-_]\S+|[BI]")
_NO_WORD = re.compile(r"\d+[-.]\d+")
"""CoNLL-U's number for a contraction, whose words follow, or for an empty node."""


def _cells(line: str) -> list[str]:
    if "\t" in line:
        return [cell.strip(" ") for cell in line.rstrip("\t \r\n").split("\t")]
    return re.findall("[^ \r\n]+", line)  # Another kind of space may be a word.


@dataclass(frozen=True)
class Survey:
    """What the columns at the start of a file hold."""

    names: Sequence[str]
    header: list[str] | None
    sentences: list[list[list[str]]]
    evenness: float
    """The share of lines that have the usual number of cells."""

    @classmethod
    def of(cls, file: File, columns: Columns, has_header: bool | None) -> "Survey":
        head = file.head[:SURVEYED_LINES]
        lines = [_cells(line) if line.strip() else [] for line in head if not line.startswith(("#", "-DOCSTART-"))]
        widths = Counter(len(cells) for cells in lines if cells)
        width, even = widths.most_common(1)[0] if widths else (1, 0)
        first, *others = [cells for cells in lines if cells] or [[]]
        if has_header is None:
            has_header = width == len(first) > 1 and _is_header(file, first, others, columns)
        header = first if has_header else None
        sentences = [
            rows
            for _, group in groupby(lines, key=bool)
            if (rows := [cells for cells in group if len(cells) == width and cells != header])
        ]
        declared = [line.partition("=")[2].split() for line in head[:1] if line.startswith("# global.columns")]
        is_conllu = width == len(CONLLU) and (file.format == ".conllu" or _counts_up(sentences))
        names: Sequence[str] = header or (declared[0] if declared else CONLLU if is_conllu else ())
        names = names if len(names) == width else [f"column_{index + 1}" for index in range(width)]
        return cls(names, header, sentences, even / max(widths.total(), 1))

    def values(self, index: int) -> list[str]:
        """A column's distinct values, in the order of their first use."""
        return list(dict.fromkeys(cells[index] for sentence in self.sentences for cells in sentence))

    def has_spans(self, index: int) -> bool:
        values = [value for value in self.values(index) if value not in ("_", "-")]
        return bool(values) and all(map(_SPAN_TAG.fullmatch, values))

    def choice(self, file: File, field: str, among: Sequence[int]) -> ValueError:
        shown = "; ".join(f"{index + 1} has {', '.join(map(repr, self.values(index)[:4]))}" for index in among[:12])
        what = "words" if field == "text" else "tags"
        return ValueError(
            f"{file} has several columns that may hold the {what}: {shown}. Pick one with {FLAGS[field]}."
        )


def _is_header(file: File, first: list[str], others: list[list[str]], columns: Columns) -> bool:
    """Whether the first line names the columns. A sentence may also begin with "Word" or "Text"."""
    word = by_name(first, {"text": [*columns["text"], *WORD_COLUMNS]}).get("text")
    if word is None or any(cell.isdecimal() or cell == "_" or _SPAN_TAG.fullmatch(cell) for cell in first):
        return False
    last_cells = {cells[-1] for cells in others if cells != first}
    if first[-1] in last_cells:
        return False
    names_tags = by_name(first, {"label": [*columns.get("label", ()), *TAG_COLUMNS]})
    if names_tags or (last_cells and all(map(_SPAN_TAG.fullmatch, last_cells))):
        return True
    raise ValueError(f"{file} begins with {' '.join(first)!r}, which may be a header. Pass --header or --no-header.")


def _counts_up(sentences: list[list[list[str]]]) -> bool:
    """Whether the first column numbers the words."""
    numbers = [[cells[0] for cells in sentence if not _NO_WORD.fullmatch(cells[0])] for sentence in sentences]
    if not all(number.isdecimal() for sentence in numbers for number in sentence):
        return False
    steps = [int(second) - int(first) for sentence in numbers for first, second in pairwise(sentence)]
    return 2 * steps.count(1) > len(steps)


def is_conll(file: File, columns: Columns, labels: Collection[str]) -> bool:
    """Whether a text file has a word on each line, and not a sentence. `labels` are those that it may have."""
    if Survey.of(file, columns, has_header=False).evenness < 0.9:
        return False
    survey = Survey.of(file, columns, file.header)
    if len(survey.names) == 1:
        return len(survey.sentences) > 1 and max(map(len, survey.sentences)) > 1
    has_tags = (survey.has_spans(i) or set(survey.values(i)) <= set(labels) for i in range(len(survey.names)))
    return any(has_tags) or survey.names == CONLLU


def _chosen_columns(file: File, survey: Survey, columns: Columns) -> dict[str, int]:
    """The columns that the user named, or else those that the file leaves no doubt about."""
    check_columns(str(file), survey.names, {field: names for field, names in columns.items() if len(names) == 1})
    found = by_name(survey.names, {"text": WORD_COLUMNS, "label": ["UPOS"]}) | by_name_or_number(survey.names, columns)
    width = len(survey.names)
    is_numbered = width > 1 and _counts_up(survey.sentences)
    free = [index for index in range(is_numbered, width) if not set(survey.values(index)) <= {"_", "-"}] or [0]
    if len(columns["text"]) > 1:
        word = found["text"] = next((i for i in (found.get("text", free[0]), *free) if not survey.has_spans(i)), 0)
        repeats = [above[word] == cells[word] for sentence in survey.sentences for above, cells in pairwise(sentence)]
        if width > 2 and 2 * sum(repeats) > len(repeats):  # It names the document or the sentence.
            raise survey.choice(file, "text", free)
    if "label" in columns and "label" not in found:
        others = [index for index in free if index != found["text"]]
        if not others:
            raise ValueError(f"{file} has words without tags. Put a word and its tag on each line.")
        spans = [index for index in others if survey.has_spans(index)]
        # The tag is last by convention, also after the part of speech and the chunk, as in CoNLL-2003.
        is_usual = not is_numbered and (not spans or (width == 4 and spans == [2, 3]))
        if not (is_usual or others[-1:] in (others, spans)):
            raise survey.choice(file, "label", others)
        found["label"] = others[-1]
    return {field: found[field] for field in columns}


def read_conll(file: File, columns: Columns, report: ReadReport) -> Iterator[Row]:
    """A row for each sentence. `columns` has `text` and perhaps `label`. A single name is the user's own."""
    survey = Survey.of(file, columns, file.header)
    found = _chosen_columns(file, survey, columns)
    report.columns = {field: survey.names[index] for field, index in found.items()}
    is_chosen = all(number_in(names) for names in columns.values())
    for place, comments, rows in _sentences(file, survey, max(found.values()) + 1 if is_chosen else None):
        by_column = [list(cells) for cells in zip(*rows, strict=False)]
        record = {
            name: own for name, own in zip(survey.names, by_column, strict=False) if name != report.columns["text"]
        }
        values = {field: by_column[index] for field, index in found.items()}
        yield Row(place, values, record | ({"comments": comments} if comments else {}))


def _sentences(file: File, survey: Survey, needed: int | None) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    """Each sentence's place, comments and rows. A row has the usual number of cells, or at least the `needed` ones."""
    width, is_numbered = len(survey.names), _counts_up(survey.sentences)
    last_cells, ends_in_spans = {*survey.values(width - 1), "#"}, survey.has_spans(width - 1)

    def is_comment(line: str, cells: list[str]) -> bool:
        """`#` and hashtags are words too."""
        if not line.startswith("#"):
            return False
        may_have_new_tag = not ends_in_spans and ("\t" in line or cells[0] != "#")
        is_tagged = may_have_new_tag or cells[-1] in last_cells or _SPAN_TAG.fullmatch(cells[-1])
        return is_numbered or len(cells) != width or not is_tagged

    comments: list[str] = []
    for is_filled, lines in groupby(enumerate(file.lines(), start=1), key=lambda line: bool(line[1].strip())):
        rows: dict[int, list[str]] = {}
        for number, line in lines if is_filled else ():
            cells = _cells(line)
            if is_comment(line, cells):
                comments.append(line[1:].strip())
            elif not (
                cells[0] == "-DOCSTART-" or cells == survey.header or (is_numbered and _NO_WORD.fullmatch(cells[0]))
            ):
                rows[number] = _fitted(f"{file}, row {number}", line, cells, width, needed)
        if rows:
            yield f"{file}, row {min(rows)}", comments, list(rows.values())
            comments = []


def _fitted(place: str, line: str, cells: list[str], width: int, needed: int | None) -> list[str]:
    if len(cells) == width - 1 and line.startswith(" "):  # The word is a space.
        return ["", *cells]
    if len(cells) > width == 2 and "\t" not in line and _SPAN_TAG.fullmatch(cells[-1]):  # The word has a space in it.
        return [" ".join(cells[:-1]), cells[-1]]
    if len(cells) == width or (needed and len(cells) >= needed):
        return cells
    if len(cells) == 1:
        raise ValueError(f"{place} has a word without a tag.")
    advice = "CoNLL has a word and its tags on each line."
    raise ValueError(f"{place} has {len(cells)} fields, and most rows have {width}. {advice}")
