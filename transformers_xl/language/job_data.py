"""From a job's options to corpora that fit its model."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils.hub import has_file

from ..reading.files import PathLike
from ..reading.tables import check_reading_options
from ..runs.loading import load_tokenizer
from .corpus import Corpus
from .sources import Paths, Source

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.pkl", "vocab.bin", "spiece.model")
MAX_VOCABULARY = 2**22
"""Five times One Billion Word's. Greater ids are more likely hashes or keys than places in a vocabulary."""


@dataclass(frozen=True)
class DataOptions:
    """The options that say where the corpora are, and how they are written."""

    dataset_name: str | None
    dataset_config_name: str | None
    text_column: str
    encoding: str | None
    dialect: str | None
    spelled_out: bool | None = None
    may_be_spelled_out: bool = False
    """Whether the model is one of enwik8 or text8."""

    def source(self, paths: Paths | None, split: str) -> Source:
        """The files, or else that split of the data set."""
        if self.dataset_config_name and not self.dataset_name:
            raise ValueError("--dataset-config-name needs --dataset-name.")
        if paths:
            source = Source.at(paths, self.text_column, self.encoding, self.dialect)
        else:
            source = Source.on_hub(str(self.dataset_name), self.dataset_config_name, split, self.text_column)
        return source.with_spelling(self.spelled_out, self.may_be_spelled_out)

    def splits(
        self, train_file: Paths | None, validation_file: Paths | None, are_kept_apart: bool
    ) -> tuple[Source, Source | None]:
        """For training and, if there is any, for validation. Runs of format 1 and 2 did not keep them apart."""
        if bool(train_file) == bool(self.dataset_name):
            raise ValueError("Pass either --train-file or --dataset-name.")
        training = self.source(train_file, "train")
        held_out = self.source(validation_file, "validation") if validation_file or self._has_validation() else None
        check_reading_options([*training.files, *(held_out.files if held_out else ())], self.encoding, self.dialect)
        return training.without(held_out) if held_out and are_kept_apart else training, held_out

    def _has_validation(self) -> bool:
        if self.dataset_name is None:
            return False
        import datasets

        return "validation" in datasets.get_dataset_split_names(self.dataset_name, self.dataset_config_name)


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
