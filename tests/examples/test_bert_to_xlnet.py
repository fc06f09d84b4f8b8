"""examples/bert_to_xlnet.py, on tiny models with random weights."""

import gzip
import json
import runpy

import pytest
import torch
import transformers
from helpers import ROOT, close, randomise, stock_xlnet, story

import transformers_xl as xl

EXAMPLE = runpy.run_path(str(ROOT / "examples/bert_to_xlnet.py"))
SIZES = {
    "Bert": {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32},
    "DistilBert": {"dim": 24, "n_layers": 2, "n_heads": 2, "hidden_dim": 32},
}
HEADS = {
    "Model": "XLNetModel",
    "ForSequenceClassification": "XLNetForSequenceClassification",
    "ForTokenClassification": "XLNetForTokenClassification",
    "ForQuestionAnswering": "XLNetForQuestionAnsweringSimple",
}
TEXTS = ["the miller sold flour near the bridge .", "a visitor saw coal"]


def saved_bert(folder, family, head, knows_positions=True):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(story(200).split()))]
    tokenizer = getattr(transformers, f"{family}Tokenizer")(vocab={word: index for index, word in enumerate(words)})
    config = getattr(transformers, f"{family}Config")(vocab_size=len(words), **SIZES[family])
    model = randomise(getattr(transformers, family + head)(config)).eval()
    if not knows_positions:
        model.base_model.embeddings.position_embeddings.weight.data[1:] = 0.1 * torch.arange(24)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def convert(folder, steps, *words):
    (folder / "text.txt").write_text(story(100))
    paths = ["--model", folder / "bert", "--train-file", folder / "text.txt", "--output-dir", folder / f"xlnet-{steps}"]
    EXAMPLE["main"]([*map(str, paths), "--max-length", "16", "--max-steps", str(steps), *words])
    return folder / f"xlnet-{steps}"


@torch.no_grad()
def answers(model, tokenizer):
    """The first output, without its padding."""
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    output = model(**inputs)[0]
    return output[inputs.attention_mask.bool()] if output.shape[1] == inputs.input_ids.shape[1] else output


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("family", SIZES)
def test_the_copy_is_exact_if_positions_do_not_matter(family, head, tmp_path):
    original, tokenizer = saved_bert(tmp_path / "bert", family, head, knows_positions=False)
    folder = convert(tmp_path, steps=0)
    copy = getattr(xl, HEADS[head]).from_pretrained(folder)
    close(answers(copy, transformers.AutoTokenizer.from_pretrained(folder)), answers(original, tokenizer), 1e-3)


@pytest.mark.parametrize("family, head", list(zip([*SIZES, *SIZES], HEADS, strict=True)))
def test_plain_transformers_gives_the_same_answers(family, head, tmp_path):
    saved_bert(tmp_path / "bert", family, head)
    folder = convert(tmp_path, steps=3)
    with stock_xlnet():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        stock = getattr(transformers, f"AutoModel{head.removeprefix('Model')}").from_pretrained(folder)
    assert type(stock) is getattr(transformers, HEADS[head])
    assert tokenizer("the town", "coal").token_type_ids == [0, 0, 0, 0, 1, 1]
    close(answers(getattr(xl, HEADS[head]).from_pretrained(folder), tokenizer), answers(stock, tokenizer))


def test_training_brings_the_copy_closer_to_the_original(tmp_path):
    original, tokenizer = saved_bert(tmp_path / "bert", "Bert", "Model")
    before, after = (
        (
            answers(xl.XLNetModel.from_pretrained(convert(tmp_path, steps)), tokenizer) - answers(original, tokenizer)
        ).norm()
        for steps in (0, 40)
    )
    assert after < 0.9 * before


@pytest.mark.parametrize(
    "name, content, expected",
    [
        ("lines.txt", "one\n\ntwo", [["one\n"], ["two"]]),
        ("rows.tsv", 'sentence\tlabel\n"one\t1\n', [['"one']]),
        ("rows.csv", 'text,label,sentence\n"one, two",1,three\n', [["one, two", "three"]]),
        ("rows.jsonl.gz", '{"text": "one"}\n{"text": null}\n', [["one"]]),
        (
            "squad.json",
            json.dumps({"data": [{"paragraphs": [{"context": "c", "qas": [{"question": "q"}]}]}]}),
            [["q", "c"]],
        ),
    ],
)
def test_each_kind_of_file_is_read(name, content, expected, tmp_path):
    (tmp_path / name).write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())
    assert EXAMPLE["read_texts"](tmp_path / name, ["text", "sentence"]) == expected


def test_bad_input_is_refused(tmp_path, capsys):
    transformers.GPT2Config().save_pretrained(tmp_path / "gpt2")
    with pytest.raises(SystemExit, match="Only BERT and DistilBERT"):
        EXAMPLE["copy_model"](str(tmp_path / "gpt2"), None, 16)
    saved_bert(tmp_path / "bert", "Bert", "Model")
    (tmp_path / "rows.csv").write_text("review\ngood\n")
    for words, cause in [
        (["--output-dir", str(tmp_path / "bert")], "is not empty"),
        (["--train-file", str(tmp_path / "rows.csv")], "name its text with --columns"),
        (["--max-length", "513"], "must be from 8 to 512"),
    ]:
        with pytest.raises(SystemExit) as error:
            convert(tmp_path, 1, *words)
        assert cause in capsys.readouterr().err + str(error.value)
