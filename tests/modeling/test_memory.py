"""`mems`: a list to read, and a value to pass, cut, join and store."""

import copy
import pickle
import random

import pytest
import torch
from accelerate.utils import convert_to_fp32, send_to_device
from helpers import close, padded, tiny, tokens
from torch.utils import _pytree as pytree

import transformers_xl as xl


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
    expected = model(third, mems=list(branch.mems))[0]
    model(second, mems=mems)
    assert torch.equal(model(first, mems=mems)[0], branch[0]) and torch.equal(torch.stack(mems), before)
    close(model(third, mems=branch.mems)[0], expected, 1e-5)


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


@pytest.mark.parametrize(
    "copied",
    [
        lambda mems: [states.detach() for states in mems],
        lambda mems: tuple(states.double().clone().float() for states in mems),
        lambda mems: torch.stack(mems),
        lambda mems: xl.Memory([torch.cat([states[:2], states[2:]])[:, [0, 1]] for states in mems]),
    ],
)
def test_a_list_made_from_it_keeps_the_padding(model, copied):
    mems, ids = model(**padded([tokens(5), tokens(1)], "right")).mems, tokens(2, 3)
    for given in (mems, mems.reset_rows([0])):
        close(model(ids, mems=given)[0], model(ids, mems=copied(given))[0], 1e-5)


def test_a_token_of_negative_zeros_is_no_padding():
    model, embeds = tiny(xl.XLNetModel, n_layer=1), torch.full((1, 3, 24), -0.0)
    assert xl.Memory(list(model(inputs_embeds=embeds).mems)).attention_mask is None


def test_an_edit_changes_only_the_memory_that_was_edited(model):
    embeds, ids = torch.randn(2, 5, 24), tokens(2, 1)
    earlier = model(inputs_embeds=embeds).mems
    earlier_copy, later = copy.deepcopy(earlier), model(ids, mems=earlier).mems
    embeds.zero_()
    for states in later:
        states.data[:, 0] = 0
    close(list(earlier), list(earlier_copy), 0)
    close(model(ids, mems=later)[0], model(ids, mems=[states.clone() for states in later])[0], 1e-5)
    assert not later[0][:, 0].any()


def test_a_memory_from_inference_mode_can_be_trained_on(model):
    with torch.inference_mode():
        memories = model(tokens(1, 5)).mems, list(model(tokens(1, 5)).mems)
    for mems in memories:
        with torch.enable_grad():
            assert model(tokens(1, 3), mems=mems)[0].requires_grad


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}], ids=str)
@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetForTokenClassification])
def test_without_detaching_segments_have_the_gradients_of_one_call(cls, checkpointing):
    options = {"attn_type": "uni", "use_mems_train": True} if "XLNet" in cls.__name__ else {"zero_init_mems": False}
    model, batch = tiny(cls, mem_len=30, same_length=False, **options), padded([tokens(12), tokens(7)], "left")
    if checkpointing:
        model.train().gradient_checkpointing_enable(checkpointing)

    def gradients(logits):
        model.zero_grad()
        (logits.sin() * batch["attention_mask"][..., None]).mean().backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    mems, parts = None, []
    for start in range(0, 12, 4):
        output = model(
            **{name: value[:, start : start + 4] for name, value in batch.items()}, mems=mems, detach_mems=False
        )
        mems, parts = output.mems, [*parts, output.logits]
        with torch.no_grad():
            assert mems[0].requires_grad
    close(gradients(torch.cat(parts, dim=1)), gradients(model(**batch).logits), 1e-5)


def test_a_learned_memory_gets_its_gradient(model):
    learned = torch.randn(3, 4, 2, 24, requires_grad=True)
    with torch.enable_grad():
        output = model(tokens(2, 3), mems=list(learned))
        output[0].sin().sum().backward()
    assert learned.grad[:, -1].abs().amin(dim=-1).all() and not output.mems[0].requires_grad


def test_rows_can_be_selected_and_reset(model):
    mems, ids = model(**padded([tokens(5), tokens(2), tokens(4)], "left")).mems, tokens(3, 4)
    expected = model(ids, mems=mems)[0]
    close(model(ids[[2, 1, 1]], mems=mems.select_rows([2, 1, 1]))[0], expected[[2, 1, 1]], 1e-5)
    after_reset = model(ids, mems=mems.reset_rows(torch.tensor([True, False, False])))[0]
    close(after_reset[1:], expected[1:], 1e-5)
    close(after_reset[:1], model(ids[:1])[0], 1e-5)


def test_a_reset_forgets_even_nan(model):
    mems, ids = model(inputs_embeds=torch.full((1, 4, 24), torch.nan)).mems, tokens(1, 3)
    close(model(ids, mems=mems.reset_rows([0]))[0], model(ids)[0], 1e-5)


def test_wrong_rows_and_joins_are_named(model):
    mems = model(tokens(3, 4)).mems
    assert mems.reset_rows(torch.tensor([0, 1])).attention_mask.any(dim=1).tolist() == [False, False, True]
    for flags_or_rows in (torch.tensor([0, 1, 0]), [0, 1, 0], torch.ones(3)):
        with pytest.raises(ValueError, match="flags or row indices"):
            mems.reset_rows(flags_or_rows)
    for rows in ([3], [True, False], [0.5]):
        with pytest.raises(IndexError, match="has 3 rows"):
            mems.select_rows(rows)
    with pytest.raises(TypeError, match="Memory.cat"):
        torch.cat([mems, mems])
    with pytest.raises(ValueError, match="2 layers.*3 layers"):
        xl.Memory.cat([mems, mems[:2]])


def test_other_files_are_not_taken_for_a_memory(tmp_path):
    tiny(xl.XLNetModel).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not written by Memory.save"):
        xl.Memory.load(tmp_path / "model.safetensors")
    xl.Memory([torch.ones(9, 2, 24)]).save(tmp_path / "mems")
    (tmp_path / "mems").write_bytes((tmp_path / "mems").read_bytes()[:-8])
    with pytest.raises(ValueError, match="not a complete file"):
        xl.Memory.load(tmp_path / "mems")


@pytest.mark.parametrize("seed", range(6))
def test_any_life_of_a_memory_leaves_each_row_as_if_alone(model, seed, tmp_path):
    draw, path = random.Random(seed), tmp_path / "mems"

    def read(mems, alone):
        rows = [tokens(draw.choice([0, 1, 1, 3, 9]) if index else draw.randint(1, 9)) for index in range(len(alone))]
        batch = padded(rows, draw.choice(["left", "right"]))
        with torch.set_grad_enabled(draw.random() < 0.2):
            hidden, mems = model(**batch, mems=mems, return_dict=False)
        alone = list(alone)
        for index, row in enumerate(rows):
            if len(row):
                expected, alone[index] = model(row[None], mems=alone[index] and list(alone[index]), return_dict=False)
                close(hidden[index, batch["attention_mask"][index].bool()], expected[0])
        return mems, alone

    mems, alone = read(None, [None] * 2)
    for action in draw.choices(["read", "read", "select", "join", "reset", "save", "pickle"], k=20) + ["read"]:
        rows = draw.choices(range(len(alone)), k=draw.randint(1, 3))
        if action == "read":
            mems, alone = read(mems, alone)
        elif action == "select":
            mems, alone = mems.select_rows(rows), [alone[row] for row in rows]
        elif action == "join":
            other, others = read(None, [None])
            mems, alone = xl.Memory.cat([other, None, mems]), [*others, None, *alone]
        elif action == "reset":
            mems, alone = mems.reset_rows(sorted(set(rows))), [None if i in rows else m for i, m in enumerate(alone)]
        elif action == "save":
            mems.save(path)
            mems = xl.Memory.load(path)
        else:
            torch.save(mems, path)
            mems = torch.load(path)


def test_a_memory_without_a_limit_lets_go_of_what_was_reset():
    model = tiny(xl.XLNetModel, mem_len=None)
    mems = model(tokens(2, 30)).mems.reset_rows([0, 1])
    assert len(model(tokens(2, 3), mems=mems).mems[0]) == 3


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
