"""What the checks of `pytest -m gpu` share. TRANSFORMERS_XL_REHEARSE=1 runs their code on the CPU."""

import os
from importlib import import_module

import pytest
import torch
from accelerate import Accelerator
from torch.nn.parallel import scatter_gather
from torch.utils import _pytree as pytree

IS_REHEARSAL = os.environ.get("TRANSFORMERS_XL_REHEARSE") == "1"
DEVICE = "cpu" if IS_REHEARSAL else "cuda"
MARKS = [pytest.mark.gpu, pytest.mark.skipif(not (IS_REHEARSAL or torch.cuda.is_available()), reason="needs a GPU")]


def on_device(tree):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), tree)


def data_parallel(model, monkeypatch):
    """Two replicas, which may share one GPU. A rehearsal replaces only what copies tensors or starts threads."""
    if not IS_REHEARSAL:
        return torch.nn.DataParallel(model, [0, torch.cuda.device_count() - 1])

    def broadcast(tensors, devices, detach=False):
        return [[(tensor.detach() if detach else tensor).clone() for tensor in tensors] for _ in devices]

    def apply(replicas, inputs, keywords):
        return [replica(*own, **named) for replica, own, named in zip(replicas, inputs, keywords, strict=True)]

    monkeypatch.setattr(import_module("torch.nn.parallel.replicate"), "_broadcast_coalesced_reshape", broadcast)
    monkeypatch.setattr(scatter_gather.Scatter, "apply", lambda devices, sizes, dim, rows: rows.chunk(2, dim))
    monkeypatch.setattr(scatter_gather.Gather, "apply", lambda device, dim, *all: torch.cat(torch.atleast_1d(all), dim))
    wrapper = torch.nn.DataParallel(model)
    vars(wrapper).update(device_ids=[0, 1], output_device=0, dim=0, src_device_obj=model.device, parallel_apply=apply)
    return wrapper


def rehearse_16_bits(monkeypatch):
    """On a CPU, accelerate sets up nothing for float16, and the inference jobs may refuse bfloat16 as too slow."""
    construct = Accelerator.__init__

    def with_loss_scaler(self, *arguments, **options):
        construct(self, *arguments, **options)
        if self.mixed_precision == "fp16":
            self.native_amp, self.scaler = True, torch.amp.GradScaler("cpu")

    monkeypatch.setattr(Accelerator, "__init__", with_loss_scaler)
    monkeypatch.setattr("transformers_xl.loading.precision._has_bf16", lambda device: True)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
