"""Muon and weight averaging."""

import copy
import re
import shutil

import pytest
import torch
from helpers import close, story, tiny
from safetensors.torch import load_file
from short_runs import after_step, resume, run, weights
from transformers import (
    Trainer,
    TrainingArguments,
)

import transformers_xl as xl
from transformers_xl.language.optimizers import Muon

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


def test_muon_steps_as_torchs_muon_and_trainers_adamw_do(tmp_path):
    ours = tiny(xl.TransfoXLLMHeadModel)
    start, theirs = copy.deepcopy(ours), copy.deepcopy(ours)
    arguments = TrainingArguments(tmp_path, learning_rate=1e-2, weight_decay=0.3, adam_beta2=0.9, use_cpu=True)
    matrices = {
        name: w
        for name, w in theirs.named_parameters()
        if "transformer.layers" in name and "bias" not in name and w.ndim == 2
    }
    muon, reference = Muon(ours, arguments, 0.02), torch.optim.Muon(matrices.values(), 0.02, 0.3)
    adamw = Trainer(theirs, arguments).create_optimizer()
    for _ in range(3):
        for weight, twin in zip(ours.parameters(), theirs.parameters(), strict=True):
            weight.grad = twin.grad = torch.randn_like(weight)
        muon.step()
        reference.step()
        for matrix in matrices.values():
            matrix.grad = None
        adamw.step()
    assert len(matrices) == 5 * ours.config.n_layer
    for name, weight in ours.named_parameters():
        error, change = weight - theirs.get_parameter(name), weight - start.get_parameter(name)
        assert error.norm() < (0.05 if name in matrices else 1e-5) * change.norm(), name  # torch's is in bfloat16.


@pytest.mark.parametrize("muon_learning_rate", [0, 0.02])
def test_a_run_ends_with_the_mean_of_its_last_weights_even_if_resumed(muon_learning_rate, tmp_path):
    (tmp_path / "text.txt").write_text(story(100))
    small = {"d_model": 16, "d_inner": 16, "variational_dropout": True, "word_dropout": 0.1}
    options = {"preset": "tiny", "train_file": tmp_path / "text.txt", "config_overrides": small, "tgt_len": 8}
    options |= {"max_steps": 8, "save_steps": 1, "save_total_limit": 8, "per_device_train_batch_size": 2}
    options |= {"average_last": 0.5, "muon_learning_rate": muon_learning_rate}
    xl.train(output_dir=tmp_path / "whole", **options)
    final = load_file(tmp_path / "whole/model.safetensors")
    last = [load_file(tmp_path / f"whole/checkpoint-{step}/model.safetensors") for step in range(5, 9)]
    close(final, {name: torch.stack([weights[name] for weights in last]).mean(dim=0) for name in final}, 1e-6)
    for step in (3, 6):
        shutil.copytree(tmp_path / f"whole/checkpoint-{step}", tmp_path / f"from-{step}/checkpoint-{step}")
        xl.train(output_dir=tmp_path / f"from-{step}", resume_from_checkpoint="last", **options)
        close(load_file(tmp_path / f"from-{step}/model.safetensors"), final, 0)


@pytest.mark.parametrize("steps, first_averaged", [(12, 7), (16, 9)])
def test_an_extended_run_averages_its_new_window(steps, first_averaged):
    run("train", average_last=0.5, lr_scheduler_type="constant")
    seen = []
    with after_step(None, lambda model: seen.append(model.crit.out_layers[0].bias.detach().clone())):
        resume("train", max_steps=steps)
    close(weights()["crit.out_layers.0.bias"], torch.stack(seen[first_averaged - 7 :]).mean(dim=0), 1e-6)


@pytest.mark.parametrize("steps", [8, 10])
def test_a_window_that_the_stored_mean_does_not_fit_is_refused(steps):
    seen = []
    with after_step(None, lambda model: seen.append(model.crit.out_layers[0].bias.detach().clone())):
        run("train", average_last=0.5, lr_scheduler_type="constant")
        with pytest.raises(ValueError, match=f"Pass --average-last .* the last {steps - 3} steps") as refusal:
            resume("train", max_steps=steps)
        resume("train", max_steps=steps, average_last=float(re.findall(r"--average-last (\S+)", str(refusal.value))[1]))
    close(weights()["crit.out_layers.0.bias"], torch.stack(seen[3:]).mean(dim=0), 1e-6)
