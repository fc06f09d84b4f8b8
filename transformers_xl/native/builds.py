"""The builds of the kernels. setup.py also runs this file, so it imports nothing from the package."""

import hashlib
import platform
import sys
from pathlib import Path

SOURCES = Path(__file__).with_name("csrc")
_X86_FLAGS = {
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"],
    "avx2": ["-mavx2", "-mfma"],
    "portable": [],
}
_BY_PLATFORM: dict[tuple[str, str], dict[str, list[str]]] = {
    ("linux", "x86_64"): _X86_FLAGS,
    ("linux", "aarch64"): {"portable": ["-march=armv8-a+dotprod"]},
    ("darwin", "arm64"): {"portable": []},
}
INSTRUCTION_SETS = _BY_PLATFORM.get((sys.platform, platform.machine()), {})
"""This platform's builds, best first, with their compiler flags. On ARM, the portable vectors are NEON's."""


def source_digest() -> str:
    """Each build holds this text, which tells whether it belongs to the source beside it."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.h")))).hexdigest()


def compiler_flags(instruction_set: str) -> list[str]:
    common = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden", "-Wno-psabi"]
    return [*common, f'-DSOURCE_DIGEST="{source_digest()}"', *INSTRUCTION_SETS[instruction_set]]
