"""Token classification: a tag for each word of a text of any length, and the entities that the tags spell."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, TypedDict

import numpy as np
from datasets import List, Value
from tokenizers import Regex, pre_tokenizers

from ...modeling.checks import IGNORE_INDEX
from ...tables.columns import Columns, as_list, by_name, number_in
from ...tables.files import File
from ...tables.grids import is_table, tab_head
from ...tables.reading import Row, Source, read_table
from ...tables.report import ReadReport
from .base import Task, skipping
from .conll import is_conll, read_conll
from .formats import CHARACTERS_PER_TOKEN, Example, Feature, Format, Outputs, Prediction, Tokens, softmax
from .metrics import LocalMetric, class_report, f1_score
from .texts import lines_as_rows

Spans = list[tuple[int, int]]
SPAN_KEYS = (("start", "start_offset"), ("end", "end_offset"), ("label", "labels", "type"))
_RAW_WORDS = pre_tokenizers.Sequence(
    [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Split(Regex(r"[\p{Han}\p{So}]"), "isolated")]
)
"""Spaces part words, and each punctuation mark, emoji or Chinese character is one by itself."""
_STOPS = frozenset(",.，。、")
_INITIALS = re.compile(r"(?<!\w)\w\.\w\.$")


@dataclass
class Sentence(Example):
    text: str | list[str]
    """A raw text, or its words. Those are joined by spaces for the entities' offsets."""
    is_conll: bool = False

    @property
    def inputs(self) -> dict[str, Any]:
        return {"text" if isinstance(self.text, str) else "words": self.text}

    @property
    def texts(self) -> list[str]:
        return [self.text if isinstance(self.text, str) else " ".join(self.text)]

    @property
    def sequences(self) -> list[Any]:
        return [self.text]

    @property
    def is_batch(self) -> bool:
        """A list of strings is one text's words, unless most of them are several words."""
        if isinstance(self.text, str):
            return False
        are_texts = [len(own.split()) > 1 for own in self.text if isinstance(own, str)]
        return len(are_texts) < len(self.text) or 2 * sum(are_texts) > len(are_texts)

    def words(self) -> tuple[list[str], Spans]:
        """The words, and where each starts and ends. Training and prediction must split a text alike."""
        if isinstance(self.text, str):
            found = _RAW_WORDS.pre_tokenize_str(self.text)
            return [word for word, _ in found], [span for _, span in found]
        starts = accumulate((len(word) + 1 for word in self.text), initial=0)
        return self.text, [(start, start + len(word)) for start, word in zip(starts, self.text, strict=False)]


class Entity(TypedDict):
    label: str
    start: int
    end: int
    text: str
    score: float


class TaggingPrediction(Prediction, total=False):
    words: list[str]
    text: str
    tags: list[str]
    entities: list[Entity]
    scores: list[dict[str, float]]


class TaggingFormat(Format[Sentence, TaggingPrediction]):
    """Each word is tagged at its first token. A word of which the tokenizer leaves nothing gets `O`.

    A feature is a window of words. Its `tokens.words` has the words that it answers for, each at its first token, and
    is -1 elsewhere. The words around those are only context.
    """

    example_class = Sentence

    def encode(self, examples: Sequence[Sentence]) -> list[list[Feature]]:
        encodings = self.tokenize([example.words()[0] for example in examples], is_pretokenized=True)
        return [list(self._windows(Tokens.of(encoding))) for encoding in encodings]

    def _windows(self, tokens: Tokens) -> Iterator[Feature]:
        special, body = tokens.at(-1), tokens.at(0)
        count, room = tokens.words.max(initial=-1) + 1, self.max_length - len(special)
        starts = tokens.words[body].searchsorted(np.arange(count + 1))  # The tokens before each word.
        context, done = min(self.doc_stride // 2, room // 4), 0
        while done < count:
            first = starts.searchsorted(starts[done] - context)
            stop = max(starts.searchsorted(starts[first] + room, "right") - 1, done + 1)
            own_stop = (
                stop if stop == count else max(starts.searchsorted(starts[stop] - context, "right") - 1, done + 1)
            )
            window = tokens.take(special, body[starts[first] : starts[stop]][:room])
            is_own = (np.diff(window.words, prepend=-1) > 0) & (done <= window.words) & (window.words < own_stop)
            if is_own.any():
                window = replace(window, words=np.where(is_own, window.words, -1))
                yield self._feature(window, bool(starts[stop] - starts[first] > room), int(is_own.sum()))
            done = own_stop

    @cached_property
    def span_tags(self) -> dict[str, str]:
        """Each tag in the form `B-PER`. Without an `O`, tags are no entities, and each word stands alone."""
        usual = usual_spellings(self.names)
        if "O" not in usual.values():
            return usual | {"O": "O"}
        return {name: "O" if tag == "O" else _prefixed(tag) for name, tag in usual.items()} | {"O": "O"}

    def decode(self, example: Sentence, features: Sequence[Feature], outputs: Sequence[Outputs]) -> TaggingPrediction:
        (words, spans), (text,) = example.words(), example.texts
        logits, probabilities = np.zeros((2, len(words), len(self.names)), np.float32)
        for feature, output in zip(features, outputs, strict=True):
            own = feature.tokens.words[tokens := np.flatnonzero(feature.tokens.words >= 0)]
            logits[own], probabilities[own] = output["logits"][tokens], softmax(output["logits"][tokens])
        outside = next((name for name in self.names if self.span_tags[name] == "O"), None)  # The model's name for it.
        tags = [self.names[row.argmax()] if row.any() else outside or "O" for row in probabilities]
        found = []
        for label, first, stop in entities([self.span_tags[tag] for tag in tags]):
            if outside:  # Among parts of speech, a comma has a tag of its own.
                first, stop = _without_touching_stops(text, spans, first, stop)
            if first < stop:
                start, end, score = spans[first][0], spans[stop - 1][1], probabilities[first:stop].max(axis=1).mean()
                found.append(Entity(label=label, start=start, end=end, text=text[start:end], score=float(score)))
        prediction = TaggingPrediction(words=words, text=text, tags=tags, entities=found)
        if isinstance(example.text, str):
            del prediction["text"]
        if self.all_scores:
            prediction["scores"] = [dict(zip(self.names, row, strict=True)) for row in probabilities.tolist()]
        if self.keeps_logits:
            prediction["for_scoring"] = logits, probabilities.any(axis=1)
        return prediction


def are_bare_ids(tags: Collection[str]) -> bool:
    """Such tags do not say where an entity begins, or which words are outside all entities. So they have no F1."""
    return all(re.fullmatch(r"(LABEL_)?-?\d+", tag) for tag in tags)


def usual_spellings(tags: Collection[str]) -> dict[str, str]:
    """Each tag with its prefix in capitals, and `O` for the one outside all entities, which may be `o` or `0`."""
    outside = {tag for tag in tags if tag in ("O", "o", "0") and not are_bare_ids(tags)}
    outside = outside or {tag for tag in tags if tag.casefold() in ("other", "outside", "none")}
    if not outside and any(re.match(r"[Bb][-_]\w", tag) for tag in tags):
        outside = {tag for tag in tags if not re.match(r"[A-Za-z][-_]\w", tag)}
        if len(outside) > 1:
            raise ValueError(f"It is not clear which of the tags {sorted(outside)} is outside all entities. Call it O.")
    is_lower_case = outside and any(re.match(r"b([-_]|$)", tag) for tag in tags)
    capitals = {tag: tag[0].upper() + tag[1:] for tag in tags if is_lower_case and re.match(r"[bieslum]([-_]|$)", tag)}
    return {tag: tag for tag in tags} | capitals | dict.fromkeys(outside, "O")


def _prefixed(tag: str) -> str:
    """Some sets write `B_PER`, `PER-B` or just `B`. A run of a tag without any such mark is one entity."""
    if marked := re.fullmatch(r"([BIESLUM])(?:[-_](.+))?", tag):
        return f"{marked[1]}-{marked[2] or 'entity'}"
    return f"{tag[-1]}-{tag[:-2]}" if re.fullmatch(r".+[-_][BI]", tag) else f"I-{tag}"


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """The type, first word and end of each entity. An `I-` tag that continues nothing begins one."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for position, tag in enumerate(tags):
        prefix, kind = tag.split("-", 1) if tag[1:2] == "-" else ("B", tag)
        if is_open and prefix in "IMEL" and found[-1][0] == kind:
            found[-1] = (kind, found[-1][1], position + 1)
        elif tag != "O":
            found.append((kind, position, position + 1))
        is_open = tag != "O" and prefix in "BIM"
    return found


def _without_touching_stops(text: str, spans: Spans, first: int, stop: int) -> tuple[int, int]:
    """Take commas and full stops that touch a word off an entity's ends, except the last stop of initials (`U.S.`)."""

    def touches(start: int, end: int) -> bool:
        return text[start:end] in _STOPS and len(text[max(start - 1, 0) : end + 1].strip()) > 1

    while first < stop and touches(*spans[stop - 1]):
        if _INITIALS.search(text[spans[first][0] : spans[stop - 1][1]][-len(" U.S.") :]):
            break
        stop -= 1
    while first < stop and touches(*spans[first]):
        first += 1
    return first, stop


def entity_scores(predicted: Sequence[list[str]], true: Sequence[list[str]]) -> dict[str, Any]:
    found, wanted = (
        {(*entity, row) for row, tags in enumerate(rows) for entity in entities(tags)} for rows in (predicted, true)
    )
    right, pairs = len(found & wanted), zip(predicted, true, strict=True)
    return {
        "f1": f1_score(right, len(found), len(wanted)),
        "precision": right / max(len(found), 1),
        "recall": right / max(len(wanted), 1),
        "accuracy": float(np.mean([one == other for pair in pairs for one, other in zip(*pair, strict=True)])),
        "per_class": class_report(found, wanted, sorted({entity[0] for entity in found | wanted})),
    }


class EntityMetric(LocalMetric):
    """Precision, recall and F1 of whole entities, counted from BIO tags as CoNLL's script counts them."""

    def _types(self) -> tuple[Any, Any]:
        return List(Value("string")), List(Value("string"))

    def _compute(self, predictions: Sequence[list[str]], references: Sequence[list[str]]) -> dict[str, float]:
        usual = usual_spellings({tag for tags in (*predictions, *references) for tag in tags})
        scores = entity_scores(*([[usual[tag] for tag in row] for row in rows] for rows in (predictions, references)))
        return {name: value for name, value in scores.items() if name != "per_class"}


@dataclass(frozen=True)
class Tagging(Task[Sentence]):
    texts: tuple[tuple[str, ...], ...] = (("tokens", "text", "words", "sentence"),)
    head, usual_task, has_classes, shown = "TokenClassification", "token-classification", True, ("text", "words")
    options = (
        "text_column",
        "label_column",
        "labels",
        "all_scores",
        "doc_stride",
        "class_weights",
        "label_smoothing_factor",
    )
    usual_labels = ("label", "ner_tags", "tags", "labels", "tag", "entities", "spans")

    def format_for(self, config: Any, tokenizer: Any, **shared: Any) -> TaggingFormat:
        return TaggingFormat(**shared)

    def read(
        self, source: Source, labelled: bool, report: ReadReport, known: Collection[str] = ()
    ) -> Iterator[Sentence]:
        """For prediction, a line or a cell may be raw text, and not words."""
        columns, optional = self.wanted({"text": self.texts[0]}, labelled, index=["id"])
        if not isinstance(source, File) or _has_sentences_in_rows(source, columns, optional):
            rows = read_table(source, columns, optional, report)
        elif source.format == ".txt" and not labelled and not is_conll(source, columns, known):
            rows = lines_as_rows(source)
        else:
            for row in read_conll(source, columns, report):  # Columns without names may hold only parts of speech.
                tags = row.values.get("label") or [tag for own in row.record.values() for tag in own if tag in known]
                own: Any = {"labels": tags} if labelled else {"gold": tags, "record": row.record}
                yield Sentence(row.values["text"], is_conll=True, place=row.place, **own)
            return
        yield from map(_tagged if labelled else _untagged, rows)

    def tidy(self, examples: list[Sentence], report: ReadReport, for_training: bool) -> list[Sentence]:
        examples = skipping(examples, report, "without words", lambda example: not example.text)
        if len(examples) > 10 and all(len(example.text) == 1 for example in examples):
            advice = "Put a sentence in each row of a table, or use CoNLL's layout with tabs or spaces."
            raise ValueError(f"Every sentence of {report.source} has just one word. {advice}")
        return examples

    def has_labels(self, examples: Any, known: Collection[str]) -> bool:
        """A single tag, such as `O` for every word, is a placeholder."""
        return super().has_labels(examples, ())

    def content(self, example: Sentence) -> dict[str, Any]:
        return example.inputs | ({"place": None} if example.is_conll else {}) | {"tags": example.labels, "place": None}

    def size_of(self, example: Sentence, outputs: int) -> int:
        return super().size_of(example, outputs * len(example.texts[0]) // CHARACTERS_PER_TOKEN)

    def best_metric(self, names: Sequence[str]) -> str:
        return "accuracy" if are_bare_ids(names) else self.metric

    def describe_labels(self, examples: Sequence[Sentence], names: Sequence[str]) -> list[tuple[str, str]]:
        note = "only accuracy, since the tags are bare ids. For F1, name them with --labels" * are_bare_ids(names)
        return [*super().describe_labels(examples, names), ("scores", note)]

    def training_inputs(self, format: TaggingFormat, example: Sentence, feature: Feature) -> dict[str, Any]:
        return {"labels": [example.target[word] if word >= 0 else IGNORE_INDEX for word in feature.tokens.words]}

    def show_target(
        self, format: TaggingFormat, example: Sentence, inputs: Mapping[str, Any], tokens: list[str]
    ) -> str:
        pairs = zip(tokens, inputs["labels"], strict=True)
        return " ".join(f"{token}/{format.names[label]}" for token, label in pairs if label != IGNORE_INDEX)

    def score(self, format: TaggingFormat, examples: Sequence[Sentence], predictions: Sequence[Any]) -> dict[str, Any]:
        predicted = [[format.span_tags[tag] for tag in row["tags"]] for row in predictions]
        scores = entity_scores(predicted, [[format.span_tags[format.names[i]] for i in row.target] for row in examples])
        return {"accuracy": scores["accuracy"]} if are_bare_ids(format.names) else scores

    def for_metrics(self, format: Any, examples: Sequence[Sentence], predictions: Sequence[Any]) -> tuple[Any, Any]:
        """Logits [rows, words, tags] and labels [rows, words]. Both are -100 where a word has no token."""
        shape = len(examples), max(len(example.target) for example in examples)
        logits, labels = np.full((*shape, len(format.names)), IGNORE_INDEX, np.float32), np.full(shape, IGNORE_INDEX)
        for index, (example, row) in enumerate(zip(examples, predictions, strict=True)):
            own, words = row["for_scoring"][0], np.flatnonzero(row["for_scoring"][1])
            logits[index, words], labels[index, words] = own[words], np.array(example.target)[words]
        return logits, labels


def _has_sentences_in_rows(file: File, columns: Columns, optional: Columns) -> bool:
    """A text or TSV file may have a word on each line instead, also under a header."""
    if file.dialect or (file.kind != "text" and file.format != ".tsv"):
        return True
    rows = tab_head(file)
    if 2 * sum(any(" " in cell for cell in cells) for cells in rows[1:]) < len(rows) - 1:
        return False
    if file.format == ".txt":
        return is_table(file, columns, optional) and not all(map(number_in, columns.values()))
    return any("text" in by_name([cell.strip('"') for cell in cells], columns) for cells in rows)


def _untagged(row: Row) -> Sentence:
    cell, gold = row.values.get("text"), row.values.get("label")
    are_words = isinstance(cell, list) or (str(cell)[:2] in ("['", '["') and str(cell)[-2:] in ("']", '"]'))
    text = as_list(cell, row.place) or [] if are_words and row.record else row.text("text")
    return Sentence(text, place=row.place, record=row.record, gold=gold.split() if isinstance(gold, str) else gold)


def _tagged(row: Row) -> Sentence:
    text, cell = row.values.get("text"), row.values.get("label")
    if isinstance(cell, list) and (isinstance(cell[0], (list, dict)) if cell else isinstance(text, str)):
        words, tags = _from_spans(text, cell, row.place)
    else:
        lists = {name: as_list(row.values.get(name), row.place) for name in ("text", "label")}
        words, tags = (row.text(name).split() if own is None else own for name, own in lists.items())
    if len(words) != len(tags):
        raise ValueError(f"{row.place} has {len(words)} words and {len(tags)} tags. Each word needs one tag.")
    return Sentence(words, place=row.place, labels=tags)


def _from_spans(text: object, spans: list[Any], place: str) -> tuple[list[str], list[str]]:
    """The words and BIO tags of a text whose entities are given as character offsets."""
    if not isinstance(text, str):
        raise ValueError(f"{place} has entities as offsets, so it needs its text in one piece. Pass --text-column.")
    words, offsets = Sentence(text).words()
    starts, ends = [start for start, _ in offsets], [end for _, end in offsets]
    tags = ["O"] * len(words)
    for start, end, label in dict.fromkeys(_span(span, len(text), place) for span in spans):
        first, stop = bisect_right(ends, start), bisect_left(starts, end)
        entity = f"{place} has the entity {text[start:end]!r} at {start} to {end}"
        if first >= stop or starts[first] < start or ends[stop - 1] > end:
            advice = "Offsets count characters from 0, and the end is not included."
            raise ValueError(f"{entity}, which is not made of whole words. {advice}")
        if set(tags[first:stop]) != {"O"}:
            raise ValueError(f"{entity}, which overlaps another. A word can have only one tag.")
        tags[first:stop] = [f"B-{label}", *[f"I-{label}"] * (stop - first - 1)]
    return words, tags


def _span(span: object, length: int, place: str) -> tuple[int, int, str]:
    """doccano writes `[start, end, label]` or an object. Label Studio's object has its label in a list."""
    fields = span
    if isinstance(span, dict):
        fields = [next((span[key] for key in keys if span.get(key) is not None), None) for keys in SPAN_KEYS]
    match fields:
        case [int(start), int(end), str(label) | [str(label)]] if 0 <= start < end <= length and label.strip():
            return start, end, label.strip()
    raise ValueError(f"{place} has the entity {span!r}. It needs a start and an end inside the text, and one label.")
