"""`resets`: each document of a packed row is read as a first call would read it."""

import random

import pytest
import torch
from helpers import close, padded, tiny, tokens

import transformers_xl as xl


def causal_model(draw):
    options = {
        "mem_len": draw.choice([1, 5, 30]),
        "same_length": draw.random() < 0.5,
        "clamp_len": draw.choice([-1, 3]),
    }
    if draw.random() < 0.3:
        return tiny(xl.XLNetModel, attn_type="uni", reuse_len=draw.choice([None, 4]), **options)
    flags = {flag: draw.random() < 0.6 for flag in ("pre_lnorm", "window_follows_memory", "zero_init_mems")}
    return tiny(xl.TransfoXLModel, **flags, **options)


@pytest.mark.parametrize("seed", range(60))
def test_each_document_is_read_as_if_alone(seed):
    draw = random.Random(seed)
    model, mems, alone, losses = causal_model(draw), None, [None] * 3, [0, 0]
    model.set_attn_implementation("eager" if seed % 5 == 0 else "sdpa")
    torch.set_grad_enabled(seed % 2 == 0)
    try:
        for _ in range(4):
            length = draw.randint(1, 14)
            rows = [tokens(draw.randint(1, length) if seed % 3 == 0 else length) for _ in alone]
            batch = padded(rows, draw.choice(["left", "right"]))
            real = batch["attention_mask"].bool()
            resets = real & (torch.rand(real.shape) < draw.choice([0, 0.2]))
            hidden, mems = model(**batch, resets=resets, mems=mems, return_dict=False)
            for index, row in enumerate(rows):
                starts, pieces = resets[index, real[index]].nonzero()[:, 0].tolist(), []
                for number, piece in enumerate(row.tensor_split(starts)):
                    if len(piece):
                        expected, alone[index] = model(piece[None], mems=None if number else alone[index]).to_tuple()
                        pieces.append(expected[0])
                results = hidden[index, real[index]], torch.cat(pieces)
                close(*results)
                losses = [loss + result.sin().mean() for loss, result in zip(losses, results, strict=True)]
        if torch.is_grad_enabled():
            close(*(torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True) for loss in losses))
    finally:
        torch.set_grad_enabled(True)


def test_nothing_before_a_reset_gets_a_gradient():
    model, embeds = tiny(xl.TransfoXLModel), torch.randn(1, 9, 24, requires_grad=True)
    model(inputs_embeds=embeds, resets=torch.arange(9)[None] == 4)[0][:, 4:].sin().sum().backward()
    assert (embeds.grad.abs().sum(dim=-1)[0] > 0).tolist() == [False] * 4 + [True] * 5


def test_a_row_is_reset_to_zeros_even_if_the_given_memory_was_shorter():
    model, ids = tiny(xl.TransfoXLModel, mem_len=12, pre_lnorm=True, same_length=False), tokens(1, 6)
    output = model(ids[:, :4], mems=[torch.randn(2, 1, 24)] * 3, resets=torch.tensor([[0, 1, 0, 0]]))
    expected = model(ids[:, 1:4])
    close(output[0][:, 1:], expected[0])
    close(model(ids[:, 4:], mems=output.mems)[0], model(ids[:, 4:], mems=expected.mems)[0])


def test_xlnet_predicts_from_the_current_document_alone():
    model, ids = tiny(xl.XLNetModel, attn_type="uni"), tokens(1, 7)
    packed = model(ids, resets=torch.arange(7)[None] == 3, target_positions=torch.tensor([[5, 7]]))
    close(packed[0], model(ids[:, 3:], target_positions=torch.tensor([[2, 4]]))[0])


def test_wrong_resets_are_named():
    with pytest.raises(ValueError, match="left to right"):
        tiny(xl.XLNetModel)(tokens(2, 5), resets=torch.zeros(2, 5, dtype=torch.bool))
    with pytest.raises(ValueError, match=r"resets must have the shape \[2, 5\]"):
        tiny(xl.TransfoXLModel)(tokens(2, 5), resets=torch.zeros(2, dtype=torch.bool))
