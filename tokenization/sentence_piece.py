"""Sentence Piece models of all four types, as `tokenizers` pipelines that give the same ids."""

import json
import math
import re
import unicodedata
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from .damaged_files import character_map_of, checked_character_map, refuse_lfs_pointer
from .original_encoding import WORD_START, Segmenter, with_comma_penalty

WHITESPACE = r"[\s\x1c-\x1f]"
"""What Python splits at. Only a `tokenizer.json` that we saved has this pattern."""
CONTROL_SYMBOLS = ("<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "<eod>")
"""XLNet's ids 0 to 7. Sentence Piece never finds these in text."""
SPARE_SPACES = "^ +| +$| (?= )"
Piece = ModelProto.SentencePiece


@dataclass(frozen=True)
class PieceModel:
    """A vocabulary: how it segments normalised text, and the table by which Sentence Piece normalises."""

    backend: Tokenizer
    character_map: bytes | None

    @classmethod
    def from_scores(cls, vocab: list[tuple[str, float]], unk_id: int, character_map: bytes | None) -> Self:
        """A unigram model with XLNet's settings."""
        return cls(_pipeline(models.Unigram(with_comma_penalty(vocab, penalised=True), unk_id)), character_map)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        refuse_lfs_pointer(path)
        return cls.from_proto(path.read_bytes(), str(path))

    @classmethod
    def from_proto(cls, serialised: bytes, name: str) -> Self:
        """The content of a `spiece.model`, which `name` stands for in messages."""
        proto = _parse(serialised, name)
        spec, unknown = proto.trainer_spec, proto.trainer_spec.unk_id
        ids = {piece.piece: index for index, piece in enumerate(proto.pieces)}
        whole = [piece.piece for piece in proto.pieces if piece.type == Piece.USER_DEFINED]
        model: models.Model
        if spec.model_type == TrainerSpec.UNIGRAM:
            scores = with_comma_penalty([(piece.piece, piece.score) for piece in proto.pieces], penalised=True)
            model, whole = models.Unigram(scores, unknown, spec.byte_fallback), []
        elif spec.model_type == TrainerSpec.WORD:
            model, whole = models.WordLevel(ids, proto.pieces[unknown].piece), []
        else:  # A model of characters has no merges. `ignore_merges` looks the user's symbols up whole.
            options = {"fuse_unk": True, "byte_fallback": spec.byte_fallback, "ignore_merges": True}
            model = models.BPE(ids, _merges(proto), unk_token=proto.pieces[unknown].piece, **options)
        backend = _pipeline(model, whole, proto.normalizer_spec.add_dummy_prefix)
        if spec.byte_fallback:
            backend.decoder = decoders.Sequence([decoders.ByteFallback(), backend.decoder])
        return cls(backend, proto.normalizer_spec.precompiled_charsmap or None)

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> Self:
        """The content of a `tokenizer.json`, without its added tokens."""
        model, character_map = state["model"], character_map_of(state)
        backend = Tokenizer.from_str(json.dumps(state | {"added_tokens": [], "normalizer": None}))
        is_plain = isinstance(model["vocab"], list) and not model.get("byte_fallback")
        if is_plain and SPARE_SPACES not in str(state["pre_tokenizer"]):  # The pipelines of transformers are not exact.
            exact = cls.from_scores(model["vocab"], model.get("unk_id") or 0, None).backend
            backend.model, backend.pre_tokenizer, backend.decoder = exact.model, exact.pre_tokenizer, exact.decoder
        return cls(backend, character_map)

    def normalizer(self, lower_case: bool, keep_accents: bool) -> normalizers.Normalizer:
        steps = cleaning_steps(lower_case, keep_accents)
        if self.character_map:
            # `Precompiled` works on one grapheme of at most five bytes, so it cannot compose Hangul or kana.
            steps += [normalizers.Precompiled(self.character_map), normalizers.NFC()]
        return normalizers.Sequence(steps)


def unigram_segmenter(model: dict[str, Any]) -> Segmenter | None:
    """Sentence Piece itself, for the `model` of a `tokenizer.json`. Only a unigram model sums scores, and needs it."""
    if model["type"] != "Unigram" or model.get("byte_fallback"):
        return None
    proto = ModelProto()
    proto.normalizer_spec.add_dummy_prefix = proto.normalizer_spec.remove_extra_whitespaces = False
    for index, (piece, score) in enumerate(with_comma_penalty(model["vocab"], penalised=False)):
        # The file has no types of pieces, but only the special ones have no score.
        kind = Piece.NORMAL if score else Piece.CONTROL if piece in CONTROL_SYMBOLS else Piece.USER_DEFINED
        proto.pieces.add(piece=piece, score=score, type=Piece.UNKNOWN if index == model["unk_id"] else kind)
    try:
        return partial(_pieces, SentencePieceProcessor(model_proto=proto.SerializeToString()))
    except RuntimeError:  # Sentence Piece did not make this vocabulary. It may list a piece twice, for example.
        return None


def _pieces(processor: SentencePieceProcessor, text: str) -> list[str]:
    return list(processor.encode(text, out_type=str))


def cleaning_steps(lower_case: bool, keep_accents: bool) -> list[normalizers.Normalizer]:
    """The preprocessing of XLNet's authors, ahead of Sentence Piece's own."""
    steps: list[normalizers.Normalizer] = [
        normalizers.Replace(Regex(WHITESPACE), " "),
        normalizers.Replace(Regex("``|''"), '"'),
    ]
    if not keep_accents:
        steps += [normalizers.NFKD(), normalizers.Replace(Regex(_combining_marks()), "")]
    if lower_case:  # Python lower-cases a word's last sigma to the final form.
        steps += [normalizers.Replace(Regex(r"(?<=\p{Cased})Σ(?!\p{Cased})"), "ς"), normalizers.Lowercase()]
    return steps


@cache
def _combining_marks() -> str:
    """What Python counts as combining. `StripAccents` would also take the vowel signs of Indic scripts."""
    return "[" + "".join(filter(unicodedata.combining, map(chr, range(0x20000)))) + "]"


def _parse(serialised: bytes, name: str) -> Any:
    proto, damaged = ModelProto(), f"{name} is truncated, corrupt or not a Sentence Piece model."
    try:
        proto.ParseFromString(serialised)
        if proto.normalizer_spec.precompiled_charsmap:
            checked_character_map(proto.normalizer_spec.precompiled_charsmap)
        SentencePieceProcessor().LoadFromSerializedProto(serialised)  # It checks the pieces.
    except (DecodeError, RuntimeError, ValueError, IndexError) as error:
        raise ValueError(damaged) from error
    spec, texts = proto.trainer_spec, [piece.piece for piece in proto.pieces]
    has_unknown = 0 <= spec.unk_id < len(texts) and proto.pieces[spec.unk_id].type == Piece.UNKNOWN
    are_whole = all(isinstance(piece.piece, str) and math.isfinite(piece.score) for piece in proto.pieces)
    if not (proto.HasField("normalizer_spec") and has_unknown and are_whole):
        raise ValueError(damaged)
    unsupported = {
        "treat_whitespace_as_suffix": spec.treat_whitespace_as_suffix,
        "pieces that span several words": any(WORD_START in text.lstrip(WORD_START) for text in texts),
        "bytes for unknown words": spec.byte_fallback and spec.model_type == TrainerSpec.WORD,
        "unused pieces": any(piece.type == Piece.UNUSED for piece in proto.pieces),
    }
    if features := [feature for feature, is_used in unsupported.items() if is_used]:
        raise ValueError(f"{name} is a Sentence Piece model with {features[0]}, which XLNetTokenizer cannot follow.")
    return proto


def _merges(proto: Any) -> list[tuple[str, str]]:
    """Sentence Piece joins any two neighbours that make a piece, the best-scoring piece first."""
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == Piece.NORMAL}
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _pipeline(model: models.Model, whole: list[str] | None = None, marks_first_word: bool = True) -> Tokenizer:
    """Split into words, cut out the symbols that stay `whole`, and segment the rest with `model`."""
    if marks_first_word:
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    else:
        steps = [pre_tokenizers.Split(Regex(SPARE_SPACES), "removed"), pre_tokenizers.Metaspace(prepend_scheme="never")]
    if whole:
        longest_first = sorted(whole, key=len, reverse=True)
        steps.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, longest_first))), "isolated"))
    if not isinstance(model, models.WordLevel):
        # The model would find control symbols in text, so a cut before their last character hides them.
        last_character = "(?<=" + "|".join(re.escape(symbol[:-1]) for symbol in CONTROL_SYMBOLS) + ")>"
        steps.append(pre_tokenizers.Split(Regex(last_character), "merged_with_next"))
    backend = Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.Metaspace()
    return backend
