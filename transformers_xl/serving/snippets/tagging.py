"""A tag for each word of a text of any length, and the entities that the tags spell."""

import re
from typing import Any

import numpy as np
from tokenizers import Regex, pre_tokenizers

from .base import ExportedModel, log_softmax
from .texts import as_arrays, take

WORDS = pre_tokenizers.Sequence(
    [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Split(Regex(r"[\p{Han}\p{So}]"), "isolated")]
)


class Predictor(ExportedModel):
    def predict(self, text: str | list[str]) -> dict[str, Any]:
        """Tag a raw text, or a list of words. Those are joined by spaces for the entities' offsets."""
        if isinstance(text, str):
            found = WORDS.pre_tokenize_str(text)
            words, spans = [word for word, _ in found], [span for _, span in found]
        else:
            words, text = text, " ".join(text)
            ends = np.cumsum([len(word) + 1 for word in words]).tolist()
            spans = [(end - 1 - len(word), end - 1) for word, end in zip(words, ends, strict=True)]
        labels, (probabilities, is_cut) = self.settings["labels"], self.probabilities(words)
        tags, entities = [labels[row.argmax()] if row.any() else "O" for row in probabilities], []
        for label, run in self.runs(tags):
            inside = without_touching_stops(text, spans, run) if "O" in labels else run
            if inside:
                start, end = spans[inside[0]][0], spans[inside[-1]][1]
                score = float(probabilities[inside].max(axis=1).mean())
                entities.append({"label": label, "start": start, "end": end, "text": text[start:end], "score": score})
        scores = [dict(zip(labels, row, strict=True)) for row in probabilities.tolist()]
        return {"words": words, "tags": tags, "entities": entities, "scores": scores, "truncated": is_cut}

    def probabilities(self, words: list[str]) -> tuple[Any, bool]:
        """[words, labels] from each word's first token, and whether a window was cut. The windows overlap."""
        encoding = self.tokenizer.encode(words, is_pretokenized=True)
        tokens = as_arrays(encoding) | {"word": np.array([-1 if word is None else word for word in encoding.word_ids])}
        special, body = np.flatnonzero(tokens["word"] < 0), np.flatnonzero(tokens["word"] >= 0)
        starts = np.searchsorted(tokens["word"][body], np.arange(len(words) + 1))  # The tokens before each word.
        room = self.settings["max_length"] - len(special)
        context = min(self.settings["doc_stride"] // 2, room // 4)
        probabilities, done, is_cut = np.zeros((len(words), len(self.settings["labels"]))), 0, False
        while done < len(words):
            first = starts.searchsorted(starts[done] - context)
            stop = max(starts.searchsorted(starts[first] + room, "right") - 1, done + 1)
            with_context = max(starts.searchsorted(starts[stop] - context, "right") - 1, done + 1)
            own = range(done, stop if stop == len(words) else with_context)
            window = take(tokens, special, body[starts[first] : starts[stop]][:room])
            seen, first_tokens = np.unique(window["word"], return_index=True)
            if (is_own := np.isin(seen, own)).any():
                probabilities[seen[is_own]] = np.exp(log_softmax(self.run(window)["logits"][first_tokens[is_own]]))
                is_cut |= bool(starts[stop] - starts[first] > room)
            done = own.stop
        return probabilities, is_cut

    def runs(self, tags: list[str]) -> list[tuple[str, list[int]]]:
        """Each entity's label and words."""
        runs: list[tuple[str, list[int]]] = []
        is_open = False
        for word, tag in enumerate(map(self.settings["span_tags"].get, tags)):
            prefix, label = tag.split("-", 1) if tag[1:2] == "-" else ("B", tag)
            if is_open and prefix in "IMEL" and runs[-1][0] == label:
                runs[-1][1].append(word)
            elif tag != "O":
                runs.append((label, [word]))
            is_open = tag != "O" and prefix in "BIM"
        return runs


def without_touching_stops(text: str, spans: list[tuple[int, int]], words: list[int]) -> list[int]:
    """Take commas and full stops that touch a word off an entity's ends, except the last stop of initials (U.S.)."""

    def touches(start: int, end: int) -> bool:
        return text[start:end] in set(",.，。、") and len(text[max(start - 1, 0) : end + 1].strip()) > 1

    while words and touches(*spans[words[-1]]):
        if re.search(r"(?<!\w)\w\.\w\.$", text[spans[words[0]][0] : spans[words[-1]][1]][-5:]):
            break
        words = words[:-1]
    while words and touches(*spans[words[0]]):
        words = words[1:]
    return words
