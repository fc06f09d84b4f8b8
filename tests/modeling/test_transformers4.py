"""Folders that transformers 4.37.2 wrote load as they are, and compute what it computed."""

import pytest
import torch
from helpers import REFERENCE, batch_first, case_json, close, expected_arrays
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import transformers_xl as xl


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_language_model(attention, grad):
    model, info = AutoModelForCausalLM.from_pretrained(
        REFERENCE / "txl-hf4", attn_implementation=attention, output_loading_info=True
    )
    assert type(model) is xl.TransfoXLLMHeadModel and not any(info.values())
    expected, mems = expected_arrays("txl-hf4"), None
    for seg in ("seg0", "seg1", "seg2"):
        inputs = {"input_ids": expected[f"{seg}_input_ids"], "labels": expected[f"{seg}_labels"], "mems": mems}
        with torch.set_grad_enabled(grad):
            output, by_cluster = model(**inputs, output_hidden_states=True), model(**inputs, output_logits=False)
        mems = output.mems
        close(output.logits, expected[f"{seg}_log_probs"])
        close(output.hidden_states[-1], expected[f"{seg}_last_hidden"])
        close(batch_first(mems), expected[f"{seg}_mems"])
        for result in (output, by_cluster):
            close(result.losses, expected[f"{seg}_nll"])
            close(result.loss, expected[f"{seg}_loss"])
    greedy = model.generate(expected["seg0_input_ids"], max_new_tokens=8, eos_token_id=None)
    assert torch.equal(greedy, expected["greedy_ids"])


def test_classifier():
    model = AutoModelForSequenceClassification.from_pretrained(REFERENCE / "txl-hf4-classifier")
    expected = expected_arrays("txl-hf4-classifier")
    output = model(expected["input_ids"], labels=expected["labels"])
    close(output.logits, expected["logits"])
    close(output.loss, expected["loss"])
    close(batch_first(output.mems), expected["mems"])
    close(model.transformer(expected["input_ids"]).last_hidden_state, expected["last_hidden"])


@pytest.mark.parametrize("kept", ["vocab.pkl", "vocab.bin", "resaved"])
def test_tokenizer(kept, tmp_path):
    if kept == "resaved":
        AutoTokenizer.from_pretrained(REFERENCE / "txl-hf4").save_pretrained(tmp_path)
    else:
        for name in ("config.json", kept):
            (tmp_path / name).write_bytes((REFERENCE / "txl-hf4" / name).read_bytes())
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert type(tokenizer) is xl.TransfoXLTokenizer
    for example in case_json("txl-hf4", "expected_tokenization.json"):
        assert tokenizer.tokenize(example["text"]) == example["tokens"]
        assert tokenizer(example["text"])["input_ids"] == example["ids"]
        assert tokenizer.decode(example["ids"]) == example["decoded"]
        assert tokenizer.decode(example["ids"], skip_special_tokens=True) == example["decoded_skip_special"]
        assert tokenizer.convert_tokens_to_string(example["tokens"]) == example["tokens_to_string"]
