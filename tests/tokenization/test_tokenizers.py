import json
import pickle
import tracemalloc

import pytest
import sentencepiece
from helpers import REFERENCE, ROOT, case_json, expected_arrays, shared, story
from transformers import AutoTokenizer, DataCollatorWithPadding
from transformers.dynamic_module_utils import get_class_in_module, get_relative_imports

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
        for limit in (-1, int(1e30), tokenizer.model_max_length, xl.TransfoXLConfig().max_position_embeddings, None):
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


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["word", "xlnet"])
def test_a_long_pair_is_truncated_without_every_combination_of_its_overflow(kind, side):
    words = [word for word in story(120).split() if word.isalpha()]
    pieces = [(piece, -1.0) for piece in ("<unk>", *sorted({f"▁{word}" for word in words}))]
    tokenizer = xl.XLNetTokenizer(pieces) if kind == "xlnet" else xl.TransfoXLTokenizer.from_text(words)
    tokenizer.truncation_side = side
    pairs = [(words[:a], words[-b:]) for a, b in ((120, 100), (100, 120), (500, 4), (2, 1))] + [(words[:100],) * 2]
    for split in (False, True):
        texts = [[text if split else " ".join(text) for text in column] for column in zip(*pairs, strict=True)]
        options = {"truncation": True, "max_length": 11 + (kind == "xlnet"), "padding": True}
        options |= {"is_split_into_words": split, "return_offsets_mapping": True, "return_token_type_ids": True}
        cut, everything = tokenizer(*texts, **options), tokenizer(*texts, **options, return_overflowing_tokens=True)
        firsts = [everything["overflow_to_sample_mapping"].index(row) for row in range(len(pairs))]
        assert firsts[1] >= 400 and all(0 < len(cut.encodings[row].overflowing) < 30 for row in (0, 1, 4))
        assert dict(cut) == {name: [everything[name][row] for row in firsts] for name in cut}
        assert all(cut.sequence_ids(row) == everything.sequence_ids(first) for row, first in enumerate(firsts))


@pytest.mark.parametrize("ending, split", [(" ,", "whitespace"), (",", "rules")])
def test_counting_words_takes_no_memory_for_the_text(ending, split):
    line = f"the miller sold flour{ending} " * 8000
    tracemalloc.start()
    tokenizer = xl.TransfoXLTokenizer.from_text(line)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * len(line) and tokenizer.corpus_split == split
    assert tokenizer.idx2sym == ["<eos>", "<unk>", "the", "miller", "sold", "flour", ",", "<pad>"]


def test_words_that_were_read_as_latin_1_are_mended_with_their_ids(tmp_path):
    words = ["<eos>", "<unk>", "café", "à", "10\xa0km", "–"]
    misread = [word.encode().decode("latin-1") for word in words]
    (tmp_path / "vocab.pkl").write_bytes(pickle.dumps({"idx2sym": misread}))
    xl.TransfoXLTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    for folder in (tmp_path, tmp_path / "saved"):
        tokenizer = xl.TransfoXLTokenizer.from_pretrained(folder)
        assert tokenizer.idx2sym == words and tokenizer.encode_lines(["à 10\xa0km –"]) == [[3, 4, 5, 0]]
        assert tokenizer("café à")["input_ids"] == [2, 3] and tokenizer.decode([2, 3]) == "café à"

    (tmp_path / "added_tokens.json").write_text('{"caf\\u00e9": 6, "new": 7}')
    xl.TransfoXLTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "added")
    assert AutoTokenizer.from_pretrained(tmp_path / "added")("café à new")["input_ids"] == [6, 3, 7]


@pytest.mark.parametrize("text", ["cafÃ© Ã¨", "café Ã¨"])
def test_a_vocabulary_from_text_is_never_mended(text, tmp_path):
    xl.TransfoXLTokenizer.from_text([text]).save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).encode_lines([text]) == [[2, 3, 0]]


def test_transformers_4s_vocabulary_file(tmp_path):
    (tmp_path / "vocab.txt").write_text("<unk> 9\r\nthe 5\r\n\r\nmill\r\n")
    tokenizer = xl.TransfoXLTokenizer(vocab_file=tmp_path / "vocab.txt", lower_case=True)
    assert tokenizer("The old mill")["input_ids"] == [1, 0, 2] and tokenizer.sym2idx["mill"] == 2
    with pytest.raises(ValueError, match="vocab_file"):
        xl.TransfoXLTokenizer(str(tmp_path / "vocab.txt"))


def test_the_code_ships_as_one_file_that_can_save_itself_again(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(ROOT / "tests/stored/TransfoXLLMHeadModel")
    for folder in (tmp_path / "first", tmp_path / "second"):
        tokenizer.save_pretrained(folder)
        (code,) = folder.glob("*.py")
        assert code.name == "tokenization_transfo_xl.py" and not get_relative_imports(code)
        assert code.read_text() == (tmp_path / "first" / code.name).read_text()
        remote = get_class_in_module("TransfoXLTokenizer", code.absolute(), force_reload=True)
        assert remote is not xl.TransfoXLTokenizer
        previous, tokenizer = tokenizer, remote.from_pretrained(folder)
        assert tokenizer(TEXT) == previous(TEXT)


def test_a_users_own_file_of_that_name_is_kept(tmp_path):
    (tmp_path / "tokenization_transfo_xl.py").write_text("mine = 1\n")
    xl.TransfoXLTokenizer.from_text(TEXT).save_pretrained(tmp_path)
    assert (tmp_path / "tokenization_transfo_xl.py").read_text() == "mine = 1\n"
    module = json.loads((tmp_path / "tokenizer_config.json").read_text())["auto_map"]["AutoTokenizer"][0].split(".")[0]
    assert "class TransfoXLTokenizer" in (tmp_path / f"{module}.py").read_text()
