"""Builds the optional CPU kernels, once for each instruction set. All other settings are in pyproject.toml."""

import platform
import sys
from pathlib import Path

from setuptools import Extension, setup

SOURCES = "transformers_xl/native/csrc"
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden", "-Wno-psabi"]
INSTRUCTION_SETS = {
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"],
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "portable": [],
}


def kernels(name: str) -> Extension:
    """A plain shared library for ctypes. It uses no header of Python or PyTorch, so it serves all their versions."""
    return Extension(
        f"transformers_xl.native.{name}_kernels",
        [f"{SOURCES}/build_{name}.cpp"],
        depends=sorted(map(str, Path(SOURCES).glob("*.h"))),
        extra_compile_args=FLAGS + INSTRUCTION_SETS[name],
        optional=True,  # Without a compiler, the package still installs.
        py_limited_api=True,
    )


if __name__ == "__main__":
    is_supported = sys.platform == "linux" and platform.machine() == "x86_64"
    setup(ext_modules=[kernels(name) for name in INSTRUCTION_SETS] if is_supported else [])
