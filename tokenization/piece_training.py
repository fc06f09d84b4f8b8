"""Training a Sentence Piece vocabulary that can spell every text that it was trained on."""

import io
import random
from collections.abc import Iterable

import sentencepiece
from tokenizers import normalizers

from .original_encoding import WORD_START
from .sentence_piece import CONTROL_SYMBOLS, PieceModel, cleaning_steps

USER_SYMBOLS = ("<eop>", ".", "(", ")", '"', "-", "–", "£", "€")
MAX_SAMPLE_CHARACTERS = 2**26
"""The trainer takes some twenty bytes of RAM for each character, so a larger corpus is sampled."""
MAX_SENTENCE = 4096
"""The trainer's float32 sums lose their precision on a longer text without spaces."""


def train_pieces(lines: Iterable[str], vocab_size: int, lower_case: bool, grow: bool) -> tuple[PieceModel, bool]:
    """The vocabulary, and whether it needs `keep_accents`.

    XLNet's own normalisation suits English. Elsewhere it merges different words: it removes the marks of Japanese,
    Thai, Hindi and Vietnamese, and replaces Chinese punctuation. So only ASCII text, which it leaves as it is, gets it.
    """
    cleaner = normalizers.Sequence(cleaning_steps(lower_case, keep_accents=True))
    sentences, alphabet = _sample(cleaner.normalize_str(part) for line in lines for part in _sentences(line))
    is_ascii = all(" " <= character <= "~" for character in alphabet)
    needed = len({*CONTROL_SYMBOLS, *USER_SYMBOLS, WORD_START, *alphabet} - {" "})
    if grow:
        vocab_size = max(vocab_size, 2 * needed)
    elif needed > vocab_size:
        raise ValueError(
            f"{vocab_size:,} pieces are too few: the characters of this text and the special tokens need {needed:,}."
        )
    trained = io.BytesIO()
    try:
        sentencepiece.set_random_generator_seed(0)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences + _sentences(" ".join(sorted(alphabet)))),
            model_writer=trained,
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="nmt_nfkc" if is_ascii else "identity",
            control_symbols=list(CONTROL_SYMBOLS[3:]),
            user_defined_symbols=list(USER_SYMBOLS),
            max_sentence_length=4 * MAX_SENTENCE,
            minloglevel=2,
        )
    except RuntimeError as error:
        raise ValueError(f"Could not train {vocab_size} pieces on this text: {error}") from error
    return PieceModel.from_proto(trained.getvalue(), "The trained vocabulary"), not is_ascii


def _sentences(line: str) -> list[str]:
    return [line[start : start + MAX_SENTENCE] for start in range(0, len(line), MAX_SENTENCE)]


def _sample(sentences: Iterable[str]) -> tuple[list[str], set[str]]:
    """An even sample of bounded size, and the characters of all sentences."""
    draw, share, size = random.Random(0), 1.0, 0
    sample: list[str] = []
    alphabet: set[str] = set()
    for sentence in filter(str.strip, sentences):
        alphabet.update(sentence)
        if draw.random() < share:
            sample.append(sentence)
            size += len(sentence)
        if size > MAX_SAMPLE_CHARACTERS:
            share, sample = share * 0.9, [kept for kept in sample if draw.random() < 0.9]
            size = sum(map(len, sample))
    return sample, alphabet
