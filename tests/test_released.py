"""Checks on the released weights, which are large. They run with TRANSFORMERS_XL_RELEASED=1."""

import os

import pytest
import torch
import transformers
from helpers import close, shared
from transformers import AutoModelForCausalLM, AutoTokenizer

import transformers_xl as xl

pytestmark = pytest.mark.skipif(
    not os.environ.get("TRANSFORMERS_XL_RELEASED"),
    reason="set TRANSFORMERS_XL_RELEASED=1 to download the released weights",
)


def released(name):
    try:
        return AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} is out of reach: {str(error).splitlines()[0]}")


@torch.no_grad()
def test_xlnet_base_equals_stock():
    model, tokenizer = released("xlnet/xlnet-base-cased")
    inputs = tokenizer(["New York is a city.", "Yes."], ["It is large.", "No."], padding=True, return_tensors="pt")
    stock = transformers.XLNetLMHeadModel.from_pretrained("xlnet/xlnet-base-cased")
    assert type(model) is xl.XLNetLMHeadModel
    close(model.transformer(**inputs)[0], stock.transformer(**inputs)[0], 1e-3)


def test_wikitext_103_has_about_its_published_perplexity():
    released("transfo-xl/transfo-xl-wt103")
    report = xl.evaluate_file("transfo-xl/transfo-xl-wt103", shared("wikitext-103/wiki.test.tokens"))
    assert report["perplexity"] == pytest.approx(18.3, abs=0.5)
