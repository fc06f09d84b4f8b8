"""From examples to a model's inputs, and from its outputs to predictions, in NumPy alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Self, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...tokenization.unknown_tokens import UnknownTokens, judged_part

Array = NDArray[Any]
Outputs = Mapping[str, Array]
"""What a model returned for one feature."""
CHARACTERS_PER_TOKEN = 4
WORD_MARGIN = 128
"""More tokens than a word has, so a cut this far away changes none of those that are kept."""


@dataclass(kw_only=True)
class Example:
    place: str = ""
    """The file and the row, for messages."""
    record: dict[str, Any] = field(default_factory=dict)
    """For prediction: all the columns of its row."""
    gold: Any = None
    """The label's cell as it was read. In test data it may be a placeholder."""
    labels: list[str] = field(default_factory=list)
    """Its class, classes, tags, number or answers, as text."""
    target: Any = None
    """The same as the model is trained on them. None for prediction."""
    subset: str = ""
    """A part of a benchmark that is also scored apart."""

    @property
    def inputs(self) -> dict[str, Any]:
        """What was read besides the labels, by the names of the fields."""
        raise NotImplementedError

    @property
    def sequences(self) -> list[Any]:
        """What the tokenizer gets: texts, pairs of texts, or lists of words."""
        raise NotImplementedError

    @property
    def texts(self) -> list[str]:
        """All that the model reads."""
        return list(self.inputs.values())

    @property
    def is_batch(self) -> bool:
        """Whether an exported predictor was given lists of inputs."""
        return isinstance(self.texts[0], (list, tuple))


@dataclass(frozen=True)
class Tokens:
    ids: Array
    type_ids: Array
    sides: Array
    """0 in the first text, 1 in the second, and -1 at the special tokens around them."""
    words: Array
    offsets: Array
    """[tokens, 2] where each starts and ends in its text."""

    @classmethod
    def of(cls, encoding: Any) -> Self:
        sides, words = ([-1 if n is None else n for n in own] for own in (encoding.sequence_ids, encoding.word_ids))
        columns = (np.array(own, np.int64) for own in (encoding.ids, encoding.type_ids, sides, words))
        return cls(*columns, offsets=np.array(encoding.offsets, np.int64).reshape(-1, 2))  # type: ignore[misc]

    def at(self, side: int) -> Array:
        return np.flatnonzero(self.sides == side)

    def take(self, *positions: Array) -> Self:
        """The tokens at all these positions, in the order of the text."""
        chosen = np.sort(np.concatenate(positions))
        return type(self)(*(column[chosen] for column in vars(self).values()))


@dataclass(frozen=True)
class Feature:
    """One row of a batch."""

    inputs: dict[str, Any]
    """Arguments of the model's `forward`."""
    tokens: Tokens
    is_cut: bool = False
    weight: int = 1
    """The number of terms that it adds to a mean loss."""


class Prediction(TypedDict, total=False):
    truncated: bool
    for_scoring: Any
    """What the task's scores need besides the other fields. Users do not get it."""


E = TypeVar("E", bound=Example)
P = TypeVar("P", bound=Prediction)


@dataclass(kw_only=True)
class Format(Generic[E, P]):
    """How one model reads its inputs. Every field but `tokenize` is a JSON value."""

    tokenize: Callable[..., list[Any]]
    """As `tokenizers.Tokenizer.encode_batch`. It must not truncate."""
    max_length: int
    doc_stride: int
    """The tokens that neighbouring windows share, where a long input is read in windows."""
    names: list[str]
    """Of the model's outputs."""
    unknown: UnknownTokens
    has_type_ids: bool
    cuts_left: bool
    original_pairs: bool
    """As in XLNet's own code, a blank second text is none, and the first keeps the odd token when both are cut."""
    all_scores: bool = False
    keeps_logits: bool = False
    example_class: ClassVar[type[Example]]

    def encode(self, examples: Sequence[E]) -> list[list[Feature]]:
        """The features of each example."""
        raise NotImplementedError

    def decode(self, example: E, features: Sequence[Feature], outputs: Sequence[Outputs]) -> P:
        raise NotImplementedError

    def blank(self, example: E) -> P | None:
        """The prediction for an example that leaves the model nothing to read. None for any other."""
        return None

    def predict(self, example: E, features: Sequence[Feature], outputs: Sequence[Outputs]) -> P:
        prediction = self.decode(example, features, outputs)
        prediction["truncated"] = any(feature.is_cut for feature in features)
        return prediction

    def count_unknown(self, examples: Iterable[E]) -> list[tuple[int, int]]:
        """Each example's unknown tokens, and all its tokens."""
        texts = [judged_part(example.texts) for example in examples]
        return list(map(self.unknown.count_lost, texts, self.tokenize(texts, add_special_tokens=False)))

    def are_unknown(self, examples: Iterable[E]) -> list[bool]:
        """Whether the tokenizer knows too little of each, so that its prediction means nothing."""
        return [self.unknown.are_too_many(lost / max(1, tokens)) for lost, tokens in self.count_unknown(examples)]

    def _tokens(self, sequences: Iterable[Any]) -> list[Tokens]:
        def is_single(own: Any) -> bool:
            return self.original_pairs and isinstance(own, tuple) and not own[1].strip()

        return list(map(Tokens.of, self.tokenize([own[0] if is_single(own) else own for own in sequences])))

    def _feature(self, tokens: Tokens, is_cut: bool = False, weight: int = 1, **more: Any) -> Feature:
        inputs = {"input_ids": tokens.ids, "attention_mask": np.ones_like(tokens.ids)}
        inputs |= {"token_type_ids": tokens.type_ids} if self.has_type_ids else {}
        if not len(tokens.ids):  # An empty text, and a tokenizer that adds nothing.
            inputs = dict.fromkeys(inputs, np.zeros(1, np.int64))
        return Feature(inputs | more, tokens, is_cut, weight)

    def _truncated(self, sequences: Iterable[Any]) -> list[Feature]:
        """Drop tokens from the longer text until the input fits. The tokenizer's own way is quadratic for pairs."""
        features, order = [], -1 if self.cuts_left else 1
        for tokens in self._tokens(self._kept_part(own) if isinstance(own, str) else own for own in sequences):
            if is_cut := len(tokens.ids) > self.max_length:
                special, first, second = tokens.at(-1), tokens.at(0)[::order], tokens.at(1)[::order]
                room, gets_odd_token = self.max_length - len(special), len(second) >= len(first)
                second = second[: max((room + (gets_odd_token and not self.original_pairs)) // 2, room - len(first))]
                tokens = tokens.take(special, first[: room - len(second)], second)
            features.append(self._feature(tokens, is_cut))
        return features

    def _kept_part(self, text: str) -> str:
        """Enough of a long text to give the same tokens after truncation. The tokenizer would encode all of it."""
        keep = self.max_length + WORD_MARGIN
        size = 2 * CHARACTERS_PER_TOKEN * keep
        while 4 * size < len(text):
            part = text[-size:] if self.cuts_left else text[:size]
            if len(self.tokenize([part], add_special_tokens=False)[0]) > keep:
                return part
            size *= 4
        return text


def for_users(prediction: Mapping[str, Any], is_unknown: bool) -> dict[str, Any]:
    marks = {"truncated": prediction.get("truncated", False), "unknown_text": is_unknown}
    return {name: value for name, value in prediction.items() if not name.startswith("for_")} | marks


def trimmed(text: str, start: int, stop: int) -> tuple[int, int]:
    """A span without the spaces at its ends."""
    part = text[start:stop]
    start = int(start) + len(part) - len(part.lstrip())
    return start, start + len(part.strip())


def softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: Array = weights / weights.sum(axis=-1, keepdims=True)
    return probabilities


def sigmoid(logits: Any) -> Any:
    return np.exp(-np.logaddexp(0, -logits))
