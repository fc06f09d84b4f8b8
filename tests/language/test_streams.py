"""Streams that differ from epoch to epoch, memories that are emptied, and what the carrier returns."""

import importlib
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from helpers import ROOT, VOCAB, close, tiny
from short_runs import SMALL, logged, resume, run, weights
from transformers import AutoConfig, AutoModelForCausalLM, TrainingArguments

import transformers_xl as xl
from transformers_xl.options.presets import PRESETS

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")
VARIED = {"shuffle": True, "empty_memory_rate": 0.3}


def rows_of(streams, name="input_ids"):
    """[streams, their length]"""
    lanes = [
        [streams[index][name] for index in range(lane, len(streams), streams.lanes)] for lane in range(streams.lanes)
    ]
    return torch.cat([torch.cat(batches, dim=1) for batches in lanes])


def epoch_of(streams):
    """All tokens, in the order in which they are read."""
    return torch.cat([rows_of(streams)[:, :1], rows_of(streams, "shift_labels")], dim=1).flatten().numpy()


def test_each_epoch_reads_one_document_whole_from_another_offset():
    streams, offsets = xl.Streams(xl.Corpus.from_ids(np.arange(1000)), xl.NextTokenObjective(8), 4, shuffle=True), set()
    for epoch in range(5):
        streams.set_epoch(epoch)
        ids = epoch_of(streams)
        assert (ids == np.roll(np.arange(1000), -ids[0])).all()
        offsets.add(ids[0])
    assert len(offsets) == 5


@pytest.mark.parametrize("resets", [False, True])
def test_each_epoch_reads_whole_documents_in_another_order(resets):
    documents = np.arange(1, 1001).reshape(50, 20)
    documents[:, -1] = 0
    objective, orders = xl.NextTokenObjective(8, reset_documents=resets), set()
    streams = xl.Streams(xl.Corpus.from_ids(documents.flatten(), end_token_id=0), objective, 4, shuffle=True)
    for epoch in range(3):
        streams.set_epoch(epoch)
        ids = epoch_of(streams)
        read = np.roll(ids, -np.flatnonzero(ids == 1)[0]).reshape(50, 20)
        assert sorted(read.tolist()) == documents.tolist()
        orders.add(tuple(read[:, 0]))
        if resets:
            assert torch.equal(rows_of(streams, "resets"), rows_of(streams) % 20 == 1)
    assert len(orders) == 3


def test_an_emptied_row_is_read_as_a_new_text_and_the_others_go_on():
    model, carrier = tiny(xl.TransfoXLLMHeadModel, zero_init_mems=False, same_length=False), xl.MemoryCarrier()
    corpus = xl.Corpus.from_ids(torch.randint(VOCAB, (600,)))
    streams, memories = xl.Streams(corpus, xl.NextTokenObjective(5), 4, **VARIED), [None] * 4
    for batch in streams:
        logits = carrier(model, batch).logits
        for row in range(4):
            alone = model(batch["input_ids"][[row]], mems=None if row in batch["emptied_rows"] else memories[row])
            close(logits[[row]], alone.logits, 1e-4)
            memories[row] = alone.mems
    assert 0.2 < np.mean([len(batch["emptied_rows"]) / 4 for batch in streams]) < 0.4
    with pytest.raises(ValueError, match="between 0 and 1"):
        xl.Streams(corpus, xl.NextTokenObjective(5), 4, empty_memory_rate=5)


def test_trainer_moves_on_to_the_next_epochs_streams():
    model, firsts = tiny(xl.TransfoXLLMHeadModel), []
    model.register_forward_pre_hook(lambda _, __, given: firsts.append(given["input_ids"][0, 0]), with_kwargs=True)
    arguments = TrainingArguments("out", per_device_train_batch_size=1, save_strategy="no", use_cpu=True)
    corpus, objective = xl.Corpus.from_ids(np.arange(VOCAB)), xl.NextTokenObjective(VOCAB)
    xl.MemoryTrainer(model, arguments, train_dataset=corpus, objective=objective, shuffle=True).train()
    assert len(firsts) == 3 and all(one != other for one, other in pairwise(firsts))


@pytest.mark.parametrize("job", ["train", "pretrain"])
def test_any_division_of_the_batch_gives_the_same_run_across_epochs_and_a_resume(job, tmp_path):
    lines = (tmp_path / "text.txt").read_text().splitlines()[: 20 if job == "train" else 8]
    (tmp_path / "rows.tsv").write_text("\n".join(["text", *filter(None, lines)]))
    options = {"train_file": "rows.tsv", "max_steps": 20, "save_steps": 13, "empty_memory_rate": 0.3}
    options["config_overrides"] = SMALL | {"init_std" if job == "train" else "initializer_range": 0.3}
    run(job, "whole", **options)
    run(job, "divided", **options, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    losses = pytest.approx(logged("whole", step=20), abs=1e-4)
    assert logged("divided", step=20) == losses and logged("whole", "epoch", 20)[12] > 1
    for folder, changes in (("same", {}), ("otherwise", {"gradient_accumulation_steps": 2})):
        shutil.copytree("whole/checkpoint-13", f"{folder}/checkpoint-13")
        resume(job, folder, **changes)
        assert logged(folder, step=20) == losses
    close(weights("same"), weights("whole"), 0)
    for off in ({"shuffle": False}, {"empty_memory_rate": 0.0}):
        run(job, "off", **options | off, overwrite_output_dir=True)
        assert logged("off", step=20) != losses
    with pytest.raises(ValueError, match="shuffle"):
        resume(job, "whole", shuffle=False, max_steps=30)


def test_only_our_own_presets_vary_their_streams():
    varied = {
        name for name, preset in PRESETS.items() if preset.data.get("shuffle") and preset.data["empty_memory_rate"]
    }
    assert varied == {"transfo-xl-tiny", "transfo-xl-ptb-small", "transfo-xl-ptb", "xlnet-tiny"}


@pytest.mark.slow
def test_a_model_learns_to_start():
    """Every id of a cycle tells the next, so a model that fails without a memory has only not met that case."""
    cycle = np.random.default_rng(0).permutation(50)
    np.save("cycle.npy", np.tile(cycle, 800))
    xl.train(preset="tiny", train_file="cycle.npy", output_dir="out", per_device_train_batch_size=4)
    predicted = AutoModelForCausalLM.from_pretrained("out")(torch.from_numpy(cycle)[:, None]).logits.argmax(dim=-1)
    assert np.mean(predicted[:, 0].numpy() == np.roll(cycle, -1)) > 0.8


@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel])
def test_the_carrier_and_the_trainer_return_logits(cls):
    model, corpus = tiny(cls).train(), xl.Corpus.from_ids(torch.randint(VOCAB, (99,)))
    trainer = xl.MemoryTrainer(model, TrainingArguments("out", use_cpu=True), train_dataset=corpus)
    batch = xl.Streams(corpus, trainer.objective, 2)[0]
    labels = batch.get("shift_labels", batch.get("labels"))
    outputs = [xl.MemoryCarrier()(model, batch, **options) for options in ({}, {"output_logits": True})]
    for output in (*outputs, trainer.compute_loss(model, batch, return_outputs=True)[1]):
        assert output.logits.requires_grad
        close(torch.nn.functional.cross_entropy(output.logits.mT, labels), output.loss)
    without = xl.MemoryCarrier()(model, batch, output_logits=False)
    assert (without.logits is None) == (cls is xl.TransfoXLLMHeadModel)


def test_a_variant_with_its_own_model_type_is_trained_and_evaluated(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    gated = importlib.import_module("gated_transformer_xl")
    sizes = {"d_model": 16, "d_embed": 16, "n_layer": 1, "n_head": 2, "d_head": 8, "d_inner": 16, "mem_len": 8}
    gated.GatedTransformerXL(gated.GatedConfig(vocab_size=7, tgt_len=8, **sizes)).save_pretrained("new")
    np.save("ids.npy", np.arange(400) % 7)
    before = xl.evaluate_file("new", "ids.npy")["loss"]
    assert xl.evaluate_file("new", "ids.npy", dynamic=True, dynamic_learning_rate=1e-2)["loss"] < before - 0.3
    xl.train(model="new", train_file="ids.npy", output_dir="out", max_steps=20, save_steps=20, learning_rate=2e-2)
    resume("train", max_steps=30)
    assert xl.evaluate_file("out", "ids.npy")["loss"] < before / 2
    assert AutoConfig.from_pretrained("out").model_type == "gated-transfo-xl"
    assert any("attention_gate" in name for name in weights())


def test_the_segment_length_of_a_model_from_the_plain_trainer_is_the_default():
    tiny(xl.TransfoXLLMHeadModel, segment_len=4, mem_len=2, same_length=False).save_pretrained("cut")
    tiny(xl.TransfoXLLMHeadModel, mem_len=2, same_length=False).save_pretrained("plain")
    np.save("ids.npy", np.arange(99) % VOCAB)
    assert xl.evaluate_file("cut", "ids.npy") == xl.evaluate_file("plain", "ids.npy", tgt_len=4)
    assert xl.evaluate_file("cut", "ids.npy", tgt_len=9) == xl.evaluate_file("plain", "ids.npy", tgt_len=9)
