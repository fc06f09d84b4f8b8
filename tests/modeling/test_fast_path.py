"""The fast path and the attention kernels against the plain path with naive attention, through whole models."""

import random
import sys
from functools import partial

import pytest
import torch
from helpers import close, dense_flops, layers_of, padded, tiny, tokens
from peft import LoraConfig, inject_adapter_in_model
from random_cases import CLASSIFIERS, check_extreme_values, check_strided_weights, random_case, run, run_stream
from torch.autograd import forward_ad

import transformers_xl as xl
from transformers_xl.modeling.fast import blocked_attention as blocked
from transformers_xl.modeling.fast import cpu_ops


@pytest.mark.parametrize("seed", range(160))
def test_the_fast_path_equals_the_plain_one(seed, monkeypatch, without_kernels):
    """tests/native has the same with the C++ kernels."""
    monkeypatch.setattr(blocked, "block_shape", lambda *_: ([1, 2, 100][seed // 4 % 3], [1, 3, 4, 100][seed % 4]))
    if seed % 3 == 0:  # As for very long inputs.
        monkeypatch.setattr(blocked, "MAX_SHARED_MASK", 0)
        monkeypatch.setattr(blocked, "MAX_STORED_SCORES", 0)
    model, segments = random_case(seed)
    expected = run(model, segments, "eager")
    close(run(model, segments, "sdpa"), expected, 5e-5)
    with torch.no_grad():
        close(run(model.eval(), segments, "sdpa"), expected[:2], 5e-5)


@pytest.mark.parametrize("seed", range(16))
def test_strided_weights(seed, monkeypatch, without_kernels):
    check_strided_weights(seed, monkeypatch)


@pytest.mark.parametrize("seed", range(48))
def test_extreme_values(seed, without_kernels):
    check_extreme_values(seed)


@pytest.mark.parametrize("cls", [xl.TransfoXLModel, xl.XLNetModel])
@pytest.mark.parametrize("grad", [False, True])
def test_forward_mode_derivatives(cls, grad, monkeypatch):
    monkeypatch.setattr(cpu_ops, "LARGE_WEIGHT", 0)
    model, (embeds, tangent) = tiny(cls), torch.randn(2, 2, 6, 24)

    def last_step(embeds):
        return model(inputs_embeds=embeds[:, 5:], mems=model(inputs_embeds=embeds[:, :5]).mems)[0]

    def derivatives(attention):
        model.set_attn_implementation(attention)
        with forward_ad.dual_level():
            by_dual = forward_ad.unpack_dual(last_step(forward_ad.make_dual(embeds, tangent))).tangent
        return by_dual, torch.func.jvp(last_step, (embeds,), (tangent,))[1]

    expected = derivatives("eager")
    with torch.set_grad_enabled(grad):
        close(derivatives("sdpa"), expected)


@pytest.mark.parametrize("cls", CLASSIFIERS)
@pytest.mark.parametrize("setup", ["bare", "lora", "checkpointing"])
def test_a_classifier_skips_its_padding(cls, setup):
    model, batch = tiny(cls, mem_len=0).train(), padded([tokens(40), *(tokens(10) for _ in range(7))], "right")
    if setup == "lora":
        inject_adapter_in_model(LoraConfig(), model)
    if setup == "checkpointing":
        model.gradient_checkpointing_enable()
    fast, plain = (dense_flops(partial(model, **batch, output_hidden_states=flag)) for flag in (False, True))
    assert fast < 0.4 * plain


@pytest.mark.parametrize("cls", CLASSIFIERS)
@pytest.mark.parametrize("place", ["base model", "last layer", "inside a layer", "global", "pooling"])
def test_a_hook_sees_every_position(cls, place):
    model, batch, seen = tiny(cls), padded([tokens(size) for size in (12, 9, 6, 5)], "right"), []
    last, pooling = layers_of(model)[-1], getattr(model, "sequence_summary", None)
    expected = model(**batch, output_hidden_states=True).hidden_states[-1]
    module = {"base model": model.transformer, "inside a layer": list(last.children())[1]}.get(place, last)

    def note(called, inputs, output):
        if called is pooling or called is module:
            seen.append(inputs[0] if called is pooling else output if torch.is_tensor(output) else output[0])

    hooked = (pooling or module) if place == "pooling" else module
    register = (
        torch.nn.modules.module.register_module_forward_hook if place == "global" else hooked.register_forward_hook
    )
    with register(note):
        model(**batch)
    close(seen[0], expected)


def test_dropout_that_is_switched_on_in_evaluation_also_acts_in_decoding():
    model, ids = tiny(xl.TransfoXLModel, dropout=0.5), tokens(2, 1)
    layers_of(model)[1].dec_attn.drop.train()
    with torch.no_grad():
        mems = model(tokens(2, 5)).mems
        assert not torch.equal(model(ids, mems=mems)[0], model(ids, mems=mems)[0])


@pytest.mark.parametrize("cls", [xl.TransfoXLModel, xl.XLNetModel])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("length", [1, 5])
def test_a_default_call_is_short_enough_to_read(cls, grad, length):
    model, ids, entered = tiny(cls), tokens(2, length), set()
    with torch.set_grad_enabled(grad):
        mems = model(ids).mems
        sys.setprofile(lambda frame, *_: entered.add((frame.f_globals["__name__"], frame.f_code)))
        model(ids, mems=mems)
        sys.setprofile(None)
    named = [module for module, code in entered if "<" not in (code.co_filename[0], code.co_name[0])]
    ours = [module for module in named if module.startswith("transformers_xl")]
    assert 40 < len(ours) <= 70 and len(set(ours)) <= 18


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("seed", range(6))
def test_no_position_sees_what_its_mask_forbids(seed, attention):
    torch.manual_seed(seed)
    model, length = tiny(xl.XLNetModel, n_layer=1, attn_implementation=attention), 7
    forbidden, real = torch.rand(1, length, length) < 0.4 + seed / 8, torch.rand(1, length) < 0.8
    allowed = ~forbidden[0] & real

    def sees(**targets):
        def output(embeds):
            return model(inputs_embeds=embeds, perm_mask=forbidden, attention_mask=real, **targets)[0][0, :, 0]

        return torch.autograd.functional.jacobian(output, torch.randn(1, length, 24)).abs().sum(dim=(1, 3)) > 0

    assert torch.equal(sees(), allowed | torch.eye(length, dtype=torch.bool))
    assert torch.equal(sees(target_mapping=torch.eye(length)[None]), allowed)


@pytest.mark.parametrize("follows, window", [(False, 4), (True, 5)])
def test_same_length_shows_each_position_its_window_and_no_future(follows, window):
    model = tiny(xl.TransfoXLModel, n_layer=1, mem_len=4, window_follows_memory=follows)
    jacobian = torch.autograd.functional.jacobian(lambda x: model(inputs_embeds=x)[0][0, :, 0], torch.randn(1, 9, 24))
    assert torch.equal(jacobian.abs().sum(dim=(1, 3)) > 0, torch.ones(9, 9).tril().triu(1 - window).bool())


@pytest.mark.parametrize("seed", range(12))
def test_a_stream_in_segments_equals_one_pass(seed):
    draw = random.Random(seed)
    options = {"mem_len": 200, "clamp_len": draw.choice([-1, 9]), "same_length": False}
    model = tiny(xl.XLNetModel, attn_type="uni", **options) if seed % 2 else tiny(xl.TransfoXLModel, **options)
    model.config.zero_init_mems = False
    sizes = [draw.choice([1, 1, 2, 7, 40]) for _ in range(5)] + [1] * 35
    ids = tokens(2, sum(sizes))
    with torch.set_grad_enabled(seed % 3 == 0):
        pieces = run_stream(model, ids.split(sizes, dim=1))
    close(torch.cat(pieces, dim=1), model(ids).last_hidden_state)


def test_attention_memory_is_linear_in_length():
    model = tiny(xl.XLNetModel, n_layer=1)

    def largest_allocation_and_saved(length):
        saved = {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.profiler.profile(profile_memory=True) as profile:
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                output = model(tokens(1, length), token_type_ids=torch.zeros(1, length, dtype=torch.long))
            del output
        return max(event.self_cpu_memory_usage for event in profile.events()), sum(saved.values())

    for short, long in zip(largest_allocation_and_saved(2100), largest_allocation_and_saved(4200), strict=True):
        assert long < 2.2 * short
