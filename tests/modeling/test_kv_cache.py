"""Cached keys serve whenever they can, and never once the model computes something else."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from helpers import close, dense_flops, layers_of, padded, randomise, rows_projected, tiny, tokens
from peft import LoraConfig, get_peft_model
from torch.distributed.utils import _apply_to_tensors
from torch.nn.utils import prune

import transformers_xl as xl
from transformers_xl.modeling.xlnet.projections import use_linear_layers


def filled(model, **options):
    return model(tokens(2, 5), mems=model(tokens(2, 5), **options).mems, **options).mems


def check_next_call(model, mems, **options):
    for ids in (tokens(2, 1), tokens(2, 3)):
        with torch.enable_grad():
            uncached = model(ids, mems=mems, **options)[0].detach()
        close(model(ids, mems=mems, **options)[0], uncached)


def weights(model, *names):
    return [weight for name, weight in model.named_parameters() if name.removesuffix(".weight").endswith(names)]


def projections(model, *names):
    for layer in layers_of(model) if model.config.model_type == "xlnet" else ():
        use_linear_layers(layer.rel_attn)
    return [module for name, module in model.named_modules() if name.rpartition(".")[2] in names]


def optimizer_step(model, **options):
    with torch.enable_grad():
        model(tokens(2, 5))[0].sin().sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, **options).step()


def hook(*names):
    return lambda model: [m.register_forward_hook(lambda _, x, y: y.clamp(max=0.5)) for m in projections(model, *names)]


CHANGES = {
    "optimizer": optimizer_step,
    "fused optimizer": lambda model: optimizer_step(model, fused=True),
    "load_state_dict": lambda model: model.load_state_dict(randomise(copy.deepcopy(model), 1).state_dict()),
    "data": lambda model: [parameter.data.mul_(1.5) for parameter in model.parameters()],
    "last rows": lambda model: [weight.data[-2:].zero_() for weight in weights(model, ".v", "qkv_net")],
    "one weight": lambda model: weights(model, ".r", "r_net")[0].data.view(-1)[89].add_(1),
    "norm": lambda model: [m.bias.data.add_(0.5) for m in projections(model, "layer_norm")],
    "prune": lambda model: [prune.l1_unstructured(m, "weight", 0.4) for m in projections(model, "k", "qkv_net")],
    "hook on keys": hook("k", "qkv_net"),
    "hook on positions": hook("r", "r_net"),
    "hook on dropout": hook("drop", "dropout"),
    "new data": lambda model: [setattr(p, "data", p.data * 1.5) for p in model.parameters()],
    "new shared biases": lambda model: [setattr(p, "data", p.data + 1) for p in model.parameters(recurse=False)],
    "transposed data": lambda model: [
        setattr(w, "data", w.data.t().contiguous().t()) for w in weights(model, "0", "1")
    ],
    "epsilon": lambda model: [setattr(m, "eps", 0.5) for m in model.modules() if hasattr(m, "eps")],
    "activation": lambda model: [
        m.add_module(name, torch.nn.Tanh())
        for m in list(model.modules())
        for name, child in list(m.named_children())
        if isinstance(child, torch.nn.ReLU) or name == "activation_function"
    ],
    "to": lambda model: model.to(torch.float64),
    "there and back": lambda model: model.bfloat16().float(),
    "clamp_len": lambda model: setattr(model, "clamp_len", 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_cache_follows_the_model(model, change):
    mems = model(tokens(2, 1), mems=filled(model)).mems  # Also the decoder has seen the model.
    CHANGES[change](model)
    check_next_call(model, mems)


@pytest.mark.parametrize("change", CHANGES)
def test_a_new_text_follows_the_model(model, change):
    ids = tokens(1, 260)
    model(ids)
    CHANGES[change](model)
    with torch.enable_grad():
        uncached = model(ids)[0].detach()
    close(model(ids)[0], uncached)


def test_steps_of_one_token_follow_each_call_s_batch_and_window():
    model = tiny(xl.TransfoXLModel, mem_len=6)
    with torch.no_grad():
        mems = filled(model)
        for options in ({"same_length": False}, {"clamp_len": 2}, {"mem_len": 3}):
            model(tokens(1, 1), mems=mems.select_rows([1]), **options)
            check_next_call(model, mems, **options)
            check_next_call(model, mems)


def test_texts_share_their_position_keys_without_keeping_the_model_alive(model):
    model = copy.deepcopy(model)
    first, second = (dense_flops(partial(model, tokens(1, 260))) for _ in range(2))
    assert second < 0.9 * first
    kept = weakref.ref(model)
    del model
    gc.collect()
    assert kept() is None


def test_the_cache_follows_a_hook_that_is_switched_or_removed(model):
    scale = [2.0]
    hooks = [m.register_forward_hook(lambda _, x, y: y * scale[0]) for m in projections(model, "v", "qkv_net")]
    mems, scale[0] = filled(model), 0.5
    check_next_call(model, mems)
    for handle in hooks:
        handle.remove()
    check_next_call(model, mems)


def test_the_memory_holds_what_attention_was_given(model):
    for attention in projections(model, "rel_attn", "dec_attn"):
        attention.register_forward_pre_hook(lambda _, inputs: (inputs[0] + 1, *inputs[1:]))
    check_next_call(model, filled(model))


def test_the_cache_follows_each_row_s_adapter(model):
    adapted = get_peft_model(model, LoraConfig(init_lora_weights=False))
    adapted.add_adapter("other", LoraConfig(init_lora_weights=False))
    mems = filled(adapted.eval(), adapter_names=["default", "default"])
    check_next_call(adapted, mems, adapter_names=["default", "other"])


def test_the_cache_follows_an_int8_model_s_weights(model):
    quantized, other = xl.quantize(model), xl.quantize(randomise(copy.deepcopy(model), 1))
    mems, ids = filled(quantized), tokens(2, 3)
    quantized.load_state_dict(other.state_dict())
    close(quantized(ids, mems=mems)[0], other(ids, mems=list(mems))[0])


@pytest.mark.parametrize("cls", [xl.TransfoXLModel, xl.XLNetModel])
@torch.no_grad()
def test_layers_that_are_compiled_alone_follow_the_model(cls):
    torch.compiler.reset()
    model = tiny(cls, n_layer=1)
    mems, ids = filled(model), tokens(2, 3)
    expected = randomise(model, 1)(ids, mems=list(mems))
    layers_of(model)[0].compile(backend="eager", fullgraph=True)
    actual = model(ids, mems=mems)
    close((actual[0], list(actual.mems)), (expected[0], list(expected.mems)))


def test_a_layer_s_arguments_survive_the_walk_of_fsdp_s_mixed_precision(model):
    for layer in layers_of(model):
        layer.register_forward_pre_hook(lambda _, inputs: _apply_to_tensors(lambda tensor: tensor, inputs))
    check_next_call(model, filled(model))


def test_the_cache_follows_edits_of_the_states(model):
    mems = filled(model)
    mems[1][:, 0] = 0
    check_next_call(model, mems)
    check_next_call(model, mems.select_rows([1, 0]))


def test_a_later_call_leaves_a_pending_backward_pass_alone(model):
    mems, ids = filled(model), tokens(2, 1)
    with torch.enable_grad():
        loss, expected = (model(ids, mems=given)[0].sin().sum() for given in (mems, copy.deepcopy(mems)))
    model(ids, mems=mems)
    close(*(torch.autograd.grad(each, list(model.parameters()), materialize_grads=True) for each in (loss, expected)))


def test_a_call_leaves_nothing_in_the_model(model):
    before = len(pickle.dumps(model))
    filled(model)
    assert len(pickle.dumps(model)) == before


@pytest.mark.parametrize(
    "use",
    [
        lambda mems: mems,
        lambda mems: mems.select_rows([1, 0]),
        lambda mems: mems.reset_rows([1]),
        lambda mems: xl.Memory.cat([None, mems.select_rows([0])]),
    ],
)
def test_only_the_new_tokens_are_projected(model, use):
    with torch.inference_mode():
        mems = use(model(**padded([tokens(9), tokens(4)], "right"), mems=filled(model)).mems)
    step = partial(model, tokens(2, 3), mems=mems)
    step()
    length = len(mems[0])  # Reading a state keeps the KV cache.
    cached, uncached = dense_flops(step), dense_flops(partial(step, mems=copy.deepcopy(mems)))
    flops_per_state = 2 * sum(weight.numel() for weight in weights(model, ".k", ".v", "qkv_net"))
    flops_per_state *= 1 if model.config.model_type == "xlnet" else 2 / 3
    assert uncached - cached >= 2 * (length - 1) * flops_per_state  # One state may stand for the zeros.


def test_a_hook_sees_only_the_user_s_data(model):
    mems = filled(model)
    with rows_projected(model) as rows:
        model(tokens(2, 3), mems=mems)
    assert rows == [len(mems[0]) + 3]


@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_generate_keeps_a_kv_cache_beside_a_hook(cls, attention):
    model, ids = tiny(cls, eos_token_id=None, zero_init_mems=False, attn_implementation=attention), tokens(1, 5)
    expected = model.generate(ids, max_new_tokens=4, num_beams=2)
    with rows_projected(model) as rows:
        assert torch.equal(model.generate(ids, max_new_tokens=4, num_beams=2), expected)
    assert rows == [5, 1, 1, 1]


@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel])
def test_generate_keeps_a_kv_cache_with_an_unmerged_adapter(cls):
    model = get_peft_model(tiny(cls, eos_token_id=None, mem_len=60), LoraConfig(init_lora_weights=False)).eval()
    run = partial(model.generate, tokens(1, 40), max_new_tokens=20, return_dict_in_generate=True, output_logits=True)
    assert dense_flops(run) < 0.25 * dense_flops(partial(run, use_cache=False))
    output = run()
    close(output.logits, run(use_cache=False).logits)
    with model.disable_adapter(), torch.no_grad():
        close(*(model(output.sequences[:, -1:], mems=m).logits for m in (output.mems, copy.deepcopy(output.mems))))
