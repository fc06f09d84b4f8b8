"""Comparing an exported folder with PyTorch, from the text to the numbers behind the answer.

The answers themselves are not compared, because rounding may decide between two that are almost equally likely.
"""

import random
from collections.abc import Iterator, Mapping
from dataclasses import fields
from itertools import product
from typing import Any

import numpy as np
import torch

from ..inference.ids import BareIds
from ..inference.scoring import score
from ..tasks.runner import TaskRunner

TOLERANCE = 1e-3
"""Of a probability or a log-probability, and relative for numbers above 1. Rounding stays far below it."""
SAMPLE_WORDS = 20
SHORT = 5
Comparisons = Iterator[tuple[Any, Any]]
"""Pairs of PyTorch's numbers and the predictor's."""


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
    if isinstance(tokenizer, BareIds):
        return tokenizer.decode(random.Random(tokens).choices(range(len(tokenizer)), k=tokens))
    special = set(tokenizer.all_special_ids)
    words = {id_: tokenizer.decode([id_]) for id_ in range(min(len(tokenizer), 2000)) if id_ not in special}
    plain = [id_ for id_, word in words.items() if word.isalpha() and "\ufffd" not in word]
    whole = [id_ for id_ in plain if tokenizer(words[id_], add_special_tokens=False)["input_ids"] == [id_]]
    return str(
        tokenizer.decode(random.Random(tokens).choices((whole or plain or list(words))[:SAMPLE_WORDS], k=tokens))
    )


def sample_inputs(example_class: Any, text: str, question: str, options: list[str], with_pair: bool = False) -> Any:
    """The arguments of a kind's example."""
    known = {
        "text": text,
        "context": text,
        "question": question,
        "options": options,
        "text_pair": with_pair and question,
    }
    return {own.name: known[own.name] for own in fields(example_class) if known.get(own.name)}


def task_comparisons(runner: TaskRunner, predictor: Any) -> Comparisons:
    """A short text, and one that has to be cut, or read in several windows or segments."""
    question, *options = (sample_text(runner.tokenizer, tokens) for tokens in (3, 1, 2))
    format = runner.format
    for tokens, with_pair in product((SHORT, format.max_length * 3 // 2), (False, True)):
        inputs = sample_inputs(
            format.example_class, sample_text(runner.tokenizer, tokens), question, options, with_pair
        )
        (expected,), _ = runner.predict([format.example_class(**inputs)], 1)
        yield _numbers(expected), _numbers(predictor.predict(**inputs))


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

    ids = tokenizer([text], add_special_tokens=False, verbose=False)["input_ids"][0]
    mems = outputs = None
    prompt_len = min((predictor.settings["prompt_segment_len"] or 0) + SHORT, len(ids) - 2)
    for new in (ids[:prompt_len], [ids[prompt_len]], [ids[prompt_len + 1]]):
        expected = model(**model.prepare_inputs_for_generation(torch.tensor([new]), mems))
        mems, outputs = expected.mems, predictor.step(new, outputs)
        yield expected.logits[0, -1], outputs["logits"][-1]
