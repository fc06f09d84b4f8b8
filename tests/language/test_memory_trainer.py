"""Gradients across the segments of a step, and models with a memory of their own."""

import copy
import importlib
import runpy
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, TRANSFO_XL, close, randomise, tiny, tokens
from short_runs import logged, resume, run, weights
from transformers import AutoModelForCausalLM, TrainingArguments

import transformers_xl as xl

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")
PLAIN = {"same_length": False, "zero_init_mems": False}


@pytest.fixture
def compressive(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("compressive_transformer")
    sizes = TRANSFO_XL | PLAIN | {"mem_len": 5, "compressed_len": 2, "compression_rate": 2, "tgt_len": 4, "n_layer": 2}
    return randomise(example.CompressiveTransformer(example.CompressiveConfig(**sizes, dropout=0.0)))


def trained(model, ids, objective, folder="out", checkpoint=None, variety=None, **options):
    usual = {"per_device_train_batch_size": 2, "max_steps": 3, "save_strategy": "no", "max_grad_norm": 0.0}
    sgd = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    arguments, corpus = TrainingArguments(folder, use_cpu=True, **usual | sgd | options), xl.Corpus.from_ids(ids)
    trainer = xl.MemoryTrainer(copy.deepcopy(model), arguments, None, corpus, objective=objective, **variety or {})
    trainer.train(checkpoint)
    return trainer


def by_hand(model, ids, segments, steps=3):
    """Two streams in segments of 4, with plain gradient descent."""
    model, rows, mems = copy.deepcopy(model).train(), ids.view(2, -1), None
    optimizer, size = torch.optim.SGD(model.parameters(), 0.1), 4 * segments
    for inputs, targets in list(zip(rows[:, :-1].split(size, 1), rows[:, 1:].split(size, 1), strict=True))[:steps]:
        losses = []
        for read, predicted in zip(inputs.split(4, 1), targets.split(4, 1), strict=True):
            if model.config.model_type == "xlnet":
                order = torch.ones(2, read.shape[1], read.shape[1]).triu()
                targeted = {"perm_mask": order, "target_positions": torch.arange(read.shape[1]).expand(2, -1)}
                output = model(predicted, labels=predicted, mems=mems, use_mems=True, detach_mems=False, **targeted)
            else:
                output = model(read, shift_labels=predicted, mems=mems, detach_mems=False)
            losses, mems = [*losses, output.losses], output.mems
        torch.cat(losses, dim=1).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        mems = [states.detach() for states in mems]
    return model.state_dict()


@pytest.mark.parametrize("kind", ["transfo-xl", "xlnet", "compressive"])
@pytest.mark.parametrize("options", [{}, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}], ids=len)
def test_gradients_are_those_of_a_loop_over_the_segments(kind, options, compressive):
    model = {"transfo-xl": tiny(xl.TransfoXLLMHeadModel), "xlnet": tiny(xl.XLNetLMHeadModel)}.get(kind, compressive)
    ids = tokens(2 * 31)  # The last step has one and a half segments.
    objective = xl.NextTokenObjective(4, model_type="xlnet" if kind == "xlnet" else "transfo-xl", segments_per_step=3)
    after = trained(model, ids, objective, gradient_checkpointing=bool(options), **options).model.state_dict()
    close(after, by_hand(model, ids, 3))
    assert all(not torch.equal(after[name], old) for name, old in model.state_dict().items() if "compressor" in name)


@pytest.mark.parametrize("wrap", [lambda mems: mems, list], ids=["memory", "list"])
def test_a_model_whose_memory_has_gradients_trains(wrap):
    class Attached(xl.TransfoXLLMHeadModel):
        def forward(self, *given, **named):
            output = super().forward(*given, **named | {"detach_mems": False})
            output.mems = wrap(output.mems)
            return output

    ids, objective, variety = tokens(60), xl.NextTokenObjective(4), {"empty_memory_rate": 0.3}
    models = (tiny(xl.TransfoXLLMHeadModel), randomise(Attached(tiny(xl.TransfoXLLMHeadModel).config)))
    close(*(trained(model, ids, objective, variety=variety, max_steps=6).model.state_dict() for model in models))


def test_layers_of_different_lengths_resume_exactly_and_with_another_division():
    class ByLayer(xl.TransfoXLModel):
        def update_memory(self, layer, memory, states, mem_len):
            both = torch.cat([memory, states], dim=1)
            return both[:, max(0, both.shape[1] - (2, mem_len, 0)[layer]) :]

    model, ids = tiny(xl.TransfoXLLMHeadModel, **PLAIN), tokens(400)
    model.transformer = randomise(ByLayer(model.config))
    model.tie_weights()

    def result(folder, checkpoint=None, rows=2):
        division = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 4 // rows}
        options = {"max_steps": 6, "save_strategy": "steps", "save_steps": 3, "variety": {"empty_memory_rate": 0.4}}
        return trained(model, ids, xl.NextTokenObjective(4), folder, checkpoint, **division, **options)

    whole = result("whole")
    assert [len(states) for states in whole.carrier.mems[0]][::2] == [2, 0]
    close(result("same", "whole/checkpoint-3").model.state_dict(), whole.model.state_dict(), 0)
    for rows in (1, 4):
        close(result(f"rows-{rows}", "whole/checkpoint-3", rows).model.state_dict(), whole.model.state_dict())


def test_the_jobs_train_resume_and_evaluate_a_compressive_model(compressive):
    compressive.config.dropout = 0.1
    compressive.save_pretrained("new")
    np.save("ids.npy", (ids := tokens(300)).numpy())
    np.save("valid.npy", ids[:60].flip(0).numpy())
    data = {"train_file": "ids.npy", "validation_file": "valid.npy", "per_device_eval_batch_size": 1}
    start = {"preset": None, "model": "new", "config_overrides": None, "tgt_len": 4}
    results = run("train", "whole", **start, **data, segments_per_step=3, save_steps=3, empty_memory_rate=0.3)
    shutil.copytree("whole/checkpoint-3", "out/checkpoint-3")
    with pytest.raises(ValueError, match="--segments-per-step was 3"):
        resume("train", segments_per_step=2)
    resume("train")
    assert logged() == logged("whole")
    close(weights(), weights("whole"), 0)
    valid = ids[None, :60].flip(1)
    expected = AutoModelForCausalLM.from_pretrained("out")(valid, labels=valid, segment_len=4).loss.item()
    assert [results["loss"], xl.evaluate_file("out", "valid.npy")["loss"]] == pytest.approx([expected] * 2, abs=1e-5)
    with pytest.raises(ValueError, match="segments_per_step must be at least 1"):
        run("train", "none", segments_per_step=0)


@pytest.mark.slow
def test_the_compressive_transformer_reaches_further(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["compressive_transformer", "--output-dir", "out", "--use-cpu"])
    runpy.run_path(str(ROOT / "examples/compressive_transformer.py"), run_name="__main__")
    plain, compressed = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[-2:])
    assert plain < 0.25 and compressed > 0.9
