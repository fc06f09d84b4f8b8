"""`--bf16` for the inference jobs: float32 weights, and matmuls in bfloat16."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

from .loading import default_device

CPU_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16")
"""Two of x86, and two of ARM."""

Options = ParamSpec("Options")
Result = TypeVar("Result")


def with_bf16(job: Callable[Options, Result]) -> Callable[Options, Result]:
    """Implements a job's keyword `bf16`. The whole job runs under one autocast, so each weight is cast only once."""

    @wraps(job)
    def run(*args: Options.args, **options: Options.kwargs) -> Result:
        if not options.get("bf16"):
            return job(*args, **options)
        if options.get("int8"):
            raise ValueError("--bf16 and --int8 are two precisions for the same matmuls. Choose one.")
        if options.get("dynamic"):
            raise ValueError("--dynamic changes the weights after each segment, so it does not go with --bf16.")
        device = default_device()
        if not _has_bf16(device):
            kind = "processor" if device.type == "cpu" else "GPU"
            raise ValueError(
                f"--bf16 would only be slower, since PyTorch finds no bfloat16 instructions on this {kind}."
            )
        # `inference_mode` would turn off autocast's cache of the weights.
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
            return job(*args, **options)

    return run


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cpu":
        if hasattr(torch.cpu, "get_capabilities"):
            return any(map(torch.cpu.get_capabilities().get, CPU_INSTRUCTIONS))
        return bool(torch.cpu._is_avx512_bf16_supported())  # The oldest PyTorch that we support.
    module: Any = torch.get_device_module(device)
    return hasattr(module, "is_bf16_supported") and bool(module.is_bf16_supported(including_emulation=False))
