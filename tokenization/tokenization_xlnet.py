"""XLNet's tokenizer, which gives the ids of the authors' code."""

import io
import re
import unicodedata
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import sentencepiece
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from .original_encoding import OriginalEncoder, unpenalised_copy, with_comma_penalty
from .unlimited import UnlimitedTokenizer

SPECIAL_TOKENS = {
    "unk_token": "<unk>",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "cls_token": "<cls>",
    "sep_token": "<sep>",
    "pad_token": "<pad>",
    "mask_token": "<mask>",
}
CONTROL_SYMBOLS = (*SPECIAL_TOKENS.values(), "<eod>")
"""Ids 0 to 7. Sentence Piece never finds these in text."""
USER_SYMBOLS = ("<eop>", ".", "(", ")", '"', "-", "–", "£", "€")
PADDING_SEGMENT = 3
MAX_TRAINING_SENTENCES = 1_000_000


@cache
def _combining_marks() -> str:
    """What Python counts as combining. `StripAccents` would also take the vowel signs of Indic scripts."""
    return "[" + "".join(filter(unicodedata.combining, map(chr, range(0x20000)))) + "]"


def _cleaning_steps(lower_case: bool, keep_accents: bool) -> list[normalizers.Normalizer]:
    """The authors' preprocessing, ahead of Sentence Piece's own."""
    steps: list[normalizers.Normalizer] = [
        normalizers.Replace(Regex(r"[\s\x1c-\x1f]"), " "),
        normalizers.Replace(Regex("``|''"), '"'),
    ]
    if not keep_accents:
        steps += [normalizers.NFKD(), normalizers.Replace(Regex(_combining_marks()), "")]
    if lower_case:  # Python lower-cases a word's last sigma to the final form.
        steps += [normalizers.Replace(Regex(r"(?<=\p{Cased})Σ(?!\p{Cased})"), "ς"), normalizers.Lowercase()]
    return steps


def _read_sentencepiece(serialised: bytes, name: str) -> dict[str, Any]:
    model = sentencepiece_model_pb2.ModelProto()
    try:
        model.ParseFromString(serialised)
    except DecodeError as error:
        raise ValueError(f"{name} is truncated, corrupt or not a Sentence Piece model.") from error
    if not model.HasField("normalizer_spec") or model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
        raise ValueError(f"{name} is truncated, or not a unigram Sentence Piece model.")
    return {
        "vocab": [(piece.piece, piece.score) for piece in model.pieces],
        "unk_id": model.trainer_spec.unk_id,
        "_spm_precompiled_charsmap": model.normalizer_spec.precompiled_charsmap or None,
    }


class XLNetTokenizer(UnlimitedTokenizer):
    """A unigram Sentence Piece vocabulary. It pads on the left and returns segment ids.

    Literals such as `<sep>` in a text are special tokens, as everywhere in transformers. `split_special_tokens=True`
    reads them as plain text, as the original does.

    Args:
        vocab: The pieces and their scores, or the path of a `spiece.model`, which may also be given as `vocab_file`.
        remove_space: Has no effect, since Sentence Piece collapses whitespace in any case.
    """

    vocab_files_names = {"vocab_file": "spiece.model", "tokenizer_file": "tokenizer.json"}
    model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    padding_side = "left"
    model: Any = models.Unigram

    def __init__(
        self,
        vocab: list[tuple[str, float]] | str | Path | None = None,
        unk_id: int = 0,
        do_lower_case: bool = False,
        remove_space: bool = True,
        keep_accents: bool = False,
        _spm_precompiled_charsmap: bytes | None = None,
        **kwargs: Any,
    ) -> None:
        vocab = vocab or kwargs.get("vocab_file")
        if isinstance(vocab, (str, Path)):
            found = _read_sentencepiece(Path(vocab).read_bytes(), str(vocab))
            vocab, unk_id, _spm_precompiled_charsmap = found.values()
        if not isinstance(vocab, list) and kwargs.get("tokenizer_object") is None:
            raise ValueError("XLNetTokenizer needs a vocabulary: tokenizer.json or spiece.model.")
        self.do_lower_case, self.remove_space, self.keep_accents = do_lower_case, remove_space, keep_accents
        if isinstance(vocab, list):
            self._tokenizer = self._backend(vocab, unk_id, _spm_precompiled_charsmap)
        kwargs = {**SPECIAL_TOKENS, **kwargs}
        if isinstance(kwargs["mask_token"], str):
            kwargs["mask_token"] = AddedToken(kwargs["mask_token"], lstrip=True, special=True)
        extra = kwargs.pop("additional_special_tokens", None) or kwargs.get("extra_special_tokens")
        kwargs["extra_special_tokens"] = extra or ["<eop>", "<eod>"]
        super().__init__(
            unk_id=unk_id, do_lower_case=do_lower_case, remove_space=remove_space, keep_accents=keep_accents, **kwargs
        )
        self._pad_token_type_id = PADDING_SEGMENT
        sep, cls = self.sep_token, self.cls_token
        self._tokenizer.post_processor = processors.TemplateProcessing(
            single=f"$A:0 {sep}:0 {cls}:2",
            pair=f"$A:0 {sep}:0 $B:1 {sep}:1 {cls}:2",
            special_tokens=[(sep, self.sep_token_id), (cls, self.cls_token_id)],
        )

    def _backend(self, vocab: list[tuple[str, float]], unk_id: int, character_map: bytes | None) -> Tokenizer:
        backend = Tokenizer(models.Unigram(with_comma_penalty(vocab, penalised=True), unk_id=unk_id))
        steps = _cleaning_steps(self.do_lower_case, self.keep_accents)
        if character_map:
            steps.append(normalizers.Precompiled(character_map))
        # `Precompiled` works on one grapheme of at most five bytes, so it cannot compose Hangul or kana.
        backend.normalizer = normalizers.Sequence([*steps, normalizers.NFC()])
        # The unigram model would find control symbols in text, so a cut before their last character hides them.
        last_character = "(?<=" + "|".join(re.escape(symbol[:-1]) for symbol in CONTROL_SYMBOLS) + ")>"
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.WhitespaceSplit(),
                pre_tokenizers.Metaspace(),
                pre_tokenizers.Split(Regex(last_character), "merged_with_next"),
            ]
        )
        backend.decoder = decoders.Metaspace()
        return backend

    @classmethod
    def from_text(cls, lines: Iterable[str], vocab_size: int = 32_000, lower_case: bool = False) -> Self:
        """Train a vocabulary of at most `vocab_size` pieces with the paper's settings and XLNet's special ids."""
        cleaner = normalizers.Sequence(_cleaning_steps(lower_case, keep_accents=False))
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
        return cls(**_read_sentencepiece(trained.getvalue(), "The trained vocabulary"), do_lower_case=lower_case)

    @classmethod
    def _convert_from_sentencepiece(cls, vocab_file: str, local_kwargs: dict[str, Any]) -> dict[str, Any]:
        return local_kwargs  # `__init__` reads the file, and does not mistake a damaged one for another format.

    @cached_property
    def _unpenalised(self) -> Tokenizer:
        return unpenalised_copy(self._tokenizer)

    def _add_tokens(self, *args: Any, **kwargs: Any) -> int:
        vars(self).pop("_unpenalised", None)
        return super()._add_tokens(*args, **kwargs)

    def _encode_plus(self, *args: Any, **kwargs: Any) -> Any:
        # transformers has no hook between segmenting and truncating, so a twin with a stand-in backend is called.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _tokenizer=OriginalEncoder(self._tokenizer, lambda: self._unpenalised))
        return super(XLNetTokenizer, twin)._encode_plus(*args, **kwargs)
