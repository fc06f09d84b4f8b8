"""Where a run's time goes, and the least time in which a machine could do its matrix products."""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

PARTS = ("Dense", "Attention", "Dropout draws", "Optimizer", "Other")
FLASH = "aten::_scaled_dot_product_flash_attention_for_cpu"
PART_OF = dict.fromkeys(("aten::mm", "aten::addmm", "aten::addmm_", "mkldnn::_linear_pointwise"), "Dense")
PART_OF |= {"aten::bmm": "Attention", "aten::baddbmm": "Attention", FLASH: "Attention"}
PART_OF |= {"aten::random_": "Dropout draws", "aten::_fused_adamw_": "Optimizer"}
FEW_ROWS = 16
"""A batched product with at most this many columns is a dense layer, turned round; no workload has so few keys."""


def profile(run: Callable[[], Any], repeats: int) -> dict[str, Any]:
    """The share of each part, and the products' operations and bytes for one of the run's `repeats`."""
    with torch.profiler.profile(record_shapes=True) as profiler:
        started = time.perf_counter()
        run()
        total = time.perf_counter() - started
    seconds: Counter[str] = Counter()
    operations = read = 0
    for event in profiler.key_averages(group_by_input_shape=True):
        part = PART_OF.get(event.key)
        if part in ("Dense", "Attention"):
            rows, right = _operands(event.key, event.input_shapes)
            if "bmm" in event.key and (columns := event.input_shapes[1 + ("add" in event.key)][-1]) <= FEW_ROWS:
                part, rows, right = "Dense", columns, math.prod(event.input_shapes["add" in event.key])
            operations += event.count * 2 * rows * right
            read += event.count * 4 * right
        if part:
            seconds[part] += event.self_cpu_time_total / 1e6
    seconds["Other"] = total - seconds.total()
    shares = {part: seconds[part] / total for part in PARTS}
    return {"shares": shares, "operations": operations / repeats, "bytes": read / repeats}


def _operands(name: str, shapes: list[list[int]]) -> tuple[int, int]:
    """How many rows meet each entry of the right operand, and how many entries that has."""
    left, right = shapes[1:3] if "add" in name else shapes[:2]
    rows = left[-2] if name in ("aten::bmm", FLASH) else math.prod(left[:-1])
    return rows, math.prod(right) * (2 if name == FLASH else 1)  # Keys and values.
