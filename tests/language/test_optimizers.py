"""Muon and weight averaging."""

import copy
import shutil

import pytest
import torch
from helpers import close, story, tiny
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

import transformers_xl as xl
from transformers_xl.language.optimizers import Muon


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
