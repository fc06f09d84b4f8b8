"""XLNet's tokenizer, which gives the ids of the authors' code."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import transformers
from tokenizers import AddedToken, processors
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES  # type: ignore[attr-defined]
from transformers.tokenization_utils_base import VERY_LARGE_INTEGER

from ..modeling.plain_guard import guarded, unguarded, what_stock_lacks
from .base import NO_LENGTH_LIMIT, RecurrentTokenizer, model_config_beside
from .batch_encoder import BatchEncoder
from .damaged_files import check_file, read_json_object
from .original_encoding import WORD_START, OriginalEncoder, Segmenter
from .piece_training import train_pieces
from .sentence_piece import WHITESPACE, PieceModel, unigram_segmenter

SPECIAL_TOKENS = {
    "unk_token": "<unk>",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "cls_token": "<cls>",
    "sep_token": "<sep>",
    "pad_token": "<pad>",
    "mask_token": "<mask>",
}
PADDING_SEGMENT = 3


class XLNetTokenizer(RecurrentTokenizer, transformers.XLNetTokenizer):
    """A Sentence Piece vocabulary of any type. It pads on the left and returns segment ids.

    One that transformers 5 saved encodes exactly as it did there, without segment ids, since its model learned that.

    Literals such as `<sep>` in a text are special tokens, as everywhere in transformers. `split_special_tokens=True`
    reads them as plain text, as the original does.

    Args:
        vocab: Unigram pieces and their scores, or the path of a `spiece.model`, which may also be given as
            `vocab_file`. `tokenizer_file` takes a `tokenizer.json`.
        *positional: The options below by position, in the order of transformers 5 or 4: `XLNetTokenizer(path, True)`
            lower-cases.
        unk_id: Where `<unk>` is in a list of pieces.
        do_lower_case: Whether to lower-case the text.
        remove_space: Has no effect, since Sentence Piece collapses whitespace in any case.
        keep_accents: Whether `é` stays as it is, or becomes `e`.
        **kwargs: Those of every transformers tokenizer, such as `padding_side` and the special tokens.
    """

    vocab_files_names = {"vocab_file": "spiece.model", "tokenizer_file": "tokenizer.json"}
    model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    padding_side = "left"
    encoder_class: type[BatchEncoder] = OriginalEncoder

    def __init__(
        self,
        vocab: list[tuple[str, float]] | str | Path | PieceModel | None = None,
        *positional: object,
        unk_id: int = 0,
        do_lower_case: bool = False,
        remove_space: bool = True,
        keep_accents: bool = False,
        **kwargs: object,
    ) -> None:
        named = {"unk_id": unk_id, "do_lower_case": do_lower_case, "remove_space": remove_space}
        options: dict[str, Any] = {**SPECIAL_TOKENS, **named, "keep_accents": keep_accents, **kwargs}
        options |= _by_name(positional)
        options["padding_side"] = unguarded(options.get("padding_side", self.padding_side))
        self.do_lower_case, self.keep_accents = options["do_lower_case"], options["keep_accents"]
        self.remove_space = options["remove_space"]
        if (options.get("sp_model_kwargs") or {}).get("enable_sampling"):
            raise ValueError("XLNetTokenizer does not sample segmentations. Remove sp_model_kwargs.")
        is_ours = _has_our_normalizer(options)
        # A folder from an earlier release lacks this setting, and keeps its ids. A bare list is not Sentence Piece's.
        is_new = not (is_ours or isinstance(vocab, list) or options.get("tokenizer_object"))
        self.exact_ties = bool(options.setdefault("exact_ties", is_new))
        if options.get("backend") and options.get("tokenizer_file") and not is_ours:  # Only version 5 writes `backend`.
            stock, given = transformers.XLNetTokenizer, dict(options)
            _take_pieces(vocab, options)  # It checks the file, takes the added tokens, and removes the option.
            self._tokenizer = stock(**stock.convert_to_native_format(**given)).backend_tokenizer
            self.encoder_class = BatchEncoder
            options.setdefault("model_input_names", stock.model_input_names)
        elif options.get("tokenizer_object") is None:
            pieces = _take_pieces(vocab, options)
            self._tokenizer = pieces.backend
            self._tokenizer.normalizer = pieces.normalizer(self.do_lower_case, self.keep_accents)
        if isinstance(options["mask_token"], str):
            options["mask_token"] = AddedToken(options["mask_token"], lstrip=True, special=True)
        options.setdefault("model_input_names", self.model_input_names)  # So it is saved, and transformers reads it.
        extra = options.pop("additional_special_tokens", None) or options.get("extra_special_tokens")
        super().__init__(**options | {"extra_special_tokens": extra or ["<eop>", "<eod>"]})
        self._pad_token_type_id = PADDING_SEGMENT
        sep, cls = self.sep_token, self.cls_token
        self._tokenizer.post_processor = processors.TemplateProcessing(
            single=f"$A:0 {sep}:0 {cls}:2",
            pair=f"$A:0 {sep}:0 $B:1 {sep}:1 {cls}:2",
            special_tokens=[(sep, self.sep_token_id), (cls, self.cls_token_id)],
        )

    @classmethod
    def from_text(
        cls, lines: Iterable[str], vocab_size: int = 32_000, lower_case: bool = False, *, grow: bool = False
    ) -> Self:
        """Train a unigram vocabulary with XLNet's special ids. Every character of the text gets a piece.

        Unless the text is all ASCII, the tokenizer keeps accents and other marks, and does no Unicode normalisation.

        Args:
            lines: The text, a sentence or a paragraph at a time.
            vocab_size: The most pieces to learn.
            lower_case: Whether the tokenizer lower-cases.
            grow: Learn more pieces if single characters would fill over half of the vocabulary, as in Chinese.
        """
        pieces, keep_accents = train_pieces(lines, vocab_size, lower_case, grow)
        return cls(pieces, do_lower_case=lower_case, keep_accents=keep_accents)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load as usual. For another architecture, such as KoBERT, `AutoTokenizer` still gives transformers' class.

        Args:
            pretrained_model_name_or_path: A folder or Hub id.
        """
        if kwargs.get("_from_auto") and cls is XLNetTokenizer:
            config = model_config_beside(pretrained_model_name_or_path, kwargs)
            if config.get("model_type") in CONFIG_MAPPING_NAMES and '"xlnet"' not in json.dumps(config):
                return transformers.XLNetTokenizer.from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    def _save_pretrained(self, save_directory: Any, file_names: tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
        """Overridden to write the settings as plain transformers needs them."""
        path, model_config = Path(file_names[0]), Path(save_directory, "config.json")
        settings = json.loads(path.read_bytes())
        if settings.get("model_max_length") == NO_LENGTH_LIMIT:  # It would pad each text to a million tokens.
            settings["model_max_length"] = VERY_LARGE_INTEGER
        model = json.loads(model_config.read_bytes()) if model_config.is_file() else {}
        is_language_model = "XLNetLMHeadModel" in (model.get("architectures") or ())
        if is_language_model and settings.get("model_input_names") == XLNetTokenizer.model_input_names:
            del settings["model_input_names"]  # Its `generate` crashes on segment ids. Here they are the default.
        side = settings["padding_side"]
        if self.keep_accents and self.encoder_class is OriginalEncoder:
            settings["padding_side"] = guarded(side, "a tokenizer that keeps accents")
        elif model.get("model_type") == "xlnet" and what_stock_lacks(model, side) != what_stock_lacks(model):
            settings["padding_side"] = guarded(side, "a classifier whose pooling skips padding on this side")
        path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        return super()._save_pretrained(save_directory, file_names, *args, **kwargs)

    @cached_property
    def _segmenter(self) -> Segmenter | None:
        return unigram_segmenter(json.loads(self._tokenizer.model.__getstate__())) if self.exact_ties else None

    def _new_encoder(self, keeps_overflow: bool) -> BatchEncoder:
        if self.encoder_class is BatchEncoder:
            return super()._new_encoder(keeps_overflow)
        return OriginalEncoder(self._tokenizer, lambda: self._plain_backend, keeps_overflow, self._segmenter)

    def _are_tokens(self, strings: Sequence[Any]) -> bool:
        """The first piece of a text has the mark for the start of a word, and a text in a batch has none."""
        return super()._are_tokens(strings) and any(string.startswith(WORD_START) for string in strings)

    def _with_special_tokens(self, ids: Any) -> Any:
        return self.build_inputs_with_special_tokens(ids)

    @classmethod
    def convert_to_native_format(cls, trust_remote_code: bool = False, **kwargs: object) -> dict[str, Any]:
        return kwargs  # `__init__` reads the files, and does not mistake a damaged one for another format.

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        """`A <sep> <cls>` or `A <sep> B <sep> <cls>`, as in transformers 4.

        Args:
            token_ids_0: The ids of the first text.
            token_ids_1: The ids of the second text, if any.
        """
        second = [] if token_ids_1 is None else [*token_ids_1, self.sep_token_id]
        return [*token_ids_0, self.sep_token_id, *second, self.cls_token_id]

    def create_token_type_ids_from_sequences(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        """The segment ids that go with `build_inputs_with_special_tokens`.

        Args:
            token_ids_0: The ids of the first text.
            token_ids_1: The ids of the second text, if any.
        """
        return [0] * (len(token_ids_0) + 1) + [1] * (0 if token_ids_1 is None else len(token_ids_1) + 1) + [2]


XLNetTokenizerFast = XLNetTokenizer
"""transformers 4's name."""


def _by_name(positional: tuple[object, ...]) -> dict[str, Any]:
    """The second argument is `unk_id` in version 5, and in version 4 `do_lower_case` or the fast class's file."""
    names = ["do_lower_case", "remove_space", "keep_accents"]
    if positional and not isinstance(positional[0], bool):
        names.insert(0, "unk_id" if isinstance(positional[0], int) else "tokenizer_file")
    if len(positional) > len(names):
        raise TypeError("XLNetTokenizer takes the arguments after keep_accents by name only.")
    return dict(zip(names, positional, strict=False))


def _has_our_normalizer(options: dict[str, Any]) -> bool:
    file = options.get("tokenizer_file")
    return bool(file) and json.dumps(WHITESPACE).encode() in Path(str(file)).read_bytes()


def _read_pieces(file: Path) -> tuple[PieceModel, dict[int, AddedToken]]:
    state = read_json_object(file)
    added = {token.pop("id"): AddedToken(**token) for token in state["added_tokens"]}
    return PieceModel.from_json(state), added


def _take_pieces(
    vocab: list[tuple[str, float]] | str | Path | PieceModel | None, options: dict[str, Any]
) -> PieceModel:
    """The vocabulary, wherever it was given. What it takes from `options` is removed there."""
    character_map = options.pop("_spm_precompiled_charsmap", None)
    if file := options.pop("tokenizer_file", None):
        pieces, added = check_file(Path(file), _read_pieces)
        options.setdefault("added_tokens_decoder", added)
        return pieces
    vocab = vocab or options.get("vocab_file")
    if isinstance(vocab, (str, Path)):
        return PieceModel.from_file(Path(vocab))
    if isinstance(vocab, list):
        return PieceModel.from_scores(vocab, options["unk_id"], character_map)
    if not isinstance(vocab, PieceModel):
        raise ValueError("XLNetTokenizer needs a vocabulary: tokenizer.json or spiece.model.")
    return vocab
