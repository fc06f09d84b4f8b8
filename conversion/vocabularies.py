"""The tokenizer that goes with a checkpoint."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from ..tokenization.counting import BYTE_SYMBOLS
from ..tokenization.pickled_vocabulary import PickledVocabulary, read_vocabulary
from ..tokenization.sentence_piece import CONTROL_SYMBOLS
from ..tokenization.tokenization_transfo_xl import TransfoXLTokenizer
from ..tokenization.tokenization_xlnet import XLNetTokenizer
from .checkpoint import ConversionError, Settings
from .sources import Source

FILES = {
    "xlnet": ("spiece.model", "tokenizer.json"),
    "transfo-xl": ("tokenizer.json", "vocab.pkl", "vocab.bin", "cache.pkl", "cache.pt"),
}


def find_tokenizer(source: Source, config: PreTrainedConfig, settings: Settings) -> Any:
    """None if no vocabulary was given and none lies beside the checkpoint."""
    names, is_xlnet = FILES[config.model_type], config.model_type == "xlnet"
    given = settings.choose("vocab", None, stored=True)
    if given is None:
        path = source.beside(*names, in_data_folder=not is_xlnet)
    elif Path(given).is_dir():
        path = Source("transformers", Path(given)).beside(*names, in_data_folder=False)
        if path is None:
            raise ConversionError(f"{given} holds no vocabulary: none of {', '.join(names)}.")
    else:
        path = Path(given)
    if path is None:
        return None
    if not path.is_file():
        raise FileNotFoundError(f"There is no vocabulary at {path}.")

    tokenizer = _xlnet(path, settings) if is_xlnet else _transfo_xl(path, settings)
    if len(tokenizer) != config.vocab_size:
        raise ConversionError(
            f"{path.name} is the wrong vocabulary: it has {len(tokenizer):,} tokens, the model {config.vocab_size:,}."
        )
    if not is_xlnet and source.kind != "transformers":
        config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    return tokenizer


def _xlnet(path: Path, settings: Settings) -> XLNetTokenizer:
    options = {
        "do_lower_case": settings.choose("lower_case", False),
        "keep_accents": settings.choose("keep_accents", False),
    }
    tokenizer: XLNetTokenizer
    if path.suffix == ".json":
        tokenizer = XLNetTokenizer.from_pretrained(path.parent, **options)
    else:
        tokenizer = XLNetTokenizer(path, **options)
    if tokenizer.convert_ids_to_tokens(list(range(len(CONTROL_SYMBOLS)))) != list(CONTROL_SYMBOLS):
        raise ConversionError(
            f"{path.name} is the wrong vocabulary: it does not begin with {' '.join(CONTROL_SYMBOLS)}."
        )
    return tokenizer


def _transfo_xl(path: Path, settings: Settings) -> TransfoXLTokenizer:
    if path.name in ("tokenizer.json", "vocab.pkl", "vocab.bin"):  # Its folder may hold added tokens.
        saved: TransfoXLTokenizer = TransfoXLTokenizer.from_pretrained(path.parent)
        if path.name == "tokenizer.json" or settings.choose("lower_case", saved.lower_case, True) == saved.lower_case:
            return saved
    vocabulary = read_vocabulary(path)
    if vocabulary.dataset == "enwik8":  # Its `lower_case` is on, but only ever saw the bytes' numbers.
        return TransfoXLTokenizer(_bytes(vocabulary, path), "byte", keep_newlines=False)
    lower_case = settings.choose("lower_case", vocabulary.lower_case, stored=True)
    if vocabulary.dataset == "text8":
        return TransfoXLTokenizer(vocabulary.symbols, "char", lower_case, space_symbol="_", keep_newlines=False)
    if vocabulary.dataset is None and not vocabulary.from_python2:  # transformers 4 wrote it.
        return TransfoXLTokenizer(pretrained_vocab_file=path, lower_case=lower_case)
    split = "ascii_whitespace" if vocabulary.from_python2 else "whitespace"
    ends: dict[str, Any] = (
        {"bos_token": "<S>", "eos_token": "<S>", "unk_token": "<UNK>"} if vocabulary.dataset == "lm1b" else {}
    )
    tokenizer = TransfoXLTokenizer(vocabulary.symbols, "word", lower_case, split, **ends)
    if vocabulary.dataset == "ptb":  # Its words were not split by WikiText's rules.
        tokenizer.protect_vocabulary()
    return tokenizer


def _bytes(vocabulary: PickledVocabulary, path: Path) -> list[str]:
    by_number = {str(byte): symbol for byte, symbol in BYTE_SYMBOLS.items()}
    if not by_number.keys() >= set(vocabulary.symbols):
        raise ConversionError(f"{path.name} is corrupt: the symbols of enwik8 must be byte values.")
    return [by_number[symbol] for symbol in vocabulary.symbols]
