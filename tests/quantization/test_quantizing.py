import copy
import pickle

import peft
import pytest
import torch
import transformers
from helpers import close, tiny, tokens
from torch import nn

import transformers_xl as xl
from transformers_xl import quantize
from transformers_xl.native import library
from transformers_xl.quantization.int8_linear import WEIGHT_LIMIT, Int8Linear

MODELS = {
    "transfo-xl": lambda: tiny(xl.TransfoXLLMHeadModel, zero_init_mems=False, same_length=False),
    "one table": lambda: tiny(xl.TransfoXLLMHeadModel, div_val=1, zero_init_mems=False, same_length=False),
    "xlnet": lambda: tiny(xl.XLNetLMHeadModel, attn_type="uni"),
}


def near(actual, expected, share=0.05):
    assert (actual - expected).norm() < share * (expected - expected.mean()).norm()


@pytest.fixture(params=["kernel", "pytorch"])
def engine(request, monkeypatch):
    if request.param == "pytorch":
        monkeypatch.setattr(library, "load", lambda: None)


@pytest.mark.parametrize("rows", [1, 3, 70])
def test_the_integer_product_is_exact_at_the_extremes(rows, engine):
    weight = torch.randint(-WEIGHT_LIMIT, WEIGHT_LIMIT + 1, (37, 771))
    weight[:, 0], weight[0], weight[1] = WEIGHT_LIMIT, WEIGHT_LIMIT, -WEIGHT_LIMIT
    inputs = torch.randint(0, 256, (rows, 771))
    inputs[0], inputs[:, 1], inputs[:, 0] = 255, 255, 0
    actual = Int8Linear(weight.float(), None).eval()(inputs.float())
    torch.testing.assert_close(actual, (inputs @ weight.T).float(), atol=0.25, rtol=1e-6)


def test_a_row_has_the_same_result_in_any_batch(engine):
    layer = nn.Linear(50, 33)
    int8, inputs = quantize(layer), torch.randn(40, 50) * torch.logspace(-3, 3, 40)[:, None]
    inputs[1], inputs[2], inputs[3, 0], inputs[4, 0] = 0, 7, torch.nan, torch.inf
    together = int8(inputs.view(4, 10, 50)).view(40, 33)
    assert not together[3:5].isfinite().any()
    for row in (0, 1, 2, *range(5, 40)):
        assert torch.equal(int8(inputs[row]), together[row])
        near(together[row], layer(inputs[row]), 0.02)
    assert int8(inputs[:0]).shape == (0, 33) and int8(inputs.bfloat16()).dtype == torch.bfloat16
    assert torch.equal(int8(inputs[5:].T.contiguous().T), together[5:])


@pytest.mark.parametrize("kind", MODELS)
def test_language_models_keep_their_memory_and_leave_the_original_alone(kind):
    model, ids = MODELS[kind](), tokens(2, 12)
    expected, int8 = model(ids).logits, quantize(model)
    assert type(int8) is type(model) and torch.equal(model(ids).logits, expected)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert sum(type(module) is nn.Linear for module in int8.modules()) == (kind == "one table")
    whole = int8(ids).logits
    near(whole, expected)
    with torch.no_grad():
        near(int8(ids[:, 7:], mems=int8(ids[:, :7]).mems).logits, whole[:, 7:], 0.02)
    assert int8.generate(ids, min_new_tokens=3, max_new_tokens=3).shape == (2, 15)


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_copies_pickles_and_state_dicts(kind):
    model, ids = MODELS[kind](), tokens(2, 6)
    int8 = quantize(model)
    for parameter in model.parameters():
        parameter.neg_()
    other = quantize(model)
    mems = other(ids).mems  # With keys that the old weights made.
    other.load_state_dict(int8.state_dict())
    for twin in (other, copy.deepcopy(int8), pickle.loads(pickle.dumps(int8)), quantize(int8)):
        close(twin(ids, mems=mems).logits, int8(ids, mems=list(mems)).logits)
    with pytest.raises(RuntimeError, match="not int8"):
        other.load_state_dict(model.state_dict(), strict=False)


def test_other_architectures():
    ids, states = tokens(2, 6), torch.randn(2, 6, 32)
    t5 = transformers.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=40, num_layers=1, num_heads=2)
    t5 = transformers.T5ForConditionalGeneration(t5).eval()
    near(quantize(t5)(ids, decoder_input_ids=ids).logits, t5(ids, decoder_input_ids=ids).logits)
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2)).eval()
    assert isinstance(quantize(gpt2).transformer.h[0].mlp.c_fc, Int8Linear)
    near(quantize(gpt2)(ids).logits, gpt2(ids).logits)
    encoder = nn.TransformerEncoderLayer(32, 2, 40, batch_first=True).eval()
    near(quantize(encoder)(states), encoder(states))


def test_hooks_and_adapters_still_act():
    model, ids = MODELS["xlnet"](), tokens(2, 6)
    model.transformer.layer[0].ff.layer_2.register_forward_hook(lambda module, inputs, output: -output)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["o"], init_lora_weights=False))
    int8 = quantize(adapted.eval())
    near(int8(ids).logits, adapted(ids).logits)
    with pytest.raises(RuntimeError, match="cannot be changed"):
        int8.merge_and_unload()


def test_what_it_cannot_do_is_refused():
    model, ids = MODELS["xlnet"](), tokens(2, 6)
    int8 = quantize(model)
    with pytest.raises(RuntimeError, match="Export the float model"):
        xl.export(int8)
    with pytest.raises(RuntimeError, match="no gradients"):
        int8(inputs_embeds=torch.randn(1, 3, 24, requires_grad=True))
    with pytest.raises(RuntimeError, match="for inference"):
        int8.train()(ids)
    with pytest.raises(RuntimeError, match="runs on the CPU"):
        quantize(nn.Linear(3, 3))(torch.empty(1, 3, device="meta"))
    with pytest.raises(ValueError, match="is on meta"):
        quantize(model.to("meta"))
    with pytest.raises(ValueError, match="no plain nn.Linear"):
        quantize(nn.Conv1d(2, 2, 1))
