"""Turning documents into token ids: by the line with our two tokenizers, and verbatim with any other."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from transformers import PreTrainedTokenizerBase

from ..tokenization.unknown_tokens import UnknownTokens
from .sources import SAMPLE_LINES, Source

CHARACTERS_PER_BATCH = 2**17
CONTEXT = 256
"""The characters on each side of a cut in a long document that are taken to decide its tokens."""
LINE, DOCUMENT = 1, 2
"""What a token begins, if anything."""

Run = tuple[list[int], int, int]
"""Token ids, what the first of them begins, and how many of them are unknown."""
Tag = TypeVar("Tag")


def reads_lines(tokenizer: PreTrainedTokenizerBase) -> bool:
    """By name, since the class may be transformers' own, or a copy that came with a model."""
    return any(cls.__name__ in ("TransfoXLTokenizer", "XLNetTokenizer") for cls in type(tokenizer).__mro__)


def end_token_of(source: Source, tokenizer: PreTrainedTokenizerBase) -> int | None:
    end: int | None = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    if end is None and source.needs_end_token:
        raise ValueError("The tokenizer has no token to end a document with. Set its eos_token.")
    return end


def tokenizer_facts(tokenizer: PreTrainedTokenizerBase) -> list[object]:
    """All that decides how it encodes a corpus."""
    if hasattr(tokenizer, "backend_tokenizer"):
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    else:
        rules = [tokenizer.get_vocab(), repr(tokenizer.init_kwargs)]
    options = ("corpus_split", "keep_newlines", "split_special_tokens", "exact_ties")
    tokens = [getattr(tokenizer, f"{name}_token") for name in ("bos", "eos", "sep", "unk")]
    settings = [getattr(tokenizer, name, None) for name in options]
    return [type(tokenizer).__name__, rules, tokens, settings]


def encoded(source: Source, tokenizer: PreTrainedTokenizerBase) -> Iterator[Run]:
    """The corpus in runs, none of them empty."""
    if source.spelled_out and getattr(tokenizer, "unit", None) not in ("byte", "char"):
        raise ValueError("--spelled-out needs a byte or char tokenizer.")
    source.require_text()
    begun, read = 0, _as_examples if source.by_row else _by_line if reads_lines(tokenizer) else _verbatim
    for ids, begins, unknown in read(source, tokenizer, UnknownTokens.of(tokenizer)):
        begun = max(begun, begins)
        if ids:
            yield ids, begun, unknown
            begun = 0


def _encode(tokenizer: PreTrainedTokenizerBase, *texts: str) -> list[list[int]]:
    rows: list[list[int]] = tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
    return rows


def _batches(texts: Iterable[tuple[str, Tag]]) -> Iterator[tuple[list[str], list[Tag]]]:
    batch, tags, size = [], [], 0
    for text, tag in texts:
        batch.append(text)
        tags.append(tag)
        size += len(text) + 1
        if size >= CHARACTERS_PER_BATCH:
            yield batch, tags
            batch, tags, size = [], [], 0
    if batch:
        yield batch, tags


def _as_examples(source: Source, tokenizer: PreTrainedTokenizerBase, unknown: UnknownTokens) -> Iterator[Run]:
    """Each row with its special tokens, as the model will later get it."""
    for texts, _ in _batches((text, None) for text in source.text_rows()):
        for text, ids in zip(texts, tokenizer(texts, verbose=False)["input_ids"], strict=True):
            yield ids, DOCUMENT, unknown.count_in(text, ids)


def line_options(source: Source, tokenizer: Any) -> dict[str, bool]:
    """How a Transformer-XL tokenizer's `encode_lines` has to read this source, to judge by its first lines."""
    sample = list(islice(source.lines(tokenizer.unit), SAMPLE_LINES))
    options = {"spelled_out": source.spelled_out is None and tokenizer.is_spelled_out(sample)}
    if not hasattr(tokenizer, "is_running_text"):  # A copy of the class that came with an older model.
        return options
    if source.only_looks_up:
        return options | {"added_tokens": False}
    return options | {"running_text": tokenizer.is_running_text(sample)}


def _by_line(source: Source, tokenizer: Any, unknown: UnknownTokens) -> Iterator[Run]:
    unit = getattr(tokenizer, "unit", None)
    pieces = (
        (text, (ends_line, LINE if index else DOCUMENT))
        for document in source.by_line(unit)
        for index, (text, ends_line) in enumerate(document)
    )
    if unit is None:  # XLNet's.
        in_document, is_blank, starts_line = False, True, True
        for texts, tags in _batches(pieces):
            for text, ids, (ends_line, begins) in zip(texts, _encode(tokenizer, *texts), tags, strict=True):
                is_blank = not ids and (is_blank or starts_line)
                end = [tokenizer.convert_tokens_to_ids("<eod>")] if in_document and is_blank and ends_line else []
                yield ids + end, begins, unknown.count_in(text, ids)
                in_document, starts_line = not is_blank if ends_line else in_document, ends_line
        return
    options = line_options(source, tokenizer)
    marks, starts_line = len(tokenizer.encode_lines([""])[0]), True
    start_marks = int(marks == 2)
    for texts, tags in _batches(pieces):
        for text, ids, (ends_line, begins) in zip(texts, tokenizer.encode_lines(texts, **options), tags, strict=True):
            # Only the first and the last piece of a long line get the marks that go around a line.
            ids = ids[0 if starts_line else start_marks : None if ends_line or not marks else -1]
            yield ids, begins, unknown.count_in(text, ids)
            starts_line = ends_line


def _verbatim(source: Source, tokenizer: PreTrainedTokenizerBase, unknown: UnknownTokens) -> Iterator[Run]:
    end = [] if (end_id := end_token_of(source, tokenizer)) is None else [end_id]
    stretches = (stretch for document in source.verbatim() for stretch in _stretches(document, tokenizer))
    begins = DOCUMENT
    for texts, tags in _batches(stretches):
        for text, ids, (repeated, is_last) in zip(texts, _encode(tokenizer, *texts), tags, strict=True):
            yield ids[repeated:] + end * is_last, begins, unknown.count_in(text, ids[repeated:])
            begins = DOCUMENT * is_last


def _stretches(parts: Iterable[str], tokenizer: PreTrainedTokenizerBase) -> Iterator[tuple[str, tuple[int, bool]]]:
    """Texts whose ids add up to the document's, each with its number of repeated ids and whether it is the last.

    A tokenizer needs a hundred times the text's size in RAM, so a long document is cut, where no token spans the cut.
    Each stretch repeats the end of the one before, since many tokenizers treat the start of a text specially.
    """
    text, repeated = "", 0
    for part in parts:
        if len(text) > 2 * CONTEXT:
            left, across = _encode(tokenizer, text[-CONTEXT:], text[-CONTEXT:] + part[:CONTEXT])
            if across[: len(left)] == left:
                yield text, (repeated, False)
                text, repeated = text[-CONTEXT:], len(left)
        text += part
    yield text, (repeated, True)
