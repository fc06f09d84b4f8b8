"""That the kernels were built, can be switched off, and touch only their own memory."""

import runpy
import shutil
import subprocess

import pytest
import torch
from helpers import ROOT, python, unavailable

from transformers_xl.native import library


def test_the_kernels_were_built_and_can_be_switched_off(monkeypatch):
    if library.load() is None:
        unavailable("the kernels were not built")
    monkeypatch.setenv("TRANSFORMERS_XL_NATIVE", "0")
    assert library.load.__wrapped__() is None


@pytest.mark.parametrize(
    "tensor", [torch.zeros(3, 2), torch.zeros(3, 2).t(), torch.zeros(2, 3).double(), torch.zeros(2, 3, device="meta")]
)
def test_no_address_is_passed_for_another_shape_stride_dtype_or_device(tensor):
    with pytest.raises(ValueError, match="A CPU kernel needs"):
        library.address(tensor, torch.float32, 2, 3)


@pytest.mark.slow
def test_the_kernels_pass_under_address_sanitizer(tmp_path):
    if shutil.which("g++") is None:
        unavailable("needs g++")
    setup = runpy.run_path(str(ROOT / "setup.py"))
    for name in library.instruction_sets():
        flags = [*setup["FLAGS"], *setup["INSTRUCTION_SETS"][name], "-O1", "-fsanitize=address", "-fPIC", "-shared"]
        source, target = ROOT / setup["SOURCES"] / f"build_{name}.cpp", tmp_path / library.build_path(name).name
        subprocess.run(["g++", *flags, source, "-o", target], check=True)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {"LD_PRELOAD": ":".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0"}
    arguments = "-m", "pytest", "-q", "-x", "--capture=sys", ROOT / "tests/native/test_kernels.py"
    assert " passed" in python(*arguments, cwd=ROOT, SANITIZED_KERNELS=tmp_path, **environment).stdout
