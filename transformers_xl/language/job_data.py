"""From a job's options to corpora that fit its model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils.hub import has_file

from ..reading.files import PathLike
from ..runs.loading import load_tokenizer
from .corpus import Corpus
from .sources import Paths, Source

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.pkl", "vocab.bin", "spiece.model")
MAX_VOCABULARY = 2**22
"""Five times One Billion Word's. Greater ids are more likely hashes or keys than places in a vocabulary."""


@dataclass(frozen=True)
class DataOptions:
    """The options that say where the corpora are."""

    train_file: Paths | None
    validation_file: Paths | None
    dataset_name: str | None
    dataset_config_name: str | None
    text_column: str
    separates_splits: bool = True
    """False for a run that began in format 1 or 2, which must go on with the data that it began with."""

    @cached_property
    def sources(self) -> tuple[Source, Source | None]:
        """For training and, if there is any, for validation."""
        if bool(self.train_file) == bool(self.dataset_name):
            raise ValueError("Pass either --train-file or --dataset-name.")
        training = source_at(self.train_file, self.dataset_name, self.dataset_config_name, "train", self.text_column)
        if self.validation_file:
            held_out = Source.at(self.validation_file, self.text_column)
            return training.without(held_out) if self.separates_splits else training, held_out
        if self.dataset_name is None:
            return training, None
        import datasets

        if "validation" not in datasets.get_dataset_split_names(self.dataset_name, self.dataset_config_name):
            return training, None
        return training, Source.on_hub(self.dataset_name, self.dataset_config_name, "validation", self.text_column)


def source_at(
    paths: Paths | None, dataset_name: str | None, config_name: str | None, split: str, column: str
) -> Source:
    if config_name and not dataset_name:
        raise ValueError("--dataset-config-name needs --dataset-name.")
    return Source.at(paths, column) if paths else Source.on_hub(str(dataset_name), config_name, split, column)


def tokenizer_of(model: PathLike) -> Any:
    """A model that was trained on token ids has none."""
    return load_tokenizer(model) if any(has_file(str(model), name) for name in TOKENIZER_FILES) else None


@dataclass(frozen=True)
class BareIds:
    """What a config needs to know of a vocabulary that has no tokenizer."""

    size: int
    bos_token_id = eos_token_id = pad_token_id = None

    @classmethod
    def of(cls, corpora: list[Corpus], size: int | None) -> "BareIds":
        if size is not None:
            return cls(size)
        corpus = max(corpora, key=lambda corpus: corpus.id_range[1])
        if corpus.id_range[1] >= MAX_VOCABULARY:
            raise ValueError(
                f"{corpus.name} holds the id {corpus.id_range[1]}. Number the tokens from 0, or pass --vocab-size."
            )
        return cls(corpus.id_range[1] + 1)

    def __len__(self) -> int:
        return self.size


def fit_to_model(corpus: Corpus, config: PreTrainedConfig) -> None:
    """Check an array's ids against the model's vocabulary, and end its documents at the model's end token."""
    if corpus.is_text:
        return
    if corpus.id_range[1] >= config.vocab_size:
        raise ValueError(
            f"{corpus.name} holds the id {corpus.id_range[1]}, but the vocabulary has only {config.vocab_size} tokens."
        )
    if isinstance(config.eos_token_id, int):
        corpus.end_token_id = config.eos_token_id


def require_documents(corpus: Corpus) -> None:
    if not any(corpus.starts_document(span)[span.start == 0 :].any() for span in corpus.blocks()):
        raise ValueError(
            f"--reset-documents has nothing to reset: {corpus.name} is one document. A document is a file or a row, "
            "or ends at the token that --config-overrides eos_token_id=N names in an array."
        )
