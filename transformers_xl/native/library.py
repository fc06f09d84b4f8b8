"""Loading the kernels, and the structs through which they get their arguments."""

import ctypes
import os
from ctypes import Structure, c_double, c_int64, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from ..modeling.checks import is_tracing

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}
ACTIVATIONS = {"relu": 0, "gelu": 1, "gelu_tanh": 2}


def instruction_sets() -> list[str]:
    """The builds that this processor can run, best first. PyTorch's ATEN_CPU_CAPABILITY also holds for us."""
    builds = ["avx512", "avx2", "portable"]
    best = torch.backends.cpu.get_cpu_capability().lower()
    return builds[builds.index(best) :] if best in builds else builds[-1:]


def build_path(instruction_set: str) -> Path:
    return Path(__file__).with_name(f"{instruction_set}_kernels.abi3.so")


@cache
def load() -> ctypes.CDLL | None:
    """None if the kernels are switched off, were not built, or find no OpenMP runtime in this PyTorch."""
    if os.environ.get("TRANSFORMERS_XL_NATIVE") == "0":
        return None
    try:
        return ctypes.CDLL(str(build_path(instruction_sets()[0])))
    except OSError:
        return None


def can_read(*tensors: Tensor) -> bool:
    """Whether a kernel may work on these tensors' memory, unseen by PyTorch."""
    if is_tracing() or load() is None or forward_ad._current_level >= 0:
        return False
    return all(type(each) in (Tensor, nn.Parameter) and each.is_cpu and torch._C._has_storage(each) for each in tensors)


def address(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int | None:
    """The address of a contiguous tensor of exactly this dtype and shape. The caller keeps the tensor alive."""
    if tensor is None:
        return None
    if not (tensor.dtype == dtype and tensor.shape == shape and tensor.is_cpu and tensor.is_contiguous()):
        found = f"{tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())} on {tensor.device}"
        raise ValueError(f"A CPU kernel needs a contiguous {dtype} tensor of shape {list(shape)}, but got {found}.")
    return tensor.data_ptr()


def call(kernel: str, arguments: Structure) -> None:
    function = getattr(load(), f"xl_{kernel}")
    if torch.autograd.profiler._is_profiler_enabled:
        function = torch.profiler.record_function(f"transformers_xl::{kernel}")(function)
    if function(ctypes.byref(arguments), c_int64(torch.get_num_threads())):
        raise MemoryError(f"The CPU kernel {kernel} could not allocate its working memory.")


def _struct(name: str, *groups: tuple[Any, str]) -> Any:
    """The C++ struct `name`, from each type and the names of its fields."""
    return type(name, (Structure,), {"_fields_": [(field, kind) for kind, names in groups for field in names.split()]})


Dropout = _struct("Dropout", (c_double, "probability"), (c_uint64, "seed"))
Norm = _struct("Norm", (c_void_p, "weight bias"), (c_double, "epsilon"))
DropoutArguments = _struct(
    "DropoutArguments", (c_void_p, "input output"), (c_int64, "rows width"), (Dropout, "dropout")
)
ActivationArguments = _struct("ActivationArguments", (c_void_p, "values"), (c_int64, "count activation"))
Matrix = _struct(
    "Matrix", (c_void_p, "weight"), (c_int64, "dtype is_transposed inputs outputs"), (c_void_p, "bias scales row_sums")
)
LinearArguments = _struct("LinearArguments", (Matrix, "matrix"), (c_void_p, "input output"), (c_int64, "rows"))
Heads = _struct("Heads", (c_void_p, "data"), (c_int64, "dtype batch_stride head_stride row_stride"))
AttentionArguments = _struct(
    "AttentionArguments",
    (Heads, "queries keys values position_keys output"),
    (c_void_p, "biases rules key_penalties key_positions key_segments permutation log_sums"),
    (c_int64, "batch heads query_len key_len padded_keys segment_len distances directions width"),
    (Dropout, "dropout"),
)
GradientArguments = _struct(
    "GradientArguments",
    (AttentionArguments, "forward"),
    (Heads, "output queries keys values"),
    (c_void_p, "position_keys biases"),
    (c_int64, "groups"),
)
LayerWeights = _struct(
    "LayerWeights",
    (Matrix, "queries keys values output widen narrow"),
    (Norm, "attention_norm feed_forward_norm"),
    (c_void_p, "content_bias position_bias"),
    (c_int64, "activation pre_norm"),
)
LayerBuffers = _struct("LayerBuffers", (c_void_p, "states keys values position_keys"), (c_int64, "capacity start"))
DecodeArguments = _struct(
    "DecodeArguments",
    (c_void_p, "weights buffers hidden columns"),
    (c_int64, "layers batch streams model_width heads head_width inner_width slots distances cache_dtype"),
)
