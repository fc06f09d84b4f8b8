"""The Triton core without a GPU: interpreted, and compiled ahead of time."""

import re
import subprocess

import pytest
import torch
from helpers import ROOT, close, python, tiny, tokens

import transformers_xl as xl
from transformers_xl.modeling.fast import triton_attention as fused

triton = pytest.importorskip("triton")
TYPES = {torch.bfloat16: "bf16", torch.float32: "fp32", torch.int8: "i8", torch.int32: "i32", torch.int64: "i64"}
SHARED_MEMORY = {75: 64 * 1024, 80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
"""For one program, by compute capability, from the CUDA programming guide."""


@pytest.mark.slow
def test_in_the_interpreter():
    checks = ROOT / "tests/modeling/triton_checks.py"
    assert "24 passed" in python("-m", "pytest", "-q", checks, TRITON_INTERPRET=1).stdout


@pytest.mark.slow
def test_the_gpu_benchmark_rehearses(tmp_path):
    python(ROOT / "benchmarks/gpu.py", "--rehearse", "--output", tmp_path / "results")
    assert len((tmp_path / "results").read_text().splitlines()) == 9


@pytest.mark.slow
def test_the_gpu_checks_rehearse():
    checks = ROOT / "tests/modeling/test_on_gpu.py", ROOT / "tests/cli/test_jobs_on_gpu.py"
    summary = python("-m", "pytest", "-q", "-m", "gpu", *checks, TRANSFORMERS_XL_REHEARSE=1).stdout
    assert " passed, 1 skipped" in summary  # The one for Triton.


def signature(argument):
    if isinstance(argument, tuple):
        return tuple(map(signature, argument))
    return "*" + TYPES[argument.dtype] if torch.is_tensor(argument) else "fp32" if type(argument) is float else "i32"


def launches_on(capability, model, monkeypatch):
    launches = []
    with monkeypatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        patch.setattr(fused, "shared_memory", lambda device: SHARED_MEMORY[capability])
        patch.setattr(fused.Launch, "run", lambda self, kernel, tiled, *rest: launches.append((self, kernel, rest)))
        model.train()(tokens(2, 9))[0].sum().backward()
    return launches


@pytest.mark.slow
@pytest.mark.parametrize(
    "capability, dtype, d_head",
    [(80, torch.bfloat16, 64), (89, torch.float32, 64), (89, torch.bfloat16, 128), (90, torch.bfloat16, 64)],
)
def test_every_feature_compiles_to_tiles_that_fit(capability, dtype, d_head, monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget

    from transformers_xl.modeling.fast import triton_kernels as kernels  # Before the interpreter is switched on.

    model = tiny(xl.XLNetModel, n_layer=1, d_head=d_head, dropout=0.1, attn_implementation="triton").to(dtype)
    launches = launches_on(capability, model, monkeypatch)
    assert len(launches) == 3
    for launch, index, (inputs, *others) in launches:
        kernel, tile = getattr(kernels, fused.PROGRAMS[index]), launch.tiles[index]
        constants = launch.constants | {"FLAGS": 127, "BLOCK": tile.size}
        types = [*map(signature, (inputs, launch.masks, launch.sizes, launch.dropout, *others))]
        # On a card, Triton knows that tensors are aligned, and makes a constant of any size that is 1.
        aligned = {
            (place, inner) if isinstance(kinds, tuple) else (place,): [["tt.divisibility", 16]]
            for place, kinds in enumerate(types)
            for inner, kind in enumerate(kinds if isinstance(kinds, tuple) else [kinds])
            if kind.startswith("*")
        }
        if capability == 90:
            types[2], constants[2, 5] = (*types[2][:5], "constexpr", *types[2][6:]), 1
        arguments = dict(zip(kernel.arg_names, types + ["constexpr"] * 4, strict=True))
        source = triton.compiler.ASTSource(kernel, arguments, constants, aligned)
        compiled = triton.compile(
            source, GPUTarget("cuda", capability, 32), {"num_warps": tile.warps, "num_stages": tile.stages}
        )
        assert compiled.metadata.shared <= SHARED_MEMORY[capability]
        assert dtype == torch.float32 or "mma" in compiled.asm["ptx"]
        if capability == 80:
            (tmp_path / "kernel").write_bytes(compiled.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel"])
            assert re.findall(rb"STACK:(\d+)", usage) == [b"0"]  # No register is spilled.


def test_a_card_that_holds_no_tile_gets_the_blocked_core(monkeypatch):
    model, ids = tiny(xl.XLNetModel, attn_implementation="triton"), tokens(2, 9)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(fused, "shared_memory", lambda device: SHARED_MEMORY[75])
    monkeypatch.delattr(fused.Launch, "run")
    close(model(ids)[0], tiny(xl.XLNetModel)(ids)[0])


@pytest.mark.parametrize(
    "change, launches",
    [
        ({}, 1),
        ({"length": fused.WINNING_QUERIES - 1}, 0),
        ({"dtype": torch.float32}, 0),
        ({"d_head": 16}, 0),
        ({"hopper": False}, 0),
        ({"deterministic": True}, 0),
        ({"starts": False}, 0),
    ],
)
def test_the_default_takes_the_kernel_only_where_it_wins(change, launches, monkeypatch, without_kernels):
    case = {"length": fused.WINNING_QUERIES, "dtype": torch.bfloat16, "d_head": 64, "hopper": True} | change
    started = []
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(fused, "_is_hopper", lambda device: case["hopper"])
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: case.get("deterministic", False))
    monkeypatch.setattr(fused, "_triton_starts", lambda: case.get("starts", True))
    monkeypatch.setattr(fused.Launch, "run", lambda self, kernel, *rest: started.append(kernel))
    with torch.no_grad():
        tiny(xl.XLNetModel, n_layer=1, n_head=1, d_head=case["d_head"]).to(case["dtype"])(tokens(1, case["length"]))
    assert len(started) == launches


@pytest.mark.slow
def test_triton_starts_only_beside_a_gpu():
    answer = python("-c", f"import {fused.__name__} as fused; print(fused._triton_starts())").stdout
    assert answer.strip() == str(torch.cuda.is_available())


def test_a_cpu_model_is_told_that_it_needs_a_gpu():
    with pytest.raises(ValueError, match="needs a GPU"):
        tiny(xl.XLNetModel, attn_implementation="triton")(tokens(1, 5))
