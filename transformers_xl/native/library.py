"""Loading the kernels, and the structs through which they get their arguments."""

import ctypes
import os
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import Structure, c_double, c_int64, c_uint64, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..modeling.checks import is_tracing
from .builds import INSTRUCTION_SETS, source_digest

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.int8: 2}
FLOAT_DTYPES = torch.float32, torch.bfloat16
ACTIVATIONS = {"relu": 0, "gelu": 1, "gelu_tanh": 2}
OPENMP_FUNCTIONS = "GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads"


def instruction_sets() -> list[str]:
    """The builds that this processor can run, best first. PyTorch's ATEN_CPU_CAPABILITY also holds for us."""
    builds, best = list(INSTRUCTION_SETS), torch.backends.cpu.get_cpu_capability().lower()
    return builds[builds.index(best) :] if best in builds else builds[-1:]


def build_path(instruction_set: str) -> Path:
    return Path(__file__).with_name(f"{instruction_set}_kernels.abi3.so")


def open_build(path: Path) -> ctypes.CDLL:
    """Load a build, and give it PyTorch's OpenMP runtime. An `OSError` says why that is not possible."""
    if not path.exists():
        raise OSError("they were not built. Install GCC 9 or later or clang, and reinstall. `pip install -v` shows why")
    if source_digest().encode() not in path.read_bytes():
        raise OSError("they were built from another version of the source. Run `pip install` again")
    pytorch = ctypes.CDLL(torch._C.__file__)  # A look-up also searches the libraries that this one needs.
    if not all(hasattr(pytorch, name) for name in OPENMP_FUNCTIONS):
        raise OSError("this build of PyTorch has no OpenMP runtime")
    build = ctypes.CDLL(str(path))
    functions: list[Any] = [ctypes.cast(getattr(pytorch, name), c_void_p) for name in OPENMP_FUNCTIONS]
    (c_void_p * len(functions)).in_dll(build, "xl_openmp")[:] = functions
    return build


@cache
def _build_or_reason() -> ctypes.CDLL | str:
    if os.environ.get("TRANSFORMERS_XL_NATIVE") == "0":
        return "TRANSFORMERS_XL_NATIVE is 0"
    if not INSTRUCTION_SETS:
        return f"there are none for {platform.system()} on {platform.machine()}"
    try:
        return open_build(build_path(instruction_sets()[0]))
    except OSError as error:
        return str(error)


def load() -> ctypes.CDLL | None:
    found = _build_or_reason()
    return None if isinstance(found, str) else found


def status() -> str:
    found = _build_or_reason()
    return f"not in use: {found}." if isinstance(found, str) else f"in use ({instruction_sets()[0]})"


def has_fast_bfloat16() -> bool:
    """Whether the kernels multiply in bfloat16 on this processor."""
    return (build := load()) is not None and bool(build.xl_has_fast_bfloat16())


def can_read(*tensors: Tensor, as_operator: bool = False) -> bool:
    """Whether a kernel may work on these tensors' memory: unseen by PyTorch, or later as an operator of a graph."""
    if not (_is_loaded() if as_operator else not is_tracing() and load() is not None):
        return False
    is_plain = all(type(each) in (Tensor, nn.Parameter) and each.is_cpu for each in tensors)
    return is_plain and (as_operator or all(map(torch._C._has_storage, tensors)))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_loaded() -> bool:
    return load() is not None


def address(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int | None:
    """The address of a contiguous tensor of exactly this dtype and shape. The caller keeps the tensor alive."""
    if tensor is None:
        return None
    if not (tensor.dtype == dtype and tensor.shape == shape and tensor.is_cpu and tensor.is_contiguous()):
        found = f"{tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())} on {tensor.device}"
        raise ValueError(f"A CPU kernel needs a contiguous {dtype} tensor of shape {list(shape)}, but got {found}.")
    return tensor.data_ptr()


def call(kernel: str, arguments: Structure, cancel: Callable[[], None] | None = None) -> None:
    """Run a kernel. One that takes long needs `cancel`, which makes it return early."""
    run = partial(getattr(load(), f"xl_{kernel}"), ctypes.byref(arguments), c_int64(torch.get_num_threads()))
    if cancel is not None:
        run = partial(_in_another_thread, run, cancel)
    if torch.autograd.profiler._is_profiler_enabled:
        run = torch.profiler.record_function(f"transformers_xl::{kernel}")(run)
    if run():
        raise MemoryError(f"The CPU kernel {kernel} could not allocate its working memory.")


def _in_another_thread(run: Callable[[], int], cancel: Callable[[], None]) -> int:
    """Python handles Ctrl-C while it waits for a thread, but not while it is inside a kernel."""
    with ThreadPoolExecutor(1) as pool:  # Leaving it waits for the kernel, so that its tensors outlive it.
        try:
            return pool.submit(run).result()
        finally:
            cancel()


def _struct(name: str, *groups: tuple[Any, str]) -> Any:
    """The C++ struct `name`, from each type and the names of its fields."""
    return type(name, (Structure,), {"_fields_": [(field, kind) for kind, names in groups for field in names.split()]})


Dropout = _struct("Dropout", (c_double, "probability"), (c_uint64, "seed"))
Norm = _struct("Norm", (c_void_p, "weight bias"), (c_double, "epsilon"))
DropoutArguments = _struct(
    "DropoutArguments", (c_void_p, "input output"), (c_int64, "rows width"), (Dropout, "dropout")
)
ActivationArguments = _struct("ActivationArguments", (c_void_p, "values"), (c_int64, "dtype count activation"))
Matrix = _struct(
    "Matrix", (c_void_p, "weight"), (c_int64, "dtype is_transposed inputs outputs"), (c_void_p, "bias scales row_sums")
)
LinearArguments = _struct(
    "LinearArguments", (Matrix, "matrix"), (c_void_p, "input output"), (c_int64, "input_dtype output_dtype rows")
)
Heads = _struct("Heads", (c_void_p, "data"), (c_int64, "dtype batch_stride head_stride row_stride"))
AttentionArguments = _struct(
    "AttentionArguments",
    (Heads, "queries keys values position_keys output"),
    (c_void_p, "biases rules key_penalties key_positions key_segments permutation"),
    (c_int64, "batch heads query_len key_len padded_keys segment_len distances directions width"),
    (Dropout, "dropout"),
    (c_int64, "is_cancelled"),
)
GradientArguments = _struct(
    "GradientArguments",
    (AttentionArguments, "forward"),
    (Heads, "queries keys values"),
    (c_void_p, "position_keys biases"),
    (c_int64, "groups"),
)
LayerWeights = _struct(
    "LayerWeights",
    (Matrix, "queries keys values output widen narrow positions"),
    (Norm, "attention_norm feed_forward_norm"),
    (c_void_p, "content_bias position_bias"),
    (c_int64, "activation pre_norm"),
)
LayerBuffers = _struct(
    "LayerBuffers", (c_void_p, "states keys values position_keys"), (c_int64, "dtype capacity start")
)
DecodeArguments = _struct(
    "DecodeArguments",
    (c_void_p, "weights buffers hidden columns"),
    (c_int64, "layers batch streams model_width heads head_width inner_width slots distances"),
)
FingerprintArguments = _struct(
    "FingerprintArguments", (c_void_p, "weights probe output"), (c_int64, "layers model_width all_heads")
)
