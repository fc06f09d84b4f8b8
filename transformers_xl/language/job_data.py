"""From a job's options to corpora that fit its model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from transformers import PreTrainedConfig

from ..options.shared import DatasetOptions
from .corpus import Corpus
from .sources import Paths, Source

MAX_VOCABULARY = 2**22
"""Five times One Billion Word's. Greater ids are more likely hashes or keys than places in a vocabulary."""
CorpusFiles = Annotated[Paths | None, "Text, FASTA, folders, tables of text or token ids, or .npy files of token ids."]


@dataclass(kw_only=True)
class CorpusOptions(DatasetOptions):
    text_column: Annotated[str, "The column with the text or the ids. By default text, or else input_ids."] = "text"
    mem_len: Annotated[int | None, "Positions in the memory."] = None

    def source(self, paths: Paths | None, split: str) -> Source:
        """The files, or else that split of the data set."""
        if paths:
            return Source.at(paths, self.text_column, self)
        return Source.on_hub(str(self.dataset_name), self.dataset_config_name, split, self.text_column)


@dataclass(kw_only=True)
class NextTokenOptions(CorpusOptions):
    tgt_len: Annotated[int | None, "Tokens in a segment."] = None
    reset_documents: Annotated[bool | None, "Start each document afresh. By default, if the model learned so."] = None
    spelled_out: Annotated[bool | None, "The text is as the authors prepare enwik8 (104 105 32) or text8 (h i _)."] = (
        None
    )


def ids_needed(corpora: list[Corpus]) -> int:
    """The size of a vocabulary that reaches to the largest id."""
    corpus = max(corpora, key=lambda corpus: corpus.id_range[1])
    if corpus.id_range[1] >= MAX_VOCABULARY:
        raise ValueError(
            f"{corpus.name} holds the id {corpus.id_range[1]}. Number the tokens from 0, or pass --vocab-size."
        )
    return corpus.id_range[1] + 1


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


def rows_of(source: Source, corpus: Corpus) -> Iterator[str | bytes]:
    """The lines of a text, the rows of ids, or the blocks of an array that has no rows."""
    if corpus.is_text:
        return filter(str.strip, source.lines("byte"))
    rows = source.id_rows() if corpus.has_rows_of_ids else map(corpus.__getitem__, corpus.blocks())
    return (row.tobytes() for row in rows)


def require_documents(corpus: Corpus) -> None:
    if not any(corpus.starts_document(span)[span.start == 0 :].any() for span in corpus.blocks()):
        raise ValueError(
            f"--reset-documents has nothing to reset: {corpus.name} is one document. A document is a file or a row, "
            "or ends at the token that --config-overrides eos_token_id=N names in an array."
        )
