"""Whole models as 0.1.0 pickled them: `torch.save((model, ids, logits))` after a call, with random weights."""

from pathlib import Path

import pytest
import torch
from helpers import close


@pytest.mark.parametrize("name", ["TransfoXLLMHeadModel", "XLNetForSequenceClassification"])
@torch.no_grad()
def test_a_pickled_model_computes_the_same_and_saves(name, tmp_path):
    model, ids, logits = torch.load(Path(__file__).with_name(name) / "whole.pt", weights_only=False)
    close(model(ids).logits, logits)
    model.save_pretrained(tmp_path)
    close(type(model).from_pretrained(tmp_path)(ids).logits, logits)
