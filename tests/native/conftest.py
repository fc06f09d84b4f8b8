import os
from pathlib import Path

import pytest
import torch
from helpers import unavailable

from transformers_xl.native import library


@pytest.fixture(autouse=True)
def only_where_kernels_are_built():
    if not library.instruction_sets():
        pytest.skip("there are no kernels for this platform")


@pytest.fixture(params=["avx512", "avx2", "portable"])
def kernels(request, monkeypatch):
    """Makes the package use one instruction set's build, and returns the names of the kernels that it calls."""
    if request.param not in library.instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    path = library.build_path(request.param)
    path = Path(os.environ.get("KERNELS_FOLDER", path.parent), path.name)
    if not (path.exists() or "KERNELS_FOLDER" in os.environ):
        unavailable("the kernels were not built")
    build, call, called = library.open_build(path), library.call, []
    monkeypatch.setattr(library, "load", lambda: build)
    monkeypatch.setattr(library, "call", lambda kernel, *arguments: (called.append(kernel), call(kernel, *arguments)))
    return called


@pytest.fixture(autouse=True)
def odd_thread_counts(request):
    """The kernels divide their work by the number of threads, and the shares must not overlap or leave gaps."""
    before, seed = torch.get_num_threads(), getattr(request.node, "callspec", None)
    torch.set_num_threads(1 + seed.params["seed"] % 3 if seed and "seed" in seed.params else before)
    yield
    torch.set_num_threads(before)
