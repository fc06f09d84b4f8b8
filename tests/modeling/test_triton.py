"""The Triton core without a GPU: interpreted, and compiled ahead of time."""

import pytest
import torch
from helpers import ROOT, python, tiny, tokens

import transformers_xl as xl

triton = pytest.importorskip("triton")
TYPES = {torch.bfloat16: "bf16", torch.float32: "fp32", torch.int8: "i8", torch.int32: "i32", torch.int64: "i64"}
A100_SHARED_MEMORY = 163 * 1024


def test_in_the_interpreter():
    assert (
        "21 passed" in python("-m", "pytest", "-q", ROOT / "tests/modeling/triton_checks.py", TRITON_INTERPRET=1).stdout
    )


def test_the_gpu_benchmark_rehearses():
    assert "Transformer-XL base" in python(ROOT / "benchmarks/gpu.py", "--rehearse").stdout


def signature(argument):
    if isinstance(argument, tuple):
        return tuple(map(signature, argument))
    return (
        "*" + TYPES[argument.dtype] if torch.is_tensor(argument) else "fp32" if isinstance(argument, float) else "i32"
    )


@pytest.mark.parametrize("capability", [80, 90])
def test_compiles_ahead_of_time_with_every_feature(capability, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from transformers_xl.modeling.attention import kernels as attention_kernels  # noqa: F401  Before the interpreter is switched on below.
    from transformers_xl.modeling.attention.fused import Launch

    launches = []
    monkeypatch.setattr(
        Launch, "run", lambda self, kernel, tiled, inputs, *others: launches.append((self, kernel, inputs, others))
    )
    with monkeypatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        model = tiny(xl.XLNetModel, n_layer=1, d_head=64, attn_implementation="triton").bfloat16()
        model(tokens(2, 9))[0].sum().backward()
    assert len(launches) == 3
    for launch, kernel, inputs, others in launches:
        constants = launch.constants | {"FLAGS": 127}
        types = [*map(signature, (inputs, launch.masks, launch.sizes, launch.dropout, *others)), *["constexpr"] * 4]
        if capability == 90:  # On a card, Triton makes a constant of any size that is 1, as the batch's may be.
            types[2] = (*types[2][:-1], "constexpr")
            constants[2, len(launch.sizes) - 1] = 1
        source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_stages": 2})
        assert compiled.asm["cubin"] and "mma" in compiled.asm["ptx"] and compiled.metadata.shared <= A100_SHARED_MEMORY


def test_a_cpu_model_is_told_that_it_needs_a_gpu():
    with pytest.raises(ValueError, match="needs a GPU"):
        tiny(xl.XLNetModel, attn_implementation="triton")(tokens(1, 5))
