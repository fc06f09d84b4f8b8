"""Transformer-XL's word, character and byte tokenizers."""

import inspect
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import BatchEncoding
from transformers.tokenization_utils_tokenizers import TokenizersBackend

from ..modeling.remote_code import is_shipped, save_code
from .base import HANDLED_OPTIONS, RecurrentTokenizer, model_config_beside
from .corpus_lines import AddedTokenFinder, line_symbols, plain_symbols, sought_tokens, spelled_symbols
from .counting import BYTE_SYMBOLS, PAD, count_vocabulary, is_punctuated
from .pickled_vocabulary import misread_as_latin_1, read_vocabulary
from .symbol_backend import set_line_marks, set_pair_separator, split_at_whitespace, split_characters, split_words
from .word_rules import join_words

UNITS = ("word", "char", "byte")
VERSION_4_OPTIONS = ("delimiter", "language", "max_size", "min_freq", "never_split", "special", "vocab_file")
"""They only said how its vocabulary was built."""
_CALL_OPTIONS = frozenset(inspect.signature(TokenizersBackend._encode_plus).parameters) | HANDLED_OPTIONS
_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")
_BEFORE_PUNCTUATION = re.compile(r"\w[,;:.!?，。、；！？।]")
MAX_SPLIT_SHARE = 1 / 5
"""If the rules for running text would split more of a vocabulary's words, they are not its rules."""
ASSUMED_CUT_SHARE = 0.5
"""For a vocabulary that release 0.3.0 cut, which did not store the share."""


def without_cut_words(settings: dict[str, Any]) -> dict[str, Any]:
    """A tokenizer's saved settings, less the hashes of the cut words that release 0.3.0 stored. They can be guessed."""
    kept = {name: value for name, value in settings.items() if name != "cut_symbols"}
    return kept if kept == settings else {"cut_share": ASSUMED_CUT_SHARE} | kept


class TransfoXLTokenizer(RecurrentTokenizer):
    """A fixed vocabulary of words, characters or bytes. `from_text` builds one.

    Calling it splits running text, words as WikiText was split. `encode_lines` reads a corpus by the conventions that
    the model was trained with. Without a `pad_token` it pads with an id that the model has, which the mask then hides.

    Args:
        vocab: The symbols in id order. As in transformers 4, `vocab_file` takes a text file with a symbol on each line,
            and `pretrained_vocab_file` a `vocab.pkl` or `vocab.bin`.
        unit: `word`, `char` or `byte`.
        lower_case: Whether to lower-case the text. By default only if a pickled vocabulary says so.
        corpus_split: How a corpus of words is split: at `whitespace` if it comes split already, at `ascii_whitespace`
            as Python 2 did, or by the `rules` for running text.
        space_symbol: The character that stands for a space (`_` in text8), or "" to leave spaces out.
        keep_newlines: Whether a line end is a character or byte of the text. In enwik8 and text8 it is not.
            Without them, characters may have an `eos_token` after each line, as words do.
        encode_newlines: Whether a newline in running text becomes the `eos_token`, as it does in a corpus.
        separate_pairs: Whether a line end stands between the two texts of a pair.
        cut_share: The share of its own corpus's tokens that the vocabulary leaves out, to keep to a size.
        **kwargs: Those of every transformers tokenizer. A corpus line begins with `bos_token` and ends with
            `eos_token`, if they are set.
    """

    vocab_files_names = {"tokenizer_file": "tokenizer.json", "vocab_pickle": "vocab.pkl", "vocab_torch": "vocab.bin"}
    model_input_names = ["input_ids", "attention_mask"]

    def __init__(
        self,
        vocab: Sequence[str] | Mapping[str, int] | None = None,
        unit: str = "word",
        lower_case: bool | None = None,
        corpus_split: str = "whitespace",
        space_symbol: str | None = None,
        keep_newlines: bool = True,
        encode_newlines: bool = True,
        separate_pairs: bool = True,
        cut_share: float = 0.0,
        **kwargs: Any,
    ) -> None:
        if unit not in UNITS:
            raise ValueError(f"unit must be one of {list(UNITS)}, not {unit!r}.")
        pickle = kwargs.pop("pretrained_vocab_file", None)
        if pickle:
            stored = read_vocabulary(Path(pickle))
            vocab, lower_case = stored.symbols, stored.lower_case if lower_case is None else lower_case
            if "<formula>" in vocab and "additional_special_tokens" not in kwargs:
                kwargs.setdefault("extra_special_tokens", ["<formula>"])
        elif listing := kwargs.pop("vocab_file", None):
            lines = Path(listing).read_text(encoding="utf-8-sig").split("\n")
            vocab = list(dict.fromkeys(words[0] for words in map(str.split, lines) if words))
        self.unit, self.lower_case, self.corpus_split = unit, bool(lower_case), corpus_split
        self.space_symbol, self.keep_newlines, self.cut_share = space_symbol, keep_newlines, cut_share
        self._encode_newlines, self._separate_pairs = encode_newlines, separate_pairs
        if kwargs.get("tokenizer_object") is None and kwargs.get("tokenizer_file") is None:
            if vocab is None or isinstance(vocab, (str, Path)):
                raise ValueError(
                    "TransfoXLTokenizer needs a vocabulary: a list of symbols, a vocab_file, or from_pretrained on a "
                    "folder with tokenizer.json, vocab.pkl or vocab.bin."
                )
            ids = dict(vocab) if isinstance(vocab, Mapping) else {symbol: index for index, symbol in enumerate(vocab)}
            for name, candidates in (("unk_token", ("<unk>", "<UNK>")), ("eos_token", ("<eos>",))):
                if kwargs.get(name) is None or str(kwargs[name]) not in ids:
                    kwargs[name] = next((symbol for symbol in candidates if symbol in ids), None)
            self._tokenizer = Tokenizer(models.WordLevel(ids, unk_token=str(kwargs["unk_token"] or "<unk>")))
            if unit == "word":
                split_words(self._tokenizer, ids, self.lower_case, as_wikitext=corpus_split != "rules")
            else:
                split_characters(self._tokenizer, self.lower_case, keep_newlines, space_symbol, as_bytes=unit == "byte")
        super().__init__(
            unit=unit,
            lower_case=self.lower_case,
            corpus_split=corpus_split,
            space_symbol=space_symbol,
            keep_newlines=keep_newlines,
            encode_newlines=encode_newlines,
            separate_pairs=separate_pairs,
            cut_share=cut_share,
            **kwargs,
        )
        if (pickle or kwargs.get("tokenizer_file")) and (unit, corpus_split) == ("word", "whitespace"):
            self._mend_latin_1()
        self._set_line_ends()

    @property
    def encode_newlines(self) -> bool:
        """Whether a newline in running text becomes the `eos_token`, as it does in a corpus."""
        return self._encode_newlines

    @encode_newlines.setter
    def encode_newlines(self, value: bool) -> None:
        self._encode_newlines = value
        self._set_line_ends()

    @property
    def separate_pairs(self) -> bool:
        """Whether a line end, or in a vocabulary without one a space, stands between the two texts of a pair."""
        return self._separate_pairs

    @separate_pairs.setter
    def separate_pairs(self, value: bool) -> None:
        self._separate_pairs = value
        self._set_line_ends()

    def _set_line_ends(self) -> None:
        if self._marks_lines:
            marks = [token for token in (self.eos_token, self.bos_token) if token and self._encode_newlines]
            set_line_marks(self._tokenizer, marks, self.unit == "word")
        set_pair_separator(self._tokenizer, self._id_before_line if self._separate_pairs else None)
        self._forget_copies()

    @property
    def _id_before_line(self) -> int | None:
        if self._marks_lines:
            return cast(int | None, self.eos_token_id)
        return next(map(self._ids.get, self._words("\n" if self.keep_newlines else " ")), None)

    def _mend_latin_1(self) -> None:
        """The Hub's vocab.pkl, and what was saved from it, spells `é` as `Ã©`. The words keep their ids."""
        ids, added = self._tokenizer.get_vocab(with_added_tokens=False), self.get_added_vocab()
        mended = misread_as_latin_1(ids)
        if not mended or mended.keys() & added.keys() or not self._follows_rules:  # Its corpus did spell them so.
            return
        mended = {word: right for word, right in mended.items() if right not in added}  # An added word keeps its id.
        self._replace_ids({mended.get(word, word): index for word, index in ids.items()})
        self.corpus_split = "ascii_whitespace"  # As Python 2 split the words.

    def _replace_ids(self, ids: dict[str, int]) -> None:
        self._tokenizer.model = models.WordLevel(ids, unk_token=self._tokenizer.model.unk_token)
        self._forget_copies()

    @classmethod
    def from_text(
        cls, lines: Iterable[str], unit: str = "word", vocab_size: int | None = None, lower_case: bool = False
    ) -> Self:
        """Build a vocabulary from lines of text, most frequent first, as the adaptive softmax needs it.

        Text whose punctuation already stands apart, such as WikiText or Penn Treebank, is split at whitespace only.
        Words and characters end with a `<pad>`.

        Args:
            lines: The text. It is read once, and not kept.
            unit: `word`, `char` or `byte`.
            vocab_size: The most symbols to keep, by default all. A vocabulary of bytes always has 256.
            lower_case: Whether the tokenizer lower-cases.
        """
        lines = (line.removesuffix("\n") for line in ([lines] if isinstance(lines, str) else lines))
        lines = (line.lower() for line in lines) if lower_case else lines
        symbols, corpus_split, cut_share = count_vocabulary(lines, unit, vocab_size)
        padding: dict[str, Any] = {"pad_token": PAD} if PAD in symbols else {}
        tokenizer = cls(symbols, unit, lower_case, corpus_split, cut_share=cut_share, **padding)
        if unit == "word" and corpus_split == "whitespace":
            tokenizer.protect_vocabulary()
        return tokenizer

    @property
    def sym2idx(self) -> dict[str, int]:
        """transformers 4's name for the ids by symbol."""
        return self._ids

    @property
    def idx2sym(self) -> list[str]:
        """transformers 4's name for the symbols in id order."""
        return sorted(self._ids, key=self._ids.__getitem__)

    def protect_vocabulary(self) -> None:
        """Keep each word of the vocabulary from being split, such as Penn Treebank's `n't`.

        If many words need that, as with sub-words or another script, running text is split at whitespace only.
        """
        words = sorted(self.get_vocab().keys() - self.all_special_tokens)
        if sum(map(self._would_split, words)) > MAX_SPLIT_SHARE * len(words):
            split_at_whitespace(self._tokenizer, self.lower_case, only_ascii=self.corpus_split == "ascii_whitespace")
            self._set_line_ends()
        else:
            self._protect(words)

    def _would_split(self, word: str) -> bool:
        return not (word.isascii() and word.isalnum()) and self._words(word) != [word]

    def _protect(self, words: Iterable[str]) -> None:
        # Whether a full stop is split off depends on the next word, so a word with one needs protection in any case.
        protected = (word for word in words if self._would_split(word) or (len(word) > 1 and _PUNCTUATION.search(word)))
        self.add_tokens([AddedToken(word, single_word=True, normalized=False) for word in protected])

    def add_tokens(self, new_tokens: Any, special_tokens: bool = False) -> int:
        """Add tokens as usual. In a vocabulary of words, a new word is not found inside a longer one.

        Args:
            new_tokens: Strings or `AddedToken`s, or one of them.
            special_tokens: Whether they are special.
        """
        tokens = list(new_tokens) if isinstance(new_tokens, (list, tuple)) else [new_tokens] * bool(new_tokens)
        for index, token in enumerate(tokens if self.unit == "word" and not special_tokens else ()):
            if isinstance(token, str) and token.isalnum() and len(self._words(token)) == 1:
                tokens[index] = AddedToken(token, single_word=True)
        return super().add_tokens(tokens, special_tokens)

    def _extend_vocabulary(self, symbols: Sequence[str], come_split: bool) -> None:
        """Give new symbols the next ids. Unlike added tokens, they do not change how a text is split around them."""
        new_ids = {symbol: index for index, symbol in enumerate(symbols, max(self._ids.values()) + 1)}
        self._replace_ids(self.get_vocab() | new_ids)
        if come_split and self.unit == "word" and self._follows_rules:
            self._protect(symbols)

    def encode_lines(
        self, lines: Sequence[str], spelled_out: bool = False, *, running_text: bool = False, added_tokens: bool = True
    ) -> list[list[int]]:
        """The ids of each line of a corpus, with its line end.

        Args:
            lines: Without their line ends.
            spelled_out: Whether characters or bytes are written as by the authors' scripts: `t h e _`, `116 104`.
            running_text: Split words as a call does, even if the vocabulary's own corpus came split.
            added_tokens: False finds an added token only where it is a whole word of a split corpus.
        """
        finder = self._added_token_finder(added_tokens and not spelled_out)
        if self.unit == "word" and (running_text or self.corpus_split == "rules"):
            lines = [line.lower() if self.lower_case and not finder.finds_any(line) else line for line in lines]
            rows = self(lines, add_special_tokens=False, verbose=False)["input_ids"] if lines else []
        else:
            rows = [self._look_up(self._corpus_symbols(line, spelled_out, finder)) for line in lines]
        if not self._marks_lines:
            return rows
        first, last = ([] if token is None else [self._ids[token]] for token in (self.bos_token, self.eos_token))
        return [[*first, *row, *last] for row in rows]

    @property
    def _marks_lines(self) -> bool:
        return self.unit == "word" or (not self.keep_newlines and self.eos_token is not None)

    def is_spelled_out(self, lines: Sequence[str]) -> bool:
        """Whether lines are enwik8 or text8 as the authors' scripts write them, and not the text itself.

        Args:
            lines: The first lines of a corpus.
        """
        symbols = [symbol for line in lines for symbol in line.split()]
        pattern = r"1?\d?\d|2[0-4]\d|25[0-5]" if self.unit == "byte" else "."
        is_original = not (self._marks_lines or self.keep_newlines)
        return is_original and len(symbols) > 1 and all(re.fullmatch(pattern, symbol) for symbol in symbols)

    def is_running_text(self, lines: Sequence[str]) -> bool:
        """Whether lines have punctuation on their words, where the vocabulary has it apart.

        Args:
            lines: The first lines of a corpus.
        """
        if self.unit != "word" or not self._follows_rules:
            return False
        if self.corpus_split == "rules":
            return True
        if self.cut_share and not is_punctuated(lines):  # Its own corpus has unseen words too, such as `3.5` or `Mr.`.
            return False
        words = [word for line in lines for word in plain_symbols(self, line)]
        unseen = (word for word in words if word not in self._ids)
        punctuated = (word for word in unseen if _BEFORE_PUNCTUATION.search(word) and len(self._words(word)) > 1)
        return sum(1 for _ in punctuated) > len(words) / 100

    def _added_token_finder(self, is_wanted: bool = True) -> AddedTokenFinder:
        return AddedTokenFinder(sought_tokens(self) if is_wanted else (), self.lower_case)

    def _corpus_symbols(self, line: str, spelled_out: bool, finder: AddedTokenFinder) -> Sequence[str]:
        return spelled_symbols(self, line) if spelled_out else line_symbols(self, line, finder)

    def _look_up(self, symbols: Iterable[str]) -> list[int]:
        ids, unknown = self._ids, self.unk_token_id
        try:
            return [ids[symbol] for symbol in symbols] if unknown is None else [ids.get(s, unknown) for s in symbols]
        except KeyError as error:
            symbol = error.args[0]
            if self.unit == "byte":
                symbol = next(byte for byte, stand_in in BYTE_SYMBOLS.items() if stand_in == symbol)
            raise ValueError(f"The {self.unit} {symbol!r} is not in the vocabulary, which has no <unk>.") from None

    def _words(self, text: str) -> list[str]:
        """Split text without looking anything up."""
        normalised = self._tokenizer.normalizer.normalize_str(text)
        return [word for word, _ in self._tokenizer.pre_tokenizer.pre_tokenize_str(normalised)]

    def tokenize(
        self, text: str, pair: str | None = None, add_special_tokens: bool = False, **kwargs: object
    ) -> list[str]:
        """Split into symbols. A word that the vocabulary lacks stays itself; only its id is that of `<unk>`.

        Args:
            text: The text.
            pair: A second text.
            add_special_tokens: Whether to put the separator between a pair.
        """
        encodings: Any = self._encode_plus(text, pair, add_special_tokens=add_special_tokens, **kwargs).encodings
        encoding = encodings[0]
        tokens: list[str] = encoding.tokens
        for index, (side, (start, stop)) in enumerate(zip(encoding.sequence_ids, encoding.offsets, strict=True)):
            if tokens[index] == self.unk_token and side is not None:
                source = (text, pair or "")[side][start:stop]
                tokens[index] = source if source == self.unk_token else "".join(self._words(source)) or source
        return tokens

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        """Join symbols into running text.

        Args:
            tokens: Words, characters or the stand-ins of bytes.
        """
        if self.unit != "word":
            return super().convert_tokens_to_string(tokens)
        return join_words(tokens) if self._follows_rules else " ".join(tokens)

    @property
    def _follows_rules(self) -> bool:
        """Whether running text is split into words by the rules, and not at whitespace only."""
        return isinstance(self._tokenizer.pre_tokenizer, pre_tokenizers.Sequence)

    def __getattr__(self, key: str) -> Any:
        value = super().__getattr__(key)
        if value is None and key == "bos_token_id" and self.unit != "word":  # What a text's first symbol follows.
            return self._id_before_line
        if value is not None or key not in ("pad_token", "pad_token_id"):
            return value
        # A new token would need a new embedding, and a real one must not become special.
        unused = (self.eos_token_id, self.unk_token_id, self.vocab_size - 1)
        pad_id = next(candidate for candidate in unused if candidate is not None)
        return pad_id if key == "pad_token_id" else self.convert_ids_to_tokens(pad_id)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load as usual. Files without `encode_newlines` and `separate_pairs` get what suits the model beside them.

        A classifier keeps the encoding that it was trained with, and transformers 4's pickle the one that it had there.
        Any other language model gets the line ends that it was trained on.

        Args:
            pretrained_model_name_or_path: A folder or Hub id.
        """
        config = model_config_beside(pretrained_model_name_or_path, kwargs)
        return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs, model_config=config)

    @classmethod
    def convert_to_native_format(cls, trust_remote_code: bool = False, **kwargs: object) -> dict[str, Any]:
        # `tokenizer.json` is loaded as it is. Without one, transformers 4's pickle is read, and not run.
        pickles = [path for name in ("vocab_pickle", "vocab_torch") if (path := kwargs.pop(name, None))]
        kwargs["pretrained_vocab_file"] = pickles[0] if pickles and kwargs.get("tokenizer_file") is None else None
        config: Any = kwargs.pop("model_config", {})
        is_language_model = "LMHead" in str(config.get("architectures")) and not config.get("finetuning")
        has_line_ends = is_language_model and not kwargs["pretrained_vocab_file"]
        kwargs = {"encode_newlines": has_line_ends, "separate_pairs": False} | without_cut_words(kwargs)
        return {name: value for name, value in kwargs.items() if name not in VERSION_4_OPTIONS}

    @classmethod
    def register_for_auto_class(cls, auto_class: object = "AutoTokenizer") -> None:
        if not is_shipped(cls):  # This class always saves its code. A subclass has to ask.
            super().register_for_auto_class(auto_class)

    def _encode_plus(self, text: Any, text_pair: Any = None, *args: Any, **kwargs: Any) -> BatchEncoding:
        """Overridden because the backend's bare `Exception` does not name the symbol that a vocabulary lacks."""
        for name, value in kwargs.items():  # transformers would ignore a misspelt option.
            if value and name not in _CALL_OPTIONS:
                raise TypeError(f"TransfoXLTokenizer has no option {name!r}.")
        try:
            return super()._encode_plus(text, text_pair, *args, **kwargs)
        except Exception as error:
            if "Missing [UNK]" in str(error):
                for part in _strings([text, text_pair]):
                    self._look_up(self._words(part))
            raise

    def _decode(
        self, token_ids: int | list[int], skip_special_tokens: bool = False, *args: object, **kwargs: object
    ) -> str:
        """Overridden because it would ask the backend, whose decoders cannot pair quotation marks."""
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        tokens = self.convert_ids_to_tokens(ids, skip_special_tokens)
        return self.convert_tokens_to_string([token for token in tokens if token is not None])

    def _save_pretrained(self, save_directory: Any, file_names: tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
        """Overridden to add the code for `trust_remote_code=True`, after the folder is made and before it is pushed."""
        code = save_code(Path(__file__), Path(save_directory), "tokenization_transfo_xl")
        config = Path(file_names[0])  # Only now is the code's name known, since a user's own file may have it.
        settings = json.loads(config.read_bytes())
        if self._auto_class is None:
            settings["auto_map"] = {"AutoTokenizer": [f"{code.stem}.TransfoXLTokenizer", None]}
        config.write_text(json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")
        return super()._save_pretrained(save_directory, (*file_names, str(code)), *args, **kwargs)


def _strings(nested: Any) -> Iterable[str]:
    if isinstance(nested, str):
        return [nested]
    return [string for item in nested or () for string in _strings(item)]
