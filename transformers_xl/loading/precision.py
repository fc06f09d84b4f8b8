"""`--bf16` for the inference jobs: float32 weights, and matmuls in bfloat16."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from ..options.declaring import Own, Results
from .models import default_device

CPU_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16")
"""Two of x86, and two of ARM."""


def with_bf16(job: Callable[[Own], Results]) -> Callable[[Own], Results]:
    """Implements a job's option `bf16`. The whole job runs under one autocast, so each weight is cast only once."""

    @wraps(job)
    def run(options: Any) -> Results:
        if not options.bf16:
            return job(options)
        if options.int8:
            raise ValueError("--bf16 and --int8 are two precisions for the same matmuls. Choose one.")
        device = default_device()
        if not _has_bf16(device):
            kind = "processor" if device.type == "cpu" else "GPU"
            raise ValueError(
                f"--bf16 would only be slower, since PyTorch finds no bfloat16 instructions on this {kind}."
            )
        # `inference_mode` would turn off autocast's cache of the weights.
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
            return job(options)

    return run


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cpu":
        if hasattr(torch.cpu, "get_capabilities"):
            return any(map(torch.cpu.get_capabilities().get, CPU_INSTRUCTIONS))
        return bool(torch.cpu._is_avx512_bf16_supported())  # The oldest PyTorch that we support.
    module: Any = torch.get_device_module(device)
    return hasattr(module, "is_bf16_supported") and bool(module.is_bf16_supported(including_emulation=False))
