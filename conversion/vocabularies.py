"""The tokenizer that goes with a checkpoint."""

import json
import unicodedata
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GPT2Tokenizer, PreTrainedConfig

from ..tokenization.counting import is_lower_case
from ..tokenization.damaged_files import TOKENIZER_CHECKS, naming_damaged_files
from ..tokenization.inert_pickle import entries
from ..tokenization.pickled_vocabulary import PickledVocabulary, load_vocabulary
from ..tokenization.sentence_piece import CONTROL_SYMBOLS
from ..tokenization.tokenization_transfo_xl import TransfoXLTokenizer
from ..tokenization.tokenization_xlnet import XLNetTokenizer
from .checkpoint import ConversionError, Settings
from .sources import Source
from .symbol_lists import from_symbols, read_word_list
from .transformers_folder import read_json

XLNET_FILES = ("spiece.model", "tokenizer.json")
SAVED_FILES = ("tokenizer.json", "vocab.pkl", "vocab.bin")
"""In the order in which transformers prefers them."""
TRANSFO_XL_FILES = {
    "tensorflow": ("cache.pkl", *SAVED_FILES, "cache.pt"),
    "pytorch": ("cache.pt", *SAVED_FILES, "cache.pkl"),
    "transformers": (*SAVED_FILES, "cache.pkl", "cache.pt"),
}
PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".bin", ".bpe")
MAX_MARKED_SHARE = 0.05
"""A vocabulary with more pieces that have accents or other marks is for a language that needs them."""


def find_vocabulary(source: Source, model_type: str, settings: Settings, has_own: bool) -> Path | None:
    """The file that the user named, else the checkpoint if it `has_own` vocabulary, else the file beside it."""
    names = XLNET_FILES if model_type == "xlnet" else TRANSFO_XL_FILES[source.kind]
    given = settings.choose("vocab", None, stored=True)
    if given is None:
        return source.path if has_own else source.side_file(names, "--vocab", in_data_folder=model_type != "xlnet")
    path = source.named_file(given)
    if not path.exists():
        raise FileNotFoundError(f"There is no vocabulary at {path}.")
    if path.is_dir() and not (found := Source("transformers", path).side_file(names, "--vocab")):
        raise ConversionError(f"{given} holds no vocabulary: none of {', '.join(names)}.")
    return found if path.is_dir() else path


def make_tokenizer(path: Path, source: Source, config: PreTrainedConfig, settings: Settings) -> Any:
    is_xlnet = config.model_type == "xlnet"
    tokenizer = _xlnet(path, settings) if is_xlnet else _transfo_xl(path, config.vocab_size, settings)
    _check_size(path, len(tokenizer), config.vocab_size)
    if not is_xlnet and source.kind != "transformers":
        config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    return tokenizer


def _check_size(path: Path, size: int, expected: int) -> None:
    if size != expected:
        raise ConversionError(f"{path.name} is the wrong vocabulary: it has {size:,} tokens, the model {expected:,}.")


def _xlnet(path: Path, settings: Settings) -> XLNetTokenizer:
    def load(**options: Any) -> Any:
        if path.name == "tokenizer.json":  # Its folder may hold added tokens.
            return XLNetTokenizer.from_pretrained(path.parent, **options)
        if path.suffix == ".json":
            return XLNetTokenizer(tokenizer_file=path, **options)
        return XLNetTokenizer(path, **options)

    plain = load()
    pieces = plain.convert_ids_to_tokens(list(range(len(plain))))
    if pieces[: len(CONTROL_SYMBOLS)] != list(CONTROL_SYMBOLS):
        raise ConversionError(
            f"{path.name} is the wrong vocabulary: it does not begin with {' '.join(CONTROL_SYMBOLS)}."
        )
    if "ff_activation" in settings.assumed and sum(piece.lstrip("▁").isascii() for piece in pieces) < len(pieces) / 2:
        settings.require(
            "ff_activation",
            "There is no xlnet_config.json, and this is not the authors' English XLNet, "
            "so its activation may be gelu or relu. Pass --ff-activation.",
        )
    marked = sum(any(map(unicodedata.combining, unicodedata.normalize("NFKD", piece))) for piece in pieces)
    steps = json.dumps(read_json(path).get("normalizer")) if path.suffix == ".json" else None
    if steps is None and marked > MAX_MARKED_SHARE * len(pieces):
        settings.require(
            "keep_accents",
            f"{marked:,} pieces of {path.name} have accents or other marks, which the authors' code "
            "removes from all text. Pass --keep-accents or --no-keep-accents, as the model was trained.",
        )
    options = {
        "do_lower_case": settings.choose_case(is_lower_case(pieces) if steps is None else "Lowercase" in steps, path),
        "keep_accents": settings.choose("keep_accents", steps is not None and "NFKD" not in steps, steps is not None),
    }
    tokenizer: XLNetTokenizer = load(**options)
    return tokenizer


def _transfo_xl(path: Path, size: int, settings: Settings) -> Any:
    if path.suffix == ".json":
        return _saved_tokenizer(path)
    if path.suffix == ".model":
        raise ConversionError(
            f"{path.name} is a Sentence Piece model, which does not say how a Transformer-XL numbered its pieces. Pass "
            "the corpus cache or a list of the pieces as --vocab."
        )
    if path.suffix.lower() not in PICKLES:
        vocabulary = PickledVocabulary(read_word_list(path), None, None, False)
    elif "tokenizer" in (stored := load_vocabulary(path)).attributes:
        return _gpt2(entries(stored.attributes["tokenizer"]), path)
    else:
        vocabulary = stored.as_symbols()
        has_settings = path.name in SAVED_FILES and any(path.parent.glob("*config.json"))
        if (has_settings or "@-@" in vocabulary.symbols) and not (vocabulary.dataset or vocabulary.from_python2):
            return _from_transformers_4(path, settings.choose("lower_case", None, stored=True))
    _check_size(path, len(vocabulary.symbols), size)
    return from_symbols(vocabulary, path, settings)


def _from_transformers_4(path: Path, lower_case: bool | None) -> Any:
    """Its folder may hold added tokens. Beside a `tokenizer.json`, those belong to that file and not to this one."""
    options: dict[str, Any] = {} if lower_case is None else {"lower_case": lower_case}
    if path.name in SAVED_FILES and not path.with_name("tokenizer.json").exists():
        return TransfoXLTokenizer.from_pretrained(path.parent, vocab_pickle=str(path), **options)
    return TransfoXLTokenizer(pretrained_vocab_file=path, **options)


def _saved_tokenizer(path: Path) -> Any:
    """One of ours, or any other that transformers saved, such as the sub-words of GPT-2."""
    model = read_json(path).get("model")
    if path.name != "tokenizer.json" or not isinstance(model, dict):
        raise ConversionError(f"{path.name} is not the tokenizer.json of a saved tokenizer. List its words in a .txt.")
    with naming_damaged_files(path.parent, TOKENIZER_CHECKS):
        return (TransfoXLTokenizer if model.get("type") == "WordLevel" else AutoTokenizer).from_pretrained(path.parent)


def _gpt2(stored: dict[Any, Any], path: Path) -> GPT2Tokenizer:
    """NVIDIA's `--vocab bpe` pickles GPT-2's tokenizer, with made-up words that pad it to a multiple of eight."""
    try:
        ranks, added = entries(stored["bpe_ranks"]), entries(stored["added_tokens_encoder"])
        tokenizer = GPT2Tokenizer(vocab=entries(stored["encoder"]), merges=sorted(ranks, key=ranks.__getitem__))
        tokenizer.add_tokens(sorted(added, key=added.__getitem__))
    except Exception as error:  # tokenizers raises a bare `Exception`.
        raise ConversionError(f"{path.name} is corrupt: its vocabulary is no GPT-2 tokenizer.") from error
    return tokenizer
