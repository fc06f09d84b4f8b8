"""The tokenizer of a `train` or `pretrain` run: a saved one, a new one, or a model's with more words."""

from collections import Counter
from pathlib import Path
from typing import Any

from ..inference.ids import tokenizer_of
from ..loading.models import load_tokenizer
from ..options.declaring import PathLike
from ..tokenization.tokenization_transfo_xl import UNITS, TransfoXLTokenizer
from ..tokenization.tokenization_xlnet import XLNetTokenizer
from .encoding import line_options
from .sources import Source

PIECES = "pieces"
"""The kind of a new Sentence Piece vocabulary."""


def tokenizer_for(options: Any, source: Source, new_kind: str | None, usual_size: int | None = None) -> Any:
    """What the job's options ask for. Token ids, and a model that was trained on them, may have none.

    Args:
        new_kind: One of `UNITS` or `PIECES`, for a preset that is given text and no tokenizer.
        usual_size: The preset's number of pieces.
    """
    model, named, size, lower_case = options.model, options.tokenizer, options.vocab_size, options.lower_case
    kind = None if named or model or source.holds_ids else new_kind
    kind = named if named in UNITS else kind
    if model or (named and not kind) or kind == "byte":
        options.refuse("here: it limits a new vocabulary of words, characters or pieces", "vocab_size")
    if source.holds_ids:
        options.refuse("on token ids", "lower_case")
    if kind is None:
        saved = load_tokenizer(named) if named else tokenizer_of(model) if model else None
        return _lower_casing(saved, None if model else named) if lower_case and saved is not None else saved
    if model or source.holds_ids:
        user = "a trained model" if model else "token ids"
        raise ValueError(f"--tokenizer {kind} builds a new vocabulary, which {user} cannot use.")
    if kind == PIECES:
        return XLNetTokenizer.from_text(source.lines(), int(size or usual_size or 0), bool(lower_case), grow=not size)
    return TransfoXLTokenizer.from_text(source.lines(kind), kind, size, bool(lower_case))


def _lower_casing(tokenizer: Any, location: PathLike | None) -> Any:
    """A Sentence Piece vocabulary leaves the letter case to its user. A trained model, with no `location`, does not."""
    if any(getattr(tokenizer, name, False) for name in ("do_lower_case", "lower_case")):
        return tokenizer
    if location is None or not isinstance(tokenizer, XLNetTokenizer):
        raise ValueError("--lower-case is for a new vocabulary, or for XLNet's with a preset. This one is cased.")
    load = XLNetTokenizer if Path(location).is_file() else XLNetTokenizer.from_pretrained
    return load(location, do_lower_case=True)


def add_commonest_words(tokenizer: Any, source: Source, limit: int) -> int:
    """Give ids to the symbols that the source has most often and the tokenizer lacks. Returns how many there were."""
    if not isinstance(tokenizer, TransfoXLTokenizer) or source.holds_ids:
        raise ValueError("--add-words needs a text, and a model with Transformer-XL's own tokenizer.")
    options, known, finder = line_options(source, tokenizer), tokenizer.get_vocab(), tokenizer._added_token_finder()
    is_running = options.get("running_text", False)
    counts: Counter[str] = Counter()
    for line in source.lines(tokenizer.unit):
        if is_running:
            symbols = tokenizer.tokenize(line.lower() if tokenizer.lower_case and not finder.finds_any(line) else line)
        else:
            symbols = list(tokenizer._corpus_symbols(line, options["spelled_out"], finder))
        counts.update(symbol for symbol in symbols if symbol not in known)
    words = [word for word, _ in counts.most_common(limit)]
    tokenizer._extend_vocabulary(words, come_split=not is_running)
    return len(words)
