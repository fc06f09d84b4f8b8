"""No score rests on tokens that the tokenizer does not know."""

import math
import random
from pathlib import Path

import pytest
from helpers import cli_error, run_cli, saved_with_tokenizer, story
from short_runs import OPTIONS, run
from transformers import AutoModelForCausalLM, AutoTokenizer

import transformers_xl as xl

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")

GERMAN = "Der Müller verkaufte sein Mehl an einen Besucher aus Köln .\n" * 60
CHINESE = ["".join(chr(0x4E00 + (line * step) % 211) for step in range(1, 20)) + "\n" for line in range(200)]
UNSPACED = {
    "Chinese": CHINESE,
    "repeated Thai": [f"ภาษาไทยมีวรรณยุกต์{chr(0x0E01 + line)}\n" for line in range(20)] * 10,
    "proteins": ["".join(random.Random(line).choices("ACDEFGHIKL", k=40)) + "\n" for line in range(200)],
}


def test_a_text_in_an_unknown_language_gets_no_score(capsys):
    Path("german.txt").write_text(GERMAN, encoding="utf-8")
    Path("few.txt").write_text("the miller sold Mehl .\n" * 20 + "<unk> <unk> <unk> <unk> <unk>\n" * 20)
    assert run("train", validation_file="few.txt")["unknown"] == xl.evaluate_file("out", "few.txt")["unknown"] == 1 / 12
    for command in ("evaluate", "score"):
        assert "--tokenizer char" in cli_error(capsys, command, "--model", "out", "--file", "german.txt")
    with pytest.raises(ValueError, match="german.txt.*--tokenizer char"):
        xl.train(model="out", train_file="german.txt", output_dir="tuned")
    known, foreign = run_cli(capsys, "score", "--model", "out", "--text", story(4), "Der Müller")["scores"]
    assert (known["unknown"], foreign["unknown"], foreign["perplexity"]) == (0, 1, None) and known["perplexity"] > 1


@pytest.mark.parametrize("vocab_size", [None, 50])
def test_chinese_needs_characters(vocab_size):
    Path("text.txt").write_text("".join(CHINESE[:150]), encoding="utf-8")
    Path("valid.txt").write_text("".join(CHINESE[150:]), encoding="utf-8")
    with pytest.raises(ValueError, match="--tokenizer char"):
        run("train", validation_file="valid.txt", vocab_size=vocab_size)
    assert run("train", validation_file="valid.txt", tokenizer="char", vocab_size=vocab_size)["perplexity"] > 1


@pytest.mark.parametrize("job", OPTIONS)
@pytest.mark.parametrize("text", UNSPACED)
def test_a_text_without_spaces_makes_no_vocabulary_of_words(text, job):
    Path("text.txt").write_text("".join(UNSPACED[text]), encoding="utf-8")
    rows = [f"{index % 2},{line}" for index, line in enumerate(UNSPACED[text])]
    Path("rows.csv").write_text("label,text\n" + "".join(rows), encoding="utf-8")
    with pytest.raises(ValueError, match="no spaces between its words.*--tokenizer char"):
        run(job, tokenizer="word")


def test_segmented_chinese_makes_a_vocabulary_of_words():
    assert "首都" in xl.TransfoXLTokenizer.from_text(["北京 是 中华人民共和国 的 首都 。"] * 50).get_vocab()


@pytest.mark.parametrize("full_stop", [" .", "."])
def test_words_that_vocab_size_cut_stop_nothing(full_stop):
    for name in ("text.txt", "valid.txt"):
        Path(name).write_text(Path(name).read_text().replace(" .", full_stop))
    unknown = run("train", validation_file="valid.txt", vocab_size=5)["unknown"]
    AutoTokenizer.from_pretrained("out").save_pretrained("out")
    assert xl.evaluate_file("out", "valid.txt")["unknown"] == unknown > 1 / 2
    model, tokenizer = AutoModelForCausalLM.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    assert math.isfinite(xl.score(model, tokenizer, Path("valid.txt").read_text())[0].log_prob)
    with pytest.raises(ValueError, match="does not know 100%"):
        xl.score(model, tokenizer, "Der Müller verkaufte sein Mehl")


def test_xlnet_s_unknown_tokens_count_too():
    folder = saved_with_tokenizer(xl.XLNetLMHeadModel, "xlnet")
    Path("chinese.txt").write_text("".join(CHINESE), encoding="utf-8")
    with pytest.raises(ValueError, match="does not know 50%"):
        xl.evaluate_file(folder, "chinese.txt")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert math.isfinite(xl.score(model, tokenizer, "<unk> <unk>")[0].log_prob)
    assert math.isnan(xl.score(model, tokenizer, [story(9), "水車"])[1].log_prob)
    with pytest.raises(ValueError, match="does not know"):
        xl.fill_blanks(model, tokenizer, "水車在_上")
