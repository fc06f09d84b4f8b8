"""The tokenizer, the corpus reader and transformers' collators agree, also after words are added."""

import json
from pathlib import Path

import pytest
import torch
from helpers import cli_error, story
from short_runs import SMALL, resume, run, weights
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import transformers_xl as xl

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")
RUNNING = "The miller, who sold coal, saw it.\n\n  Her daughter didn't.  \nU.S. flour costs 3.50 (again).\n"
LANGUAGES = {
    "ja": "ガラスとカラスは違います。\nパンを食べる、ぱんだ。",
    "th": "ภาษาไทยมีวรรณยุกต์ ไม้ ไม่ ไหม\nน้ำกับนำไม่เหมือนกัน",
    "hi": "हिंदी में मात्राएँ होती हैं।\nकल और काल, फ़न और फन",
    "vi": "Tiếng Việt có dấu: ma má mà mả mã mạ.\nĐường và dường",
    "ko": "한국어는 받침이 있습니다.\n밤과 밥은 다릅니다!",
    "de": "Sie sagte „schön“, und ging.\nStraße – “Größe”…",
    "zh": "北京是中国的首都，上海不是。\n他说：“你好！”",
}


def corpus_ids(text, tokenizer):
    Path("corpus.txt").write_text(text, encoding="utf-8")
    return xl.Corpus.from_file("corpus.txt", tokenizer)[:].tolist()


@pytest.mark.parametrize("unit", ["word", "char", "byte"])
@pytest.mark.parametrize("text", [story(30), RUNNING], ids=["split", "running"])
def test_a_call_gives_the_ids_of_the_corpus(unit, text):
    xl.TransfoXLTokenizer.from_text(text.splitlines(), unit).save_pretrained("saved")
    tokenizer = AutoTokenizer.from_pretrained("saved")
    assert tokenizer(text).input_ids == corpus_ids(text, tokenizer)
    assert Tokenizer.from_file("saved/tokenizer.json").encode(text).ids == tokenizer(text).input_ids


@pytest.mark.parametrize("unit", ["word", "char"])
def test_the_collator_keeps_line_ends_and_drops_padding(unit):
    tokenizer = xl.TransfoXLTokenizer.from_text(story(30).splitlines(), unit)
    rows = [tokenizer(text) for text in ("the miller\nsold coal\n", "flour\n")]
    labels = DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows)["labels"]
    assert [row[row != -100].tolist() for row in labels] == [row.input_ids for row in rows]


@pytest.mark.parametrize("text", [story(30), RUNNING], ids=["split", "running"])
def test_added_tokens_get_their_ids_in_a_corpus(text):
    tokenizer = xl.TransfoXLTokenizer.from_text(text.splitlines())
    tokenizer.add_tokens(["mill", "water wheel", "[X]"])
    new = "the miller saw a mill\nwater wheel [X] flour[X]\n"
    ids = corpus_ids(new, tokenizer)
    assert ids == tokenizer(new).input_ids
    added = [tokenizer.convert_ids_to_tokens(id_) for id_ in ids if id_ >= len(tokenizer) - 3]
    assert added == ["mill", "water wheel", "[X]", "[X]"]


@pytest.mark.parametrize("unit", ["word", "char", "byte"])
def test_a_pair_shows_where_its_second_text_begins(unit):
    tokenizer = xl.TransfoXLTokenizer.from_text(["a b c"], unit)
    assert tokenizer("a b", "c").input_ids != tokenizer("a", "b c").input_ids


def test_a_classifier_of_an_earlier_release_keeps_its_encoding():
    run("finetune")
    settings = json.loads(Path("out/tokenizer_config.json").read_text())
    del settings["separate_pairs"], settings["encode_newlines"]
    Path("out/tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert tokenizer("the\nmiller", "sold").input_ids == tokenizer.convert_tokens_to_ids(["the", "miller", "sold"])


@pytest.mark.parametrize("shape", [{}, {"cutoffs": [5, 12]}, {"cutoffs": [5, 12], "div_val": 2}])
def test_the_commonest_unknown_words_are_added_and_learned(shape):
    run("train", "base", config_overrides=SMALL | shape)
    before = AutoTokenizer.from_pretrained("base")
    text = story(300, 3).replace("miller", "baker").replace("coal", "bread") + "a rarity\n"
    Path("new.txt").write_text(text)
    options = {"model": "base", "train_file": "new.txt", "add_words": 2, "per_device_train_batch_size": 4}
    results = xl.train(output_dir="out", **options, max_steps=60, save_steps=30, learning_rate=0.02)
    tokenizer, model = AutoTokenizer.from_pretrained("out"), AutoModelForCausalLM.from_pretrained("out")
    assert tokenizer.get_vocab().keys() - before.get_vocab().keys() == {"baker", "bread"}
    assert before.get_vocab().items() <= tokenizer.get_vocab().items() and model.config.vocab_size == len(tokenizer)
    assert results["added_words"] == 2 and tokenizer(text).input_ids == corpus_ids(text, tokenizer)
    new, old = xl.score(model, tokenizer, ["the baker sold bread", "the miller sold coal"])
    assert new.log_prob > old.log_prob + 2

    resume("train", "again", resume_from_checkpoint="out/checkpoint-30")
    torch.testing.assert_close(weights("again"), weights("out"))


def test_words_are_added_only_to_a_trained_vocabulary_of_words(capsys):
    rest = "--train-file", "text.txt", "--add-words", 5, "--output-dir", "out"
    assert "needs --model" in cli_error(capsys, "train", "--preset", "transfo-xl-tiny", *rest)
    run("pretrain", "xlnet")
    assert "XL" in cli_error(capsys, "train", "--model", "xlnet", *rest)


@pytest.mark.parametrize("kind", ["pieces", "word", "char", "byte"])
@pytest.mark.parametrize("language", LANGUAGES)
def test_a_new_vocabulary_keeps_every_letter_and_mark(language, kind):
    lines = LANGUAGES[language].splitlines()
    if kind == "pieces":
        xl.XLNetTokenizer.from_text(lines * 3, 200).save_pretrained("saved")
    else:
        xl.TransfoXLTokenizer.from_text(lines, kind).save_pretrained("saved")
    tokenizer = AutoTokenizer.from_pretrained("saved")
    for line in lines:
        ids = tokenizer(line, add_special_tokens=False).input_ids
        assert tokenizer.unk_token_id not in ids
        assert tokenizer.decode(ids) == line
