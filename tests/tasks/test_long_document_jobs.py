"""Whole documents through `finetune`, `evaluate` and `predict`: with memory, and in windows for any other encoder."""

import json
import random

import pytest
import torch
import transformers as hf
from helpers import close, story
from safetensors.torch import load_file
from torch.nn import functional as F

import transformers_xl as xl
from transformers_xl.tokenization.sentence_piece import CONTROL_SYMBOLS

WORDS = sorted({*story(99).split(), "fire", "flood", "good", "bad"})
LENGTH = 16
LONG = {"task": "classification", "long_documents": True, "max_length": LENGTH, "gradient_accumulation_steps": 1}
LEARNING = LONG | {"learning_rate": 3e-3, "per_device_train_batch_size": 8, "num_train_epochs": 5, "layer_decay": 1.0}


def untrained(kind, folder, **options):
    """A token for each word. The memory is on, as by default."""
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_inner": 32, "n_head": 2, "n_layer": 2, "dropout": 0.0, **options}
    if kind == "xlnet":
        tokenizer = xl.XLNetTokenizer([(word, 0.0) for word in (*CONTROL_SYMBOLS, "<eop>", *(f"▁{w}" for w in WORDS))])
        config = xl.XLNetConfig(vocab_size=len(tokenizer), **sizes)
    elif kind == "transfo-xl":
        tokenizer = xl.TransfoXLTokenizer.from_text([" ".join(WORDS)], "word")
        sizes |= {"d_embed": 32, "d_head": 16, "cutoffs": [], "div_val": 1, "mem_len": LENGTH, "same_length": False}
        config = xl.TransfoXLConfig(vocab_size=len(tokenizer), **sizes)
    else:
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
        tokenizer = hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)}, model_max_length=24)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
        quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = hf.BertConfig(vocab_size=len(words), max_position_embeddings=24, **sizes, **quiet, **options)
    hf.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def able_to_learn(kind, folder):
    """The usual scale of new weights is meant for a width of 768."""
    return untrained(kind, folder, **{"init_std" if kind == "transfo-xl" else "initializer_range": 0.1})


def planted(count, length, seed=0):
    draw, rows = random.Random(seed), []
    for label in ["none", "fire", "none", "flood"] * (count // 4):
        words = story(length, draw.random()).split()[:length]
        words.insert(draw.randrange(length + 1), "the" if label == "none" else label)
        rows.append({"text": " ".join(words), "label": label})
    return rows


def spread(count):
    """Both words are in every text, and the label is the more common one. A few windows speak against it."""
    draw, rows = random.Random(0), []
    for label, other in [("good", "bad"), ("bad", "good")] * (count // 2):
        runs = [[word] * 14 for word in draw.sample([label] * 4 + [other] * 2, 6)]
        rows.append({"text": " ".join(own for run in runs for own in [*run, *draw.sample(WORDS, 2)]), "label": label})
    return rows


def config_in(folder):
    return json.loads((folder / "config.json").read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["xlnet", "transfo-xl", "bert"])
def test_one_word_is_found_and_shown_at_any_length(kind, tmp_path):
    folder = tmp_path / "tuned"
    xl.finetune(
        model=able_to_learn(kind, tmp_path / "base"), train_file=planted(400, 60), output_dir=folder, **LEARNING
    )
    assert config_in(folder)["segment_pooling"] == "max"
    for length in (60, 30 * 60, 8):
        rows = xl.predict(folder, planted(40, length, seed=1))["predictions"]
        found = [row for row in rows if row["label"] == row["input_label"] != "none"]
        clean = [row for row in rows if row["label"] == row["input_label"] == "none"]
        assert len(found) >= 18 and len(clean) >= 18
        assert sum(row["label"] in (row["evidence"]["text"] or "") for row in found) >= 0.95 * len(found)
        assert all(len((row["evidence"]["text"] or "").split()) <= LENGTH for row in found)
        assert all(row["evidence"] == {"start": None, "end": None, "text": None} for row in clean)


def test_the_label_none_gets_no_evidence_where_all_windows_overlap(tmp_path):
    base, folder = able_to_learn("bert", tmp_path / "base"), tmp_path / "tuned"
    xl.finetune(model=base, train_file=planted(400, 24), output_dir=folder, **LEARNING)
    rows = xl.predict(folder, planted(40, 24, seed=1))["predictions"]
    assert {row["label"] for row in rows if row["evidence"]["text"] is None} == {"none"}
    assert {row["label"] for row in rows if row["evidence"]["text"]} == {"fire", "flood"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["xlnet", "bert"])
def test_a_label_that_is_spread_over_the_text_gets_the_mean(kind, tmp_path):
    folder, rows = tmp_path / "tuned", spread(200)
    options = LEARNING | {"train_file": rows[40:], "validation_file": rows[:40]}
    results = xl.finetune(model=able_to_learn(kind, tmp_path / "base"), output_dir=folder, **options)
    assert config_in(folder)["segment_pooling"] == "mean" and results["accuracy"] > 0.95
    again, by_max = (xl.evaluate_task(folder, file=rows[:40], pooling=pooling) for pooling in (None, "max"))
    assert again["loss"] == pytest.approx(results["loss"], abs=1e-5) and by_max["loss"] > again["loss"]


def logits_by_hand(model, tokenizer, text):
    """Of three windows of 14 words, each 7 after the one before."""
    words = text.split()
    assert len(words) == 28
    return model(**tokenizer([" ".join(words[n : n + 14]) for n in (0, 7, 14)], return_tensors="pt")).logits


def segment_logits(model, tokenizer, text):
    model.config.segment_len = LENGTH
    return model(**tokenizer(text, return_tensors="pt"), output_segments=True).segment_logits[0]


@pytest.mark.parametrize("kind, read", [("xlnet", segment_logits), ("bert", logits_by_hand)])
def test_a_classifier_of_short_texts_reads_whole_ones(kind, read, tmp_path):
    folder, rows = untrained(kind, tmp_path, initializer_range=0.3, num_labels=3), planted(4, 27)
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    with torch.no_grad():
        logits = torch.stack([read(model, hf.AutoTokenizer.from_pretrained(folder), row["text"]) for row in rows])
    labels = ["none", "fire", "flood"]
    targets = torch.tensor([labels.index(row["label"]) for row in rows])
    for pooling, expected in ((None, logits.mean(1)), ("max", logits.amax(1))):
        options = {"long_documents": True, "max_length": LENGTH, "pooling": pooling, "labels": labels}
        found = xl.predict(folder, rows, all_scores=True, **options)
        close(torch.tensor([list(row["scores"].values()) for row in found["predictions"]]), expected.softmax(1))
        loss = xl.evaluate_task(folder, file=rows, **options)["loss"]
        assert found["truncated"] == 0 and loss == pytest.approx(float(F.cross_entropy(expected, targets)), abs=1e-5)


def test_without_a_length_the_windows_are_as_long_as_the_encoder_reads(tmp_path):
    assert xl.predict(untrained("bert", tmp_path), planted(4, 99), long_documents=True)["truncated"] == 0
    for options, message in (
        ({"long_documents": True, "max_length": 25}, "at most 24"),
        ({"long_documents": True, "pooling": "last"}, "max or mean"),
        ({"pooling": "max"}, "--pooling has no effect without --long-documents"),
    ):
        with pytest.raises(ValueError, match=message):
            xl.predict(tmp_path, ["the mill"], **options)


@pytest.mark.parametrize("batch_size, accumulated", [(4, 1), (2, 2)])
def test_a_step_on_windows_follows_the_gradient_of_the_smooth_maximum(batch_size, accumulated, tmp_path):
    base, rows = untrained("bert", tmp_path / "base", initializer_range=0.3, num_labels=3), planted(4, 27)
    model, tokenizer = (
        hf.AutoModelForSequenceClassification.from_pretrained(base),
        hf.AutoTokenizer.from_pretrained(base),
    )
    logits = torch.stack([logits_by_hand(model, tokenizer, row["text"]) for row in rows])
    targets = torch.tensor([["fire", "flood", "none"].index(row["label"]) for row in rows])
    F.cross_entropy(logits.exp().mean(1).log(), targets).backward()
    options = LONG | {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulated}
    options |= {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    xl.finetune(model=base, train_file=rows, output_dir=tmp_path / "tuned", max_steps=1, layer_decay=1.0, **options)
    trained = load_file(tmp_path / "tuned/model.safetensors")
    for name, weight in model.named_parameters():
        close(trained[name], (weight - weight.grad).detach())


@pytest.mark.parametrize(
    "task, label, options",
    [
        ("classification", lambda row: row["label"], {"class_weights": True, "pooling": "mean"}),
        ("classification", lambda row: row["label"], {"lora": True}),
        ("multi-label", lambda row: row["text"].split()[:2], {}),
        ("regression", lambda row: 1900.0 + len(row["text"]), {}),
    ],
)
def test_a_run_on_windows_resumes_exactly_and_scores_as_evaluate(task, label, options, tmp_path):
    rows = [row | {"label": label(row)} for length in (5, 20, 50) for row in planted(8, length)]
    options = LONG | options | {"model": untrained("bert", tmp_path / "base"), "task": task, "train_file": rows}
    options |= {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 4, "validation_split": 0.0}
    xl.finetune(output_dir=tmp_path / "whole", save_total_limit=2, **options)
    xl.finetune(output_dir=tmp_path / "again", resume_from_checkpoint=str(tmp_path / "whole/checkpoint-1"), **options)
    whole, again = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "again"))
    assert all(torch.equal(whole[name], again[name]) for name in whole)
    assert config_in(tmp_path / "whole")["segment_pooling"] == options.get(
        "pooling", config_in(tmp_path / "again")["segment_pooling"]
    )
    assert xl.evaluate_task(tmp_path / "whole", file=rows)["truncated"] == 0
    assert xl.evaluate_task(tmp_path / "whole", file=rows, long_documents=False)["truncated"] == 16
