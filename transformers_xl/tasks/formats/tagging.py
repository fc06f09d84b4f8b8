"""Token classification: a tag for each word of a text of any length, and the entities that the tags spell."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import transformers

from ...modeling.checks import IGNORE_INDEX
from ...reading.findings import Example
from ...reading.spans import raw_words
from ..metrics import EntityMetric, class_report, entities
from .base import Feature, Outputs, Prediction, TaskFormat, softmax

_STOPS = frozenset(",.，。、")
_INITIALS = re.compile(r"(?<!\w)\w\.\w\.$")


def _words(example: Example) -> tuple[list[str], list[tuple[int, int]]]:
    """The words, and their characters in the raw text or else in the words joined by spaces."""
    if "words" not in example:
        return raw_words(example["text"])
    words = example["words"]
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    return words, [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]


class TaggingFormat(TaskFormat):
    """Each word is tagged at its first token. A word of which the tokenizer leaves nothing gets `O`.

    A feature is a window of words. `tagged` pairs the words that it answers for with their first tokens, and the words
    around those are only context.
    """

    auto_class = transformers.AutoModelForTokenClassification

    def encode(self, examples: Sequence[Example]) -> list[list[Feature]]:
        sentences = [_words(example)[0] for example in examples]
        whole = self.tokenizer(sentences, is_split_into_words=True, add_special_tokens=False, verbose=False)
        windows = [
            (index, *window)
            for index, words in enumerate(sentences)
            for window in self._windows(Counter(whole.word_ids(index)), len(words))
        ]
        by_example: list[list[Feature]] = [[] for _ in examples]
        if not windows:
            return by_example
        texts = [sentences[index][seen.start : seen.stop] for index, seen, _ in windows]
        features, encoded = self._tokenize(texts, is_split_into_words=True)
        for feature, row, (index, seen, own) in zip(features, encoded.encodings, windows, strict=True):
            firsts = {word: token for token, word in reversed(list(enumerate(row.word_ids)))}
            tagged = [(word, firsts[word - seen.start]) for word in own if word - seen.start in firsts]
            if "labels" in examples[index]:
                tags = {token: examples[index]["labels"][word] for word, token in tagged}
                feature["labels"] = [tags.get(token, IGNORE_INDEX) for token in range(len(feature["input_ids"]))]
            by_example[index] += [feature | {"tagged": tagged}] if tagged else []
        return by_example

    def _windows(self, lengths: Counter[int], count: int) -> Iterator[tuple[range, range]]:
        """The words that each window sees, and those that it answers for. `lengths` has each word's tokens."""
        room = self.max_length - self.tokenizer.num_special_tokens_to_add()
        context = min(self.doc_stride // 2, room // 4)
        starts, done = list(accumulate((lengths[word] for word in range(count)), initial=0)), 0
        while done < count:
            first = bisect_left(starts, starts[done] - context)
            stop = max(bisect_right(starts, starts[first] + room) - 1, done + 1)
            own_stop = count if stop == count else max(bisect_right(starts, starts[stop] - context) - 1, done + 1)
            yield range(first, stop), range(done, own_stop)
            done = own_stop

    @cached_property
    def span_tags(self) -> dict[str, str]:
        """Each tag in the form `B-PER`. Without an `O`, tags are no entities, and each word stands alone."""
        if "O" not in self.names:
            return {name: name for name in (*self.names, "O")}
        return {name: _prefixed(name) for name in self.names} | {"O": "O"}

    def decode(self, example: Example, features: Sequence[Feature], outputs: Sequence[Outputs]) -> Prediction:
        words, spans = _words(example)
        probabilities, logits = np.zeros((2, len(words), len(self.names)), np.float32)
        for feature, output in zip(features, outputs, strict=True):
            own, tokens = map(list, zip(*feature["tagged"], strict=True))
            logits[own] = output["logits"][tokens]
            probabilities[own] = softmax(logits[own])
        tags = [self.names[row.argmax()] if row.any() else "O" for row in probabilities]
        text, found = example.get("text", " ".join(words)), []
        for label, first, stop in entities([self.span_tags[tag] for tag in tags]):
            if "O" in self.names:  # Among parts of speech, a comma has a tag of its own.
                first, stop = _without_touching_stops(text, spans, first, stop)
            if first < stop:
                start, end = spans[first][0], spans[stop - 1][1]
                score = float(probabilities[first:stop].max(axis=1).mean())
                found.append({"label": label, "start": start, "end": end, "text": text[start:end], "score": score})
        prediction = ({"text": text} if "words" in example else {"words": words}) | {"tags": tags, "entities": found}
        if self.all_scores:
            prediction["scores"] = [dict(zip(self.names, row, strict=True)) for row in probabilities.tolist()]
        if self.compute_metrics:
            prediction["logits"] = np.where(probabilities.any(axis=1, keepdims=True), logits, IGNORE_INDEX)
        return prediction

    def for_metrics(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]) -> tuple[Any, Any]:
        """Logits [rows, words, tags] and labels [rows, words]. Both are -100 where a word has no token."""
        shape = len(examples), max(len(example["labels"]) for example in examples)
        logits, labels = np.full((*shape, len(self.names)), IGNORE_INDEX, np.float32), np.full(shape, IGNORE_INDEX)
        for index, (example, row) in enumerate(zip(examples, predictions, strict=True)):
            logits[index, : len(row["logits"])], labels[index, : len(row["logits"])] = row["logits"], example["labels"]
        return logits, np.where((logits == IGNORE_INDEX).all(axis=-1), IGNORE_INDEX, labels)

    def score(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        predicted = [[self.span_tags[tag] for tag in row["tags"]] for row in predictions]
        true = [[self.span_tags[self.names[index]] for index in example["labels"]] for example in examples]
        scores = dict(EntityMetric().compute(predictions=predicted, references=true))
        if are_bare_ids(self.names):
            return {"accuracy": scores["accuracy"]}
        found, wanted = (
            {(*entity, row) for row, tags in enumerate(rows) for entity in entities(tags)} for rows in (predicted, true)
        )
        report = class_report(found, wanted, sorted({entity[0] for entity in found | wanted}))
        return scores | {"per_class": report}

    def show(self, feature: Feature) -> tuple[list[str], str]:
        tokens = self._tokens(feature["input_ids"])
        pairs = zip(tokens, feature["labels"], strict=True)
        return tokens, " ".join(f"{token}/{self.names[label]}" for token, label in pairs if label != IGNORE_INDEX)


def are_bare_ids(tags: Sequence[str]) -> bool:
    """Such tags do not say where an entity begins, or which words are outside all entities. So they have no F1."""
    return all(re.fullmatch(r"(LABEL_)?-?\d+", tag) for tag in tags)


def _prefixed(tag: str) -> str:
    """Some sets write `B_PER`, `PER-B` or just `B`. A run of a tag without any such mark is one entity."""
    if marked := re.fullmatch(r"([BIESLUM])(?:[-_](.+))?", tag):
        return f"{marked[1]}-{marked[2] or 'entity'}"
    return f"{tag[-1]}-{tag[:-2]}" if re.fullmatch(r".+[-_][BI]", tag) else f"I-{tag}"


def _without_touching_stops(text: str, spans: Sequence[tuple[int, int]], first: int, stop: int) -> tuple[int, int]:
    """Take commas and full stops that touch a word off an entity's ends, except the last stop of initials (`U.S.`)."""

    def touches(word: int) -> bool:
        start, end = spans[word]
        return text[start:end] in _STOPS and len(text[max(start - 1, 0) : end + 1].strip()) > 1

    def ends_initials(word: int) -> bool:
        end = spans[word][1]
        return bool(_INITIALS.search(text[max(spans[first][0], end - len(" U.S.")) : end]))

    while first < stop and touches(stop - 1) and not ends_initials(stop - 1):
        stop -= 1
    while first < stop and touches(first):
        first += 1
    return first, stop
