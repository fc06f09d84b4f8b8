"""Folders that transformers 4.37.2 wrote load as they are, and compute what it computed."""

import pytest
import torch
from helpers import REFERENCE, batch_first, case_json, close, expected_arrays, tiny, tokens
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


def test_old_names_for_the_log_probabilities():
    model, ids = tiny(xl.TransfoXLLMHeadModel), tokens(2, 5)
    output = model(ids)
    assert output["prediction_scores"] is output.prediction_scores is output.logits
    close(model.crit.log_prob(model.transformer(ids)[0].flatten(0, 1)), output.logits.flatten(0, 1))


@pytest.mark.parametrize("cutoffs", [[20_000, 40_000, 200_000], [20, 40_000, 200_000]], ids=str)
def test_cutoffs_past_the_vocabulary_leave_empty_clusters(cutoffs, tmp_path):
    """Version 4 wrote its default cutoffs into every config, and kept a logit for each cluster."""
    tiny(xl.TransfoXLLMHeadModel, cutoffs=cutoffs, div_val=1, d_embed=24).save_pretrained(tmp_path)
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path), tokens(2, 9)
    softmax, hidden = model.crit, model.transformer(ids)[0]
    words, clusters = softmax.out_layers[0](hidden), hidden @ softmax.cluster_weight.T + softmax.cluster_bias
    head = torch.cat([words[..., : cutoffs[0]], clusters], dim=-1).log_softmax(-1)
    expected = torch.cat([head[..., :-3], head[..., -3, None] + words[..., cutoffs[0] :].log_softmax(-1)], dim=-1)
    close(model(ids).logits, expected)
    output = model.train()(ids, shift_labels=ids)
    close(output.losses, -expected.gather(2, ids[..., None])[..., 0])
    output.loss.backward()
    with pytest.raises(Exception, match="cutoffs must rise"):  # Version 4 could not build this one either.
        tiny(xl.TransfoXLModel, cutoffs=cutoffs, div_val=2)


@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel])
def test_weights_that_were_stored_as_transposed_views_can_be_saved(cls, tmp_path):
    exact, views = tiny(cls), {}
    exact.config.save_pretrained(tmp_path)
    state = {
        name: views.setdefault(tensor.data_ptr(), tensor.T.contiguous().T if tensor.dim() == 2 else tensor)
        for name, tensor in exact.state_dict().items()
    }
    torch.save(state, tmp_path / "pytorch_model.bin")
    model = cls.from_pretrained(tmp_path)
    assert all(p.is_contiguous() for p in model.parameters()) and model.num_parameters() == exact.num_parameters()
    model.save_pretrained(tmp_path / "again")
    close(cls.from_pretrained(tmp_path / "again").state_dict(), exact.state_dict(), 0)
