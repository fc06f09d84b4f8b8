"""Seeded property tests of the attention cores, through whole models."""

import random

import pytest
import torch
from helpers import close, tiny, tokens

import transformers_xl as xl
from transformers_xl.modeling.attention import blocked


def random_case(seed):
    """A model and a two-segment input with a random mix of every feature."""
    draw = random.Random(seed)
    torch.manual_seed(seed)

    def maybe():
        return draw.random() < 0.5

    batch = draw.choice([2, 4])
    options = {"mem_len": draw.randint(1, 20), "clamp_len": draw.choice([-1, 1, 5]), "same_length": maybe()}
    if is_xlnet := maybe():
        options |= {"attn_type": draw.choice(["bi", "uni"]), "bi_data": maybe(), "d_head": 7}
        model = tiny(xl.XLNetModel, reuse_len=draw.choice([None, 3]), **options)
    else:
        flags = ("pre_lnorm", "untie_r", "window_follows_memory", "zero_init_mems")
        model = tiny(xl.TransfoXLModel, **{flag: maybe() for flag in flags}, **options)
    segments = []
    for length in (draw.randint(1, 19), draw.randint(1, 19)):
        inputs = {"input_ids": tokens(batch, length)}
        if maybe():
            sizes = torch.randint(length + 1, (batch, 1))
            right = torch.arange(length) < sizes
            inputs["attention_mask"] = draw.choice([right, right.flip(1), torch.rand(batch, length) < 0.7])
        if is_xlnet and maybe():
            inputs["token_type_ids"] = torch.randint(3, (batch, length))
        if is_xlnet and maybe():
            inputs["perm_mask"] = torch.rand(batch, length, length) < draw.choice([0.3, 0.95])
        if is_xlnet and maybe():
            inputs["target_positions"] = torch.randint(-1, length + 1, (batch, draw.randint(1, 9)))
        elif is_xlnet and maybe():
            inputs["input_q"] = torch.rand(batch, length) < 0.3
        if options.get("attn_type") != "bi" and maybe():
            inputs["resets"] = torch.rand(batch, length) < 0.15
        segments.append(inputs)
    return model, segments


def run(model, segments, attention):
    model.set_attn_implementation(attention)
    assert model.config._attn_implementation == attention
    model.zero_grad()
    outputs, mems = [], None
    for inputs in segments:
        output = model(**inputs, mems=mems)
        outputs.append(output.last_hidden_state)
        mems = output.mems
    if not torch.is_grad_enabled():
        return outputs
    sum(output.sin().mean() for output in outputs).backward()
    return outputs, {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("seed", range(80))
def test_the_tuned_core_equals_the_naive_one(seed, monkeypatch):
    monkeypatch.setattr(blocked, "block_shape", lambda *_: ([1, 2, 100][seed // 4 % 3], [1, 3, 4, 100][seed % 4]))
    if seed % 3 == 0:  # As for very long inputs.
        monkeypatch.setattr(blocked, "MAX_SHARED_MASK", 0)
        monkeypatch.setattr(blocked, "MAX_STORED_SCORES", 0)
    model, segments = random_case(seed)
    expected = run(model, segments, "eager")
    close(run(model, segments, "sdpa"), expected, 5e-5)
    with torch.no_grad():
        close(run(model, segments, "sdpa"), expected[0], 5e-5)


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


def run_stream(model, segments):
    outputs, mems = [], None
    for segment in segments:
        hidden, mems = model(segment, mems=mems, return_dict=False)
        outputs.append(hidden)
    return outputs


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
