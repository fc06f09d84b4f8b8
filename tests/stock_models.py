"""XLNets that transformers' own classes made and saved."""

import shutil

import transformers as hf
from helpers import (
    REFERENCE,
    XLNET,
    randomise,
)

QUIET = {"dropout": 0.0, "summary_last_dropout": 0.0}


def stock(name="XLNetForSequenceClassification", **options):
    return randomise(getattr(hf, name)(hf.XLNetConfig(**XLNET | QUIET | options)))


def saved_by_stock(folder, name="XLNetForSequenceClassification", padding_side="left", **options):
    folder.mkdir(exist_ok=True)
    shutil.copy(REFERENCE / "spiece.model", folder)
    tokenizer = hf.XLNetTokenizer.from_pretrained(folder, padding_side=padding_side)
    tokenizer.save_pretrained(folder)
    model = stock(name, vocab_size=len(tokenizer), **options)
    model.save_pretrained(folder)
    return model, tokenizer
