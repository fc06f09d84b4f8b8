"""Measurements that several benchmarks make. This file must also run under transformers 4."""

import re
import time
from pathlib import Path

import torch


def _status_megabytes(name: str) -> float:
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


class PeakMemory:
    """The most resident memory, in MiB, that this process has held since the object was made. Linux only."""

    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")
        self.before = _status_megabytes("VmRSS")

    @property
    def extra(self) -> float:
        return _status_megabytes("VmHWM") - self.before


class TokenClock:
    """A logits processor that notes when each token of `generate` was ready, and keeps the first scores."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.first_scores = torch.empty(0)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not self.times:
            self.first_scores = scores.clone()
        self.times.append(time.perf_counter())
        return scores


def hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    name = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def markdown(header: list[str], rows: list[list[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))
