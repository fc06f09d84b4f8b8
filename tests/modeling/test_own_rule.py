"""A model that overrides `update_memory` gets its own memory on every route."""

import random

import pytest
import torch
from helpers import close, padded, randomise, tiny, tokens

import transformers_xl as xl


def papers(self, layer, memory, states, mem_len):
    return torch.cat([memory, states], dim=1)[:, -mem_len:]


def first_tokens(self, layer, memory, states, mem_len):
    both = torch.cat([memory, states], dim=1)
    return both if both.shape[1] <= mem_len else torch.cat([both[:, :2], both[:, 2 - mem_len :]], dim=1)


def compressing(self, layer, memory, states, mem_len):
    both = torch.cat([memory, states], dim=1)
    extra = both.shape[1] - mem_len
    return both if extra <= 0 else torch.cat([both[:, : extra + 1].mean(1, keepdim=True), both[:, extra + 1 :]], dim=1)


def by_layer(self, layer, memory, states, mem_len):
    both = torch.cat([memory, states], dim=1)
    return both[:, max(0, both.shape[1] - (2, mem_len, 0)[layer]) :]


RULES = [first_tokens, compressing, by_layer]
HEADS = [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel]


def build(cls, rule, **options):
    settings = {"mem_len": 6, "same_length": False, "eos_token_id": None, "attn_type": "uni"}
    if cls.__name__.startswith("TransfoXL"):
        settings |= {"attn_type": 0, "zero_init_mems": False}
    model = tiny(cls, **settings | options)
    if rule is not None:
        model.transformer = type("Own", (type(model.transformer),), {"update_memory": rule})(model.config)
        model.tie_weights()
    return randomise(model)


def in_pieces(model, row, sizes, mems=None):
    logits = []
    for piece in row[None].split(sizes, dim=1):
        output = model(piece, mems=mems)
        logits.append(output.logits[0])
        mems = output.mems
    return torch.cat(logits), mems


def random_case(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    cls, options = draw.choice(HEADS), {"attn_implementation": draw.choice(["eager", "sdpa"])}
    if cls is xl.TransfoXLLMHeadModel:
        options["zero_init_mems"] = draw.random() < 0.5
    rows = [tokens(draw.randint(1, 17)) for _ in range(3)]
    return draw, build(cls, RULES[seed % 3], **options), rows, draw.choice(["left", "right"])


@pytest.mark.parametrize("seed", range(18))
@torch.no_grad()
def test_steps_segments_and_generate_agree(seed):
    draw, model, rows, side = random_case(seed)
    size, batch = draw.randint(1, 7), padded(rows, side)
    output, after = model(**batch, segment_len=size), tokens(3, 2)
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    generated = model.generate(**batch, segment_len=size, **options)
    for index, row in enumerate(rows):
        logits, mems = in_pieces(model, row, size)
        close(output.logits[index][batch["attention_mask"][index].bool()], logits)
        close(model(after, mems=output.mems).logits[index], model(after[index, None], mems=mems).logits[0])
        mems, steps = None, [*row.split(size), *generated.sequences[index, -5:-1, None]]
        for number, step in enumerate(steps, start=5 - len(steps)):
            stepped = model(**model.prepare_inputs_for_generation(step[None], mems, is_first_iteration=True))
            mems = stepped.mems
            if number >= 0:
                close(generated.logits[number][index], stepped.logits[0, -1])


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_resets_and_the_methods_of_mems(seed, tmp_path):
    _, model, rows, _ = random_case(seed)
    alone, ids, after = [in_pieces(model, row, 4)[1] for row in rows], tokens(3, 5), tokens(3, 2)
    joined = xl.Memory.cat(alone)
    joined.save(tmp_path / "mems")
    resets = torch.tensor([[0, 0, 0, 0, 0], [0, 1, 0, 1, 0], [0, 0, 0, 0, 0]]).bool()
    starts = [(ids[0], alone[0]), (ids[1, 3:], None), (ids[2], None)]
    expected = [
        model(after[row, None], mems=model(new[None], mems=old).mems).logits for row, (new, old) in enumerate(starts)
    ]
    for mems in (joined, xl.Memory.load(tmp_path / "mems"), xl.Memory(list(joined))):
        following = model(ids, mems=mems.reset_rows([2]), resets=resets).mems
        close(model(after, mems=following).logits, torch.cat(expected))


@pytest.mark.parametrize("cls", HEADS)
@pytest.mark.parametrize("strategy", [{}, {"num_beams": 2, "num_return_sequences": 2}], ids=str)
def test_the_papers_rule_written_out_changes_nothing(cls, strategy):
    default, own, batch = build(cls, None), build(cls, papers), padded([tokens(9), tokens(3)], "left")
    end = default.generate(**batch, max_new_tokens=3, **strategy)[0, -1].item()
    options = {"max_new_tokens": 8, "eos_token_id": end, "pad_token_id": 1, "return_dict_in_generate": True}
    first, second = (model.generate(**batch, **options, **strategy) for model in (default, own))
    assert torch.equal(first.sequences, second.sequences)
    close(list(second.mems), list(first.mems))
    states = torch.randn(2, 4, 24), torch.randn(2, 5, 24)
    assert torch.equal(default.transformer.update_memory(0, *states, 6), papers(None, 0, *states, 6))


def test_a_rule_learns_through_mems_that_stay_in_the_graph():
    model, gain = (
        build(HEADS[0], lambda self, *given: compressing(self, *given) * gain),
        torch.ones((), requires_grad=True),
    )
    ids = tokens(2, 12)
    assert not model(ids, segment_len=4).mems[0].requires_grad
    model(ids, labels=ids, segment_len=4, detach_mems=False).loss.backward()
    assert gain.grad.abs() > 0


def test_what_cannot_work_is_refused():
    with pytest.raises(TypeError, match="subclass of the base model"):
        tiny(type("Head", (xl.TransfoXLLMHeadModel,), {"update_memory": papers}))
    with pytest.raises(ValueError, match="update_memory must return"):
        build(HEADS[0], lambda self, layer, memory, states, mem_len: states.mean(1))(tokens(2, 3))
    halving = build(HEADS[0], lambda self, layer, memory, states, mem_len: states[:, :: layer + 1])
    with pytest.raises(ValueError, match="separate calls"):
        halving(**padded([tokens(8), tokens(4)], "left"))
    with pytest.raises(ValueError, match="cannot join"):
        xl.Memory.cat([halving(tokens(1, length)).mems for length in (8, 4)])
    with pytest.raises(ValueError, match="differ in length"):
        build(HEADS[0], None)(tokens(1, 2), mems=halving(tokens(1, 8)).mems)
    with pytest.raises(ValueError, match="own update_memory"):
        xl.export(build(HEADS[0], compressing))
