"""What the programs listed in docs/hub.md ask of a model, and what importing the package does to their process."""

import pytest
import torch
from helpers import VOCAB, close, saved_with_tokenizer, tiny, tokens
from transformers import AutoConfig, AutoModelForQuestionAnswering, AutoTokenizer

import transformers_xl as xl

FLAT = {"cutoffs": [], "div_val": 1, "d_embed": 24}


@pytest.mark.parametrize("options", [{}, {"div_val": 1}, FLAT], ids=str)
def test_the_embedding_s_weight_has_a_row_for_each_token(options):
    embedding = tiny(xl.TransfoXLLMHeadModel, **options).get_input_embeddings()
    assert embedding.weight.shape[0] == VOCAB and embedding.weight.device.type == "cpu"
    if options:
        assert embedding.weight is embedding.emb_layers[0].weight
    else:
        with pytest.raises(TypeError, match="emb_layers"):
            embedding.weight.data[-1] = 0


@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel])
def test_run_clm_is_led_to_its_default_block_size(cls, tmp_path):
    folder = saved_with_tokenizer(cls, tmp_path)
    assert (
        AutoTokenizer.from_pretrained(folder).model_max_length
        > AutoConfig.from_pretrained(folder).max_position_embeddings
    )


def own_loss(model, ids):
    """Run the base model and multiply by the output layer in a new `forward`, as TRL's trainers do."""

    def forward(ids):
        layer = model.get_output_embeddings()
        logits = model.base_model(ids).last_hidden_state @ layer.weight.T + layer.bias
        return torch.nn.functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:])

    model.forward = forward
    return model.train()(ids)


def test_a_trainer_s_own_loss_is_the_model_s_or_fails_loudly():
    model, ids = tiny(xl.TransfoXLLMHeadModel, **FLAT), tokens(2, 7)
    close(model(ids, labels=ids).loss, own_loss(model, ids))
    for options in ({}, {"div_val": 1, "d_embed": 24}, {"cutoffs": [], "div_val": 2, "d_embed": 24}):
        with pytest.raises(AttributeError, match="adaptive softmax.*Trainer"):
            own_loss(tiny(xl.TransfoXLLMHeadModel, **options), ids)
    with pytest.raises(ValueError, match="can see the tokens"):
        own_loss(tiny(xl.XLNetLMHeadModel), ids)


def test_code_that_expects_start_logits_is_told_which_head_to_use(tmp_path, recwarn):
    model = AutoModelForQuestionAnswering.from_pretrained(saved_with_tokenizer(xl.XLNetForQuestionAnswering, tmp_path))
    model(tokens(1, 7), p_mask=torch.zeros(1, 7))
    assert not [warning for warning in recwarn if "beam" in str(warning.message)]
    with pytest.warns(UserWarning, match="XLNetForQuestionAnsweringSimple"):
        model(tokens(1, 7))
