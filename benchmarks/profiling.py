"""Where a run's time goes, and the least time in which a machine could do its matrix products."""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch

PARTS = ("Dense", "Attention", "Dropout draws", "Optimizer", "Other")
FLASH = "aten::_scaled_dot_product_flash_attention_for_cpu"
PART_OF = dict.fromkeys(("aten::mm", "aten::addmm", "aten::addmm_", "mkldnn::_linear_pointwise"), "Dense")
PART_OF |= {"aten::bmm": "Attention", "aten::baddbmm": "Attention", FLASH: "Attention"}
PART_OF |= {"aten::random_": "Dropout draws", "aten::_fused_adamw_": "Optimizer"}
IN_STRIPS = "dense layer in strips"


def profile(run: Callable[[], Any], repeats: int) -> dict[str, Any]:
    """The share of each part, and the products' operations and bytes for one of the run's `repeats`."""
    from transformers_xl.modeling import processor  # noqa: PLC0415 - the peers' environments lack it

    # By its shapes alone, this batched product cannot be told from one of attention.
    marked = torch.profiler.record_function(IN_STRIPS)(processor._linear_of_few_rows)
    with patch.object(processor, "_linear_of_few_rows", marked), torch.profiler.profile(record_shapes=True) as profiler:
        started = time.perf_counter()
        run()
        total = time.perf_counter() - started
    seconds: Counter[str] = Counter()
    operations = read = 0
    for event in profiler.events():
        part = PART_OF.get(event.name)
        if part in ("Dense", "Attention"):
            rows, entries = _operands(event.name, event.input_shapes)
            operations += 2 * rows * entries
            if event.cpu_parent and event.cpu_parent.name == IN_STRIPS:  # The weights may be either operand.
                part, entries = "Dense", max(map(math.prod, event.input_shapes))
            read += 4 * entries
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
