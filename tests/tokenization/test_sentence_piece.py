"""XLNet's tokenizer against Sentence Piece itself, on models that it trained."""

import io
import random

import pytest
import sentencepiece
from helpers import shared, story
from transformers import AutoTokenizer

import transformers_xl as xl
from transformers_xl.tokenization.piece_training import USER_SYMBOLS
from transformers_xl.tokenization.sentence_piece import CONTROL_SYMBOLS
from transformers_xl.tokenization.tokenization_xlnet import XLNetTokenizerFast

XLNET = {"control_symbols": list(CONTROL_SYMBOLS[3:]), "user_defined_symbols": [*USER_SYMBOLS, "mill", "miller"]}
DRAW = random.Random(0)
PROTEINS = [DRAW.choice(["", " "]).join(DRAW.choices("AAALLGVK", k=30)) for _ in range(100)]
LINES = story(100).splitlines() + PROTEINS
PARTS = [
    *" ".join(LINES[:40]).split(),
    *"ALGVK" * 5,
    *[" "] * 100,
    "  ",
    "東",
    "京",
    "Z",
    "(",
    "-",
    "<eop>",
    "<sep>",
    "ﬁ",
]
TEXTS = ["", " ", *PROTEINS[:9], *("".join(DRAW.choices(PARTS, k=DRAW.randrange(1, 30))) for _ in range(300))]


def train(folder, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, hard_vocab_limit=False, minloglevel=2, **options
    )
    (folder / "spiece.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize(
    "options", [XLNET, {"add_dummy_prefix": False}, {"byte_fallback": True}], ids=lambda o: [*o][0]
)
@pytest.mark.parametrize("kind", ["bpe", "word", "char"])
def test_every_type_gives_the_ids_of_sentence_piece(kind, options, tmp_path):
    original = train(tmp_path, model_type=kind, vocab_size=400, **options)
    if kind == "word" and "byte_fallback" in options:
        with pytest.raises(ValueError, match="bytes for unknown words"):
            xl.XLNetTokenizer.from_pretrained(tmp_path)
        return
    loaded = xl.XLNetTokenizer.from_pretrained(tmp_path, split_special_tokens=True)
    loaded.save_pretrained(tmp_path / "saved")
    for tokenizer in (loaded, AutoTokenizer.from_pretrained(tmp_path / "saved")):
        assert tokenizer(TEXTS, add_special_tokens=False)["input_ids"] == original.encode(TEXTS)
        assert tokenizer.decode(tokenizer(LINES[0])["input_ids"], skip_special_tokens=True) == original.decode(
            [index for index in original.encode(LINES[0]) if index]
        )


@pytest.mark.parametrize("options", [{"add_dummy_prefix": False}, {"byte_fallback": True}], ids=lambda o: [*o][0])
def test_a_unigram_model_keeps_its_settings(options, tmp_path):
    original = train(tmp_path, vocab_size=400, **options)
    xl.XLNetTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    text = " the miller  sold 東京 flour"
    ids = AutoTokenizer.from_pretrained(tmp_path / "saved")(text, add_special_tokens=False)["input_ids"]
    assert ids == original.encode(text)


def test_unknown_words_stay_apart_where_they_are_special_or_given_apart(tmp_path):
    train(tmp_path, model_type="word", vocab_size=40, **XLNET)
    tokenizer = xl.XLNetTokenizer.from_pretrained(tmp_path)
    assert tokenizer("xx yy", return_offsets_mapping=True)["offset_mapping"] == [(0, 5), (0, 0), (0, 0)]
    assert tokenizer("<unk> <unk>")["input_ids"] == [0, 0, 4, 3]
    assert tokenizer(["xx", "yy"], is_split_into_words=True).word_ids() == [0, 1, None, None]


@pytest.mark.parametrize(
    "options, cause", [({"treat_whitespace_as_suffix": True}, "as_suffix"), ({"split_by_whitespace": False}, "several")]
)
def test_what_a_pipeline_cannot_follow_is_named(options, cause, tmp_path):
    train(tmp_path, model_type="bpe", vocab_size=200, **options)
    with pytest.raises(ValueError, match=cause):
        xl.XLNetTokenizer.from_pretrained(tmp_path)


def test_the_habits_of_transformers_4():
    model, file = (shared(f"xlnet-spiece/{name}") for name in ("spiece.model", "tokenizer.json"))
    lower = xl.XLNetTokenizer(model, do_lower_case=True, keep_accents=True)
    for same in (
        xl.XLNetTokenizer(model, True, keep_accents=True),
        xl.XLNetTokenizer(model, 0, True, True, True),
        XLNetTokenizerFast(model, None, True, True, True),
        XLNetTokenizerFast(tokenizer_file=file, do_lower_case=True, keep_accents=True),
    ):
        assert same("The Café") == lower("the café")
    first, second = (lower(text, add_special_tokens=False)["input_ids"] for text in ("Yes, sir", "No"))
    pair = lower.encode_plus("Yes, sir", "No")
    assert pair["input_ids"] == lower.build_inputs_with_special_tokens(first, second)
    assert pair["token_type_ids"] == lower.create_token_type_ids_from_sequences(first, second)
    padded = lower.batch_encode_plus([("Yes, sir", "No")], max_length=9, pad_to_max_length=True)
    assert padded == lower(["Yes, sir"], ["No"], padding="max_length", max_length=9)
