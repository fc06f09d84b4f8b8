"""Comparing an exported folder with PyTorch, from the text to the numbers behind the answer.

The answers themselves are not compared, because rounding may decide between two that are almost equally likely.
"""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..inference.scoring import score
from ..tasks.formats.base import TaskFormat
from ..tasks.runner import predict_examples

TOLERANCE = 1e-3
"""Of a probability or a log-probability, and relative for numbers above 1. Rounding stays far below it."""
SAMPLE_WORDS = 20
SHORT = 5
Comparisons = Iterator[tuple[Any, Any]]
"""Pairs of PyTorch's numbers and the snippet's."""


def largest_difference(comparisons: Comparisons) -> float:
    """Raises if it is more than rounding."""
    differences = []
    for expected, actual in comparisons:
        expected, actual = np.asarray(expected, float), np.asarray(actual, float)
        if not np.isfinite(expected).all():
            raise ValueError("The model gives NaN or infinity in PyTorch, so its weights are broken.")
        is_comparable = expected.shape == actual.shape
        differences.append(np.max(abs(actual - expected) / np.maximum(abs(expected), 1)) if is_comparable else np.inf)
    if not (largest := float(np.max(differences))) <= TOLERANCE:
        raise ValueError(f"The exported model differs from PyTorch by {largest:.2g}, so nothing was written.")
    return largest


def sample_text(tokenizer: Any, tokens: int) -> str:
    """Random words of the vocabulary. Whole words are preferred, which `tokenizer.json` splits as the class does."""
    special = set(tokenizer.all_special_ids)
    words = {id_: tokenizer.decode([id_]) for id_ in range(min(len(tokenizer), 2000)) if id_ not in special}
    plain = [id_ for id_, word in words.items() if word.isalpha() and "\ufffd" not in word]
    whole = [id_ for id_ in plain if tokenizer(words[id_], add_special_tokens=False)["input_ids"] == [id_]]
    return str(
        tokenizer.decode(random.Random(tokens).choices((whole or plain or list(words))[:SAMPLE_WORDS], k=tokens))
    )


def task_comparisons(form: TaskFormat, predictor: Any) -> Comparisons:
    """A short text, and one that has to be cut, or read in several windows or segments."""
    question, *options = (sample_text(form.tokenizer, tokens) for tokens in (3, 1, 2))
    form.all_scores = True
    for tokens in (SHORT, form.max_length * 3 // 2):
        text = sample_text(form.tokenizer, tokens)
        examples: Any = {
            "answering": [{"question": question, "context": text}],
            "choice": [{"text": text, "question": question, "options": options}],
            "tagging": [{"text": text}],
        }.get(form.task.kind, [{"text": text}, {"text": text, "text_pair": question}])
        for example in examples:
            yield _numbers(predict_examples(form, [example], 1).rows[0]), _numbers(predictor.predict(**example))


def _numbers(prediction: Mapping[str, Any]) -> Any:
    if "no_answer_score" in prediction:
        return prediction["no_answer_score"], prediction["score"]
    if "scores" not in prediction:
        return prediction["label"]
    return [list(row.values()) for row in np.atleast_1d(prediction["scores"])]


@torch.no_grad()
def language_comparisons(model: Any, tokenizer: Any, predictor: Any) -> Comparisons:
    """The scores of a text of several segments, and the steps of generation."""
    text = sample_text(tokenizer, 2 * predictor.settings["segment_len"] + SHORT)
    yield score(model, tokenizer, text)[0].token_log_probs, predictor.score(text)["token_log_probs"]

    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    mems = outputs = None
    prompt_len = min((predictor.settings["prompt_segment_len"] or 0) + SHORT, len(ids) - 2)
    for new in (ids[:prompt_len], [ids[prompt_len]], [ids[prompt_len + 1]]):
        expected = model(**model.prepare_inputs_for_generation(torch.tensor([new]), mems))
        mems, outputs = expected.mems, predictor.step(new, outputs)
        yield expected.logits[0, -1], outputs["logits"][-1]
