"""XLNet's tokenizer, which gives the ids of the authors' code."""

import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import sentencepiece
import transformers
from tokenizers import AddedToken, normalizers, processors
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES  # type: ignore[attr-defined]
from transformers.tokenization_utils_base import VERY_LARGE_INTEGER

from .base import NO_LENGTH_LIMIT, RecurrentTokenizer
from .batch_encoder import BatchEncoder
from .original_encoding import WORD_START, OriginalEncoder
from .sentence_piece import CONTROL_SYMBOLS, WHITESPACE, PieceModel, cleaning_steps

SPECIAL_TOKENS = {
    "unk_token": "<unk>",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "cls_token": "<cls>",
    "sep_token": "<sep>",
    "pad_token": "<pad>",
    "mask_token": "<mask>",
}
USER_SYMBOLS = ("<eop>", ".", "(", ")", '"', "-", "–", "£", "€")
WHERE_TO_LOOK = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
PADDING_SEGMENT = 3
MAX_TRAINING_SENTENCES = 1_000_000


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
        self.do_lower_case, self.keep_accents = options["do_lower_case"], options["keep_accents"]
        self.remove_space = options["remove_space"]
        if (options.get("sp_model_kwargs") or {}).get("enable_sampling"):
            raise ValueError("XLNetTokenizer does not sample segmentations. Remove sp_model_kwargs.")
        if _was_saved_by_version_5(options):
            stock = transformers.XLNetTokenizer
            self._tokenizer = stock(**stock.convert_to_native_format(**options)).backend_tokenizer
            self.encoder_class = BatchEncoder
            options.setdefault("model_input_names", stock.model_input_names)
            _take_pieces(vocab, options)  # For the added tokens, and to remove the file from the options.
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
    def from_text(cls, lines: Iterable[str], vocab_size: int = 32_000, lower_case: bool = False) -> Self:
        """Train a unigram vocabulary with the paper's settings and XLNet's special ids.

        Args:
            lines: The text, a sentence or a paragraph at a time.
            vocab_size: The most pieces to learn.
            lower_case: Whether the tokenizer lower-cases.
        """
        cleaner = normalizers.Sequence(cleaning_steps(lower_case, keep_accents=False))
        trained = io.BytesIO()
        try:
            sentencepiece.set_random_generator_seed(0)
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=(cleaner.normalize_str(line) for line in lines if line.strip()),
                model_writer=trained,
                vocab_size=vocab_size,
                hard_vocab_limit=False,
                character_coverage=0.99995,
                control_symbols=list(CONTROL_SYMBOLS[3:]),
                user_defined_symbols=list(USER_SYMBOLS),
                input_sentence_size=MAX_TRAINING_SENTENCES,
                max_sentence_length=2**20,
                minloglevel=2,
            )
        except RuntimeError as error:
            raise ValueError(f"Could not train {vocab_size} pieces on this text: {error}") from error
        return cls(PieceModel.from_proto(trained.getvalue(), "The trained vocabulary"), do_lower_case=lower_case)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load as usual. For another architecture, such as KoBERT, `AutoTokenizer` still gives transformers' class.

        Args:
            pretrained_model_name_or_path: A folder or Hub id.
        """
        if kwargs.get("_from_auto") and cls is XLNetTokenizer:
            where = {name: kwargs[name] for name in WHERE_TO_LOOK if name in kwargs}
            config = transformers.PreTrainedConfig.get_config_dict(pretrained_model_name_or_path, **where)[0]
            if config.get("model_type") in CONFIG_MAPPING_NAMES and '"xlnet"' not in json.dumps(config):
                return transformers.XLNetTokenizer.from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    def _save_pretrained(self, save_directory: Any, file_names: tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
        """Overridden to write the settings as plain transformers needs them."""
        path, model_config = Path(file_names[0]), Path(save_directory, "config.json")
        settings = json.loads(path.read_bytes())
        if settings.get("model_max_length") == NO_LENGTH_LIMIT:  # It would pad each text to a million tokens.
            settings["model_max_length"] = VERY_LARGE_INTEGER
        is_language_model = model_config.is_file() and b"XLNetLMHeadModel" in model_config.read_bytes()
        if is_language_model and settings.get("model_input_names") == XLNetTokenizer.model_input_names:
            del settings["model_input_names"]  # Its `generate` crashes on segment ids. Here they are the default.
        path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        return super()._save_pretrained(save_directory, file_names, *args, **kwargs)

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


def _was_saved_by_version_5(options: dict[str, Any]) -> bool:
    """Only version 5 writes `backend`, and only we write our normalizer."""
    file = options.get("tokenizer_file")
    return bool(options.get("backend") and file) and json.dumps(WHITESPACE).encode() not in Path(str(file)).read_bytes()


def _take_pieces(
    vocab: list[tuple[str, float]] | str | Path | PieceModel | None, options: dict[str, Any]
) -> PieceModel:
    """The vocabulary, wherever it was given. What it takes from `options` is removed there."""
    character_map = options.pop("_spm_precompiled_charsmap", None)
    if file := options.pop("tokenizer_file", None):
        state = json.loads(Path(file).read_bytes())
        added = {token.pop("id"): AddedToken(**token) for token in state["added_tokens"]}
        options.setdefault("added_tokens_decoder", added)
        return PieceModel.from_json(state)
    vocab = vocab or options.get("vocab_file")
    if isinstance(vocab, (str, Path)):
        return PieceModel.from_proto(Path(vocab).read_bytes(), str(vocab))
    if isinstance(vocab, list):
        return PieceModel.from_scores(vocab, options["unk_id"], character_map)
    if not isinstance(vocab, PieceModel):
        raise ValueError("XLNetTokenizer needs a vocabulary: tokenizer.json or spiece.model.")
    return vocab
