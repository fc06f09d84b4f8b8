"""`mems`: a list to read, a value to pass, and a cache that is never stale."""

import copy
import pickle

import pytest
import torch
from accelerate.utils import convert_to_fp32, send_to_device
from helpers import close, padded, randomise, tiny, tokens
from torch.utils import _pytree as pytree

import transformers_xl as xl

MODELS = {
    "xlnet": (xl.XLNetModel, {}),
    "xlnet-reuse": (xl.XLNetModel, {"reuse_len": 3, "mem_len": 5}),
    "xlnet-uni": (xl.XLNetModel, {"attn_type": "uni", "same_length": True, "mem_len": 6}),
    "transfo-xl": (xl.TransfoXLModel, {"mem_len": 6, "pre_lnorm": True}),
    "transfo-xl-empty": (xl.TransfoXLModel, {"zero_init_mems": False, "window_follows_memory": True}),
}


@pytest.fixture(params=MODELS)
def model(request):
    cls, options = MODELS[request.param]
    with torch.no_grad():
        yield tiny(cls, **options)


def uncached(model, ids, mems):
    with torch.enable_grad():
        return model(ids, mems=mems).last_hidden_state.detach()


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_run_as_if_alone_across_segments(model, side, grad):
    lengths = [(7, 2, 4), (1, 7, 0), (3, 5, 8), (4, 4, 4)]
    mems, alone = None, [None] * 3
    for sizes in lengths:
        rows = [tokens(size) for size in sizes]
        batch = padded(rows, side)
        with torch.set_grad_enabled(grad):
            output = model(**batch, mems=mems)
        mems = output.mems
        for index, row in enumerate(rows):
            if len(row):
                hidden, alone[index] = model(row[None], mems=alone[index], return_dict=False)
                close(output.last_hidden_state[index, batch["attention_mask"][index].bool()], hidden[0])


def test_it_reads_like_a_list(model):
    mems = model(tokens(2, 5)).mems
    assert len(mems) == len(mems[:]) == 3 and mems[-1].shape[1:] == (2, 24)
    assert all(state.is_contiguous() and not state.requires_grad for state in mems)
    ids = tokens(2, 4)
    close(model(ids, mems=list(mems))[0], model(ids, mems=mems)[0], 1e-5)


def test_it_is_a_value(model):
    mems = model(tokens(2, 2), mems=model(tokens(2, 5)).mems).mems
    before, first, second, third = torch.stack(mems), tokens(2, 1), tokens(2, 1), tokens(2, 3)
    branch = model(first, mems=mems)
    expected = uncached(model, third, branch.mems)
    model(second, mems=mems)
    assert torch.equal(model(first, mems=mems)[0], branch[0]) and torch.equal(torch.stack(mems), before)
    close(model(third, mems=branch.mems)[0], expected, 1e-5)


def test_inference_projects_only_the_new_tokens():
    model, rows = tiny(xl.TransfoXLModel), []
    attention = model.layers[0].dec_attn
    for layer in (attention.qkv_net, attention.r_net):
        layer.register_forward_hook(lambda module, inputs, output: rows.append(inputs[0].shape[1]))
    with torch.inference_mode():
        mems = model(tokens(2, 9)).mems
    rows.clear()
    with torch.no_grad():
        model(tokens(2, 1), mems=model(tokens(2, 3), mems=mems).mems)
    assert rows == [3, 1]


def optimizer_step(model, **options):
    with torch.enable_grad():
        model(tokens(2, 5))[0].sin().sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, **options).step()


CHANGES = {
    "optimizer": optimizer_step,
    "fused optimizer": lambda model: optimizer_step(model, fused=True),
    "load_state_dict": lambda model: model.load_state_dict(randomise(copy.deepcopy(model), 1).state_dict()),
    "data": lambda model: [parameter.data.mul_(1.5) for parameter in model.parameters()],
    "one row": lambda model: [p.data[1].zero_() for p in model.parameters() if p.dim() == 2],
    "to": lambda model: model.to(torch.float64),
    "there and back": lambda model: model.bfloat16().float(),
    "clamp_len": lambda model: setattr(model, "clamp_len", 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_caches_follow_the_weights(model, change):
    mems, ids = model(tokens(2, 5), mems=model(tokens(2, 5)).mems).mems, tokens(2, 3)
    CHANGES[change](model)
    close(model(ids, mems=mems)[0], uncached(model, ids, mems))


def test_caches_follow_edits_of_the_states(model):
    mems, ids = model(tokens(2, 5), mems=model(tokens(2, 5)).mems).mems, tokens(2, 3)
    mems[1][:, 0] = 0
    close(model(ids, mems=mems)[0], uncached(model, ids, mems), 1e-5)


@pytest.mark.parametrize(
    "walk",
    [
        convert_to_fp32,
        lambda output: send_to_device(output, "cpu"),
        lambda output: pytree.tree_map(lambda leaf: leaf, output),
        lambda output: pickle.loads(pickle.dumps(output)),
        copy.deepcopy,
    ],
)
def test_padding_survives_walks_over_outputs(model, walk):
    output, ids = model(**padded([tokens(5), tokens(1)], "right")), tokens(2, 3)
    close(model(ids, mems=walk(output).mems)[0], model(ids, mems=output.mems)[0], 1e-5)


def test_rows_can_be_selected_and_reset(model):
    mems, ids = model(**padded([tokens(5), tokens(2), tokens(4)], "left")).mems, tokens(3, 4)
    expected = model(ids, mems=mems)[0]
    close(model(ids[[2, 1, 1]], mems=mems.select_rows([2, 1, 1]))[0], expected[[2, 1, 1]], 1e-5)
    after_reset = model(ids, mems=mems.reset_rows(torch.tensor([True, False, False])))[0]
    close(after_reset[1:], expected[1:], 1e-5)
    close(after_reset[:1], model(ids[:1], mems=[torch.zeros(0, 1, 24)] * 3)[0], 1e-5)


def test_mem_len_0_keeps_nothing(model):
    model.mem_len = 0
    assert model(tokens(2, 5)).mems is None


@pytest.mark.parametrize(
    "shape, depth, message",
    [((4, 3, 24), 3, "batch size 3.*batch size 2"), ((4, 2, 8), 3, "width 8.*width 24"), ((4, 2, 24), 5, "5 l.*has 3")],
)
def test_the_wrong_memory_is_named(model, shape, depth, message):
    with pytest.raises(ValueError, match=message):
        model(tokens(2, 5), mems=[torch.zeros(shape)] * depth)
