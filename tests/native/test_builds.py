"""That the kernels were built, that users can see if they were not, and that they touch only their own memory."""

import os
import re
import shutil
import subprocess

import pytest
import torch
from helpers import ROOT, python, unavailable

from transformers_xl.cli import main
from transformers_xl.native import builds, library


def test_the_version_says_that_the_kernels_are_in_use(capsys):
    if library.load() is None:
        unavailable(f"the kernels are {library.status()}")
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.splitlines()[1] == f"CPU kernels: in use ({library.instruction_sets()[0]})"


@pytest.mark.parametrize("reason", ["TRANSFORMERS_XL_NATIVE", "none for", "not built", "another version", "no OpenMP"])
def test_the_version_says_why_they_are_not(reason, monkeypatch, tmp_path, capsys):
    if library.load() is None:
        unavailable(f"the kernels are {library.status()}")
    monkeypatch.setattr(library, "_build_or_reason", library._build_or_reason.__wrapped__)
    sources = shutil.copytree(builds.SOURCES, tmp_path / "csrc")
    (sources / "matrix.h").write_text((sources / "matrix.h").read_text().replace("inputs, outputs", "outputs, inputs"))
    changes = {
        "TRANSFORMERS_XL_NATIVE": (os, "environ", os.environ | {"TRANSFORMERS_XL_NATIVE": "0"}),
        "none for": (library, "INSTRUCTION_SETS", {}),
        "not built": (library, "build_path", tmp_path.joinpath),
        "another version": (builds, "SOURCES", sources),
        "no OpenMP": (library, "OPENMP_FUNCTIONS", ["a_missing_function"]),
    }
    monkeypatch.setattr(*changes[reason])
    assert library.load() is None and main(["--version"]) == 0
    assert re.search(f"CPU kernels: not in use: .*{reason}", capsys.readouterr().out)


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
    for name in library.instruction_sets():
        flags = [*builds.compiler_flags(name), "-O1", "-fsanitize=address", "-fPIC", "-shared"]
        source, target = builds.SOURCES / f"build_{name}.cpp", tmp_path / library.build_path(name).name
        subprocess.run(["g++", *flags, source, "-o", target], check=True)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {"LD_PRELOAD": ":".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0"}
    arguments = "-m", "pytest", "-q", "-x", "--capture=sys", ROOT / "tests/native/test_kernels.py"
    assert " passed" in python(*arguments, cwd=ROOT, KERNELS_FOLDER=tmp_path, **environment).stdout
