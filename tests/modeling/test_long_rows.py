"""`segment_len` on the heads that have an output at each position."""

import copy

import pytest
import torch
from helpers import ROOT, close, padded, python, tiny, tokens
from torch.nn import functional as F
from transformers import Trainer, TrainingArguments

import transformers_xl as xl

SEGMENT = 5
EMPTY_START = {"same_length": False, "zero_init_mems": False}
MODELS = {
    "transfo-xl": (xl.TransfoXLLMHeadModel, {}),
    "transfo-xl-empty": (xl.TransfoXLLMHeadModel, EMPTY_START),
    "transfo-xl-tensorflow": (xl.TransfoXLLMHeadModel, {"window_follows_memory": True, "zero_init_mems": False}),
    "transfo-xl-no-memory": (xl.TransfoXLLMHeadModel, {"mem_len": 0}),
    "transfo-xl-tags": (xl.TransfoXLForTokenClassification, {"num_labels": 61, **EMPTY_START}),
    "xlnet-causal": (xl.XLNetLMHeadModel, {"attn_type": "uni"}),
    "xlnet-tags": (xl.XLNetForTokenClassification, {"num_labels": 61}),
}
CAUSAL = [name for name in MODELS if name != "xlnet-tags"]


def build(name, **more):
    cls, options = MODELS[name]
    return tiny(cls, **{"segment_len": SEGMENT, "mem_len": 7, "n_layer": 2, **options, **more}).train()


def by_hand(model, mems=None, options=None, **row):
    """The logits [L, classes] of one row, and its last memory."""
    logits, length = [], len(next(iter(row.values())))
    for start in range(0, length, SEGMENT):
        segment = {name: part[None, start : start + SEGMENT] for name, part in row.items()}
        output = model(**segment, **options or {}, mems=mems, use_cache=True)
        logits.append(output.logits[0])
        mems = output.mems
    return torch.cat(logits), mems


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True, materialize_grads=True)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients_are_those_of_a_loop_over_each_row(name, side):
    model, rows = build(name), [tokens(length) for length in (17, 3, 10, 6, 1)]
    batch, labels = padded(rows, side, 19), [tokens(len(row)) for row in rows]
    shift = int(isinstance(model, xl.TransfoXLLMHeadModel))
    logits = [by_hand(model, input_ids=row)[0] for row in rows]
    scored = torch.cat([row[: len(row) - shift] for row in logits])
    expected = F.cross_entropy(scored, torch.cat([row[shift:] for row in labels]))
    loss = model(**batch, labels=padded(labels, side, 19)["input_ids"]).loss
    close(loss, expected)
    close(gradients(model, loss), gradients(model, expected))
    embeds, mask = model.get_input_embeddings()(batch["input_ids"]), batch["attention_mask"]
    with torch.no_grad():
        close(model.eval()(inputs_embeds=embeds, attention_mask=mask).logits[mask.bool()], torch.cat(logits))


@pytest.mark.parametrize("name", MODELS)
def test_a_long_row_goes_on_from_mems_and_returns_them(name):
    model, before, rows, after = build(name), tokens(2, 4), [tokens(12), tokens(4)], tokens(2, 3)
    mems = model(**padded(rows, "left"), mems=model(before, use_cache=True).mems, use_cache=True).mems
    for index, row in enumerate(rows):
        own = by_hand(model, model(before[index, None], use_cache=True).mems, input_ids=row)[1]
        close(model(after, mems=mems).logits[index], model(after[index, None], mems=own).logits[0])
    assert model(tokens(1, 12), use_cache=False).mems is None


@pytest.mark.parametrize("name", CAUSAL)
def test_resets_apply_in_any_segment(name):
    model, rows = build(name), [tokens(14), tokens(8)]
    batch, resets = padded(rows, "left"), torch.zeros(2, 14, dtype=torch.bool)
    resets[0, 5] = resets[0, 12] = resets[1, 2] = resets[1, 13] = True  # The third lies on padding.
    mems = model(tokens(2, 4), use_cache=True).mems
    logits = model(**batch, resets=resets, mems=mems).logits
    close(logits[0], by_hand(model, mems and mems.select_rows([0]), input_ids=rows[0], resets=resets[0])[0])
    close(logits[1, 6:], by_hand(model, input_ids=rows[1], resets=resets[1, 6:])[0])


@pytest.mark.parametrize("name", ["transfo-xl-empty", "xlnet-causal"])
def test_with_a_whole_memory_in_the_graph_segments_change_nothing(name):
    model, batch = build(name, mem_len=99), padded([tokens(13), tokens(7)], "right")
    inputs = batch | {"labels": tokens(2, 13), "output_hidden_states": True, "detach_mems": False}
    cut, whole, is_token = model(**inputs), model(**inputs, segment_len=-1), batch["attention_mask"].bool()
    close(torch.stack(cut.hidden_states)[:, is_token], torch.stack(whole.hidden_states)[:, is_token])
    close(gradients(model, cut.loss), gradients(model, whole.loss))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_causal_xlnet_predicts_targets_in_any_segment(side):
    model, batch = build("xlnet-causal", mem_len=99), padded([tokens(13), tokens(10)], side)
    batch |= {"perm_mask": torch.eye(13)[None], "token_type_ids": torch.zeros(2, 13, dtype=torch.long)}
    targets = torch.tensor([[12, 0, 5, 4, -1, 13], [9, 3, 3, -1, 8, 13 if side == "left" else 5]])
    inputs = batch | {"target_positions": targets, "output_hidden_states": True}
    cut, whole, used = model(**inputs), model(**inputs, segment_len=-1), targets >= 0
    close(cut.logits[used], whole.logits[used])
    close(cut.hidden_states[3][used], whole.hidden_states[3][used])
    close(cut.hidden_states[2][0], whole.hidden_states[2][0])
    mapping = F.one_hot(targets[:, :3], 13).float()
    close(model(**batch, target_mapping=mapping).logits, whole.logits[:, :3])
    everywhere = batch | {"input_q": torch.ones(2, 13), "labels": batch["input_ids"]}
    close(model(**everywhere).loss, model(**everywhere, segment_len=-1).loss)


def test_xlnet_gets_each_segment_s_type_ids():
    model, ids, types = build("xlnet-tags"), tokens(12), torch.arange(12) // 7
    close(
        model(ids[None], token_type_ids=types[None]).logits[0], by_hand(model, input_ids=ids, token_type_ids=types)[0]
    )


def test_what_segments_cannot_do_is_refused():
    ids, causal = tokens(1, 12), build("xlnet-causal")
    for model, inputs, message in (
        (build("transfo-xl"), {"output_attentions": True}, "output_attentions.*segment_len"),
        (build("xlnet-tags", output_attentions=True), {}, "output_attentions.*segment_len"),
        (build("transfo-xl"), {"segment_len": 0}, "must be positive"),
        (build("transfo-xl"), {"resets": torch.zeros(1, 13)}, "resets must have the shape"),
        (causal, {"perm_mask": torch.ones(1, 12, 12)}, "hides earlier tokens"),
        (causal, {"target_positions": torch.tensor([[13]])}, "out of range"),
        (causal, {"labels": ids}, "can see the tokens"),
        (build("xlnet-causal", attn_type="bi"), {}, "needs a causal language model"),
    ):
        with pytest.raises(ValueError, match=message):
            model(ids, **inputs)


@pytest.mark.parametrize("name", ["transfo-xl-empty", "xlnet-tags"])
def test_the_plain_trainer_takes_the_steps_of_a_loop(name, tmp_path):
    model, rows = build(name), [tokens(length) for length in (17, 4, 11, 8)]
    expected, shift = copy.deepcopy(model), int(isinstance(model, xl.TransfoXLLMHeadModel))
    logits = torch.cat([by_hand(expected, input_ids=row)[0][: len(row) - shift] for row in rows])
    F.cross_entropy(logits, torch.cat([row[shift:] for row in rows])).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()

    def collate(examples):
        batch = padded([example["input_ids"] for example in examples], "left")
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    options = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "gradient_checkpointing": True}
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 1, "use_cpu": True}
    data = [{"input_ids": row} for row in rows]
    trainer = Trainer(model, TrainingArguments(tmp_path, save_strategy="no", **options), collate, data)
    trainer.train()
    close(model.state_dict(), expected.state_dict())
    assert trainer.evaluate(data)["eval_loss"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transfo-xl-empty", "xlnet-tags"])
def test_a_compiled_model_needs_few_graphs_for_any_lengths(name):
    torch.compiler.reset()
    model, graphs = build(name, n_layer=1, mem_len=SEGMENT), []
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for length in range(9, 60, 4):
        batch = padded([tokens(length), tokens(length // 3)], "right") | {"labels": tokens(2, length)}
        close(compiled(**batch).loss, model(**batch).loss)
    assert sum("masked_fill" in graph.code and "softmax" in graph.code for graph in graphs) <= 6 and len(graphs) <= 14


@pytest.mark.slow
def test_sharded_processes_may_have_rows_of_any_lengths():
    python(ROOT / "tests/modeling/sharded_segments.py", processes=2, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}")
