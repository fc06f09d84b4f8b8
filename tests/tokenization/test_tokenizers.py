import pickle

import pytest
import sentencepiece
from helpers import REFERENCE, case_json, expected_arrays, shared
from transformers import AutoTokenizer, DataCollatorWithPadding

import transformers_xl as xl

MODES = {"cased": {}, "uncased": {"do_lower_case": True}, "keep_accents": {"keep_accents": True}}
TEXT = ["Hello, world. It's a well-known café, 1,000.5 m away!", "", "The world is wide, and Mr. Lind knows it."]


@pytest.fixture(scope="module")
def xlnet():
    return xl.XLNetTokenizer.from_pretrained(shared("xlnet-spiece"))


@pytest.mark.parametrize("source", ["tokenizer.json", "spiece.model"])
@pytest.mark.parametrize("mode", MODES)
def test_xlnet_gives_the_original_ids(mode, source, tmp_path):
    (tmp_path / source).write_bytes(shared(f"xlnet-spiece/{source}").read_bytes())
    xl.XLNetTokenizer.from_pretrained(tmp_path, **MODES[mode]).save_pretrained(tmp_path / "saved")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "saved", split_special_tokens=True)
    strings = case_json("xlnet-tokenization", "expected.json")["strings"]
    assert type(tokenizer) is xl.XLNetTokenizer and len(strings) == 153
    actual = tokenizer([string["text"] for string in strings], add_special_tokens=False)["input_ids"]
    assert actual == [string[mode]["ids"] for string in strings]


def test_xlnet_lays_out_pairs_as_the_original(xlnet):
    arrays = expected_arrays("xlnet-tokenization")
    for index, pair in enumerate(case_json("xlnet-tokenization", "expected.json")["pairs"]):
        options = {"max_length": pair["max_seq_length"], "truncation": True, "split_special_tokens": True}
        actual = xlnet(pair["text_a"], pair["text_b"], **options)
        real = arrays[f"pair{index}_input_mask"] == 0
        assert actual["input_ids"] == arrays[f"pair{index}_input_ids"][real].tolist()
        assert actual["token_type_ids"] == arrays[f"pair{index}_seg_ids"][real].tolist()


def test_every_number_before_a_comma_is_split_as_sentence_piece_splits_it(xlnet):
    pieces = sentencepiece.SentencePieceProcessor(str(shared("xlnet-spiece/spiece.model")))
    texts = [f"{prefix}{number}," for number in range(2100) for prefix in ("", "A")]
    encoded = xlnet(texts, add_special_tokens=False, return_offsets_mapping=True, padding=True)
    for index, text in enumerate(texts):
        *expected, last = pieces.encode(text, out_type=str)
        if last != ",":
            expected += pieces.encode(last[:-1].strip("▁"), out_type=str) if last[0] == "▁" else [last[:-1]]
        spans = zip(encoded.tokens(index), encoded["offset_mapping"][index], strict=True)
        spans = [(token, text[start:stop]) for token, (start, stop) in spans if token != "<pad>"]
        assert [token for token, _ in spans] == [*expected, ","]
        assert all(token.strip("▁") == source for token, source in spans if token != "▁")


def test_literals_are_special_by_default(xlnet):
    assert xlnet.tokenize("a <mask> b<sep>") == ["▁a", "<mask>", "▁", "b", "<sep>"]
    words = xlnet(["In", "2000,", "yes"], is_split_into_words=True)
    assert words.word_ids() == [0, 1, 1, 2, None, None]


@pytest.mark.parametrize("kind", ["word", "char", "byte", "xlnet"])
def test_trained_tokenizers_pad_save_and_take_no_limit_lengths(kind, tmp_path):
    if kind == "xlnet":
        trained = xl.XLNetTokenizer.from_text(TEXT * 5, vocab_size=80)
        assert "".join(trained.convert_ids_to_tokens(range(9))) == "<unk><s></s><cls><sep><pad><mask><eod><eop>"
    else:
        trained = xl.TransfoXLTokenizer.from_text(TEXT, kind)
    trained.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.pkl"))
    for tokenizer in (AutoTokenizer.from_pretrained(tmp_path), pickle.loads(pickle.dumps(trained))):
        assert type(tokenizer) is type(trained) and len(tokenizer) == len(trained)
        expected = tokenizer(TEXT, padding=True)
        assert expected == trained(TEXT, padding=True)
        assert tokenizer.decode(tokenizer(TEXT[2], add_special_tokens=False)["input_ids"]) == TEXT[2]
        for limit in (-1, int(1e30), tokenizer.model_max_length, None):
            assert tokenizer(TEXT, padding="max_length", truncation=True, max_length=limit) == expected
        collated = DataCollatorWithPadding(tokenizer)([tokenizer(text) for text in TEXT])
        assert collated["input_ids"].tolist() == expected["input_ids"]


def test_running_text_is_split_as_wikitext():
    tokenizer = xl.TransfoXLTokenizer.from_text(TEXT)
    words = "Hello , world . It 's a well @-@ known café , 1 @,@ 000 @.@ 5 m away ! <eos>"
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode_lines(TEXT)[0]) == words.split()


def test_a_corpus_that_comes_split_keeps_its_words():
    lines = shared("ptb/ptb.valid.txt").read_text().splitlines()
    tokenizer = xl.TransfoXLTokenizer.from_text(lines)
    assert sum(map(len, tokenizer.encode_lines(lines))) == 73_760
    assert [tokenizer.tokenize(line) for line in lines] == [line.split() for line in lines]
    assert tokenizer.tokenize("yes, sir") == ["yes", ",", "sir"]


def test_bytes_cover_any_text_and_a_closed_vocabulary_names_what_it_lacks():
    tokenizer = xl.TransfoXLTokenizer.from_text(TEXT, "byte")
    assert len(tokenizer) == 256 and tokenizer.decode(tokenizer("東京 <eos>\n")["input_ids"]) == "東京 <eos>\n"
    assert tokenizer.encode_lines(["東京"]) == [tokenizer("東京\n")["input_ids"]]
    with pytest.raises(ValueError, match="'c' is not in the vocabulary"):
        xl.TransfoXLTokenizer(["a", "b"], "char")("abc")


def test_a_damaged_sentence_piece_model_is_named(tmp_path):
    (tmp_path / "spiece.model").write_bytes((REFERENCE / "spiece.model").read_bytes()[:1000])
    with pytest.raises(ValueError, match="spiece.model is truncated"):
        xl.XLNetTokenizer.from_pretrained(tmp_path)
