"""Builds the optional CPU kernels, once for each instruction set. All other settings are in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel

SOURCES = "transformers_xl/native/csrc"
BUILDS = runpy.run_path("transformers_xl/native/builds.py")


def kernels(name: str) -> Extension:
    """A plain shared library for ctypes. It uses no header of Python or PyTorch, so it serves all their versions."""
    return Extension(
        f"transformers_xl.native.{name}_kernels",
        [f"{SOURCES}/build_{name}.cpp"],
        depends=sorted(map(str, Path(SOURCES).glob("*.h"))),
        extra_compile_args=BUILDS["compiler_flags"](name),
        optional=True,  # Without a compiler, the package still installs.
        py_limited_api=True,
    )


class WheelForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(ext_modules=[kernels(name) for name in BUILDS["INSTRUCTION_SETS"]], cmdclass={"bdist_wheel": WheelForEveryPython})
