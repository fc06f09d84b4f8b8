"""Where a run's time goes, and how much arithmetic its dense matmuls have."""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

OPERATIONS = {
    "Dense": "aten::mm aten::addmm aten::addmm_ mkldnn::_linear_pointwise transformers_xl::few_rows_linear "
    "transformers_xl::many_rows_linear",
    "Attention": "aten::bmm aten::baddbmm aten::_scaled_dot_product_flash_attention_for_cpu "
    "transformers_xl::attention_forward transformers_xl::attention_backward",
    "Decoding step": "transformers_xl::decode transformers_xl::fingerprint",
    "Optimizer": "aten::_fused_adamw_",
}
PARTS = (*OPERATIONS, "Other")
PART_OF = {name: part for part, names in OPERATIONS.items() for name in names.split()}


def profile(run: Callable[[], Any], repeats: int) -> dict[str, Any]:
    """The share of each part, and the dense matmuls' operations for one of the run's `repeats`."""
    with torch.profiler.profile(record_shapes=True) as profiler:
        started = time.perf_counter()
        run()
        total = time.perf_counter() - started
    seconds: Counter[str] = Counter()
    operations = 0
    for event in profiler.events():
        if part := PART_OF.get(event.name):
            seconds[part] += event.self_cpu_time_total / 1e6
        if part == "Dense" and event.input_shapes:
            left, right = event.input_shapes[1:3] if "add" in event.name else event.input_shapes[:2]
            operations += 2 * math.prod(left[:-1]) * math.prod(right)
    seconds["Other"] = total - seconds.total()
    return {"shares": {part: seconds[part] / total for part in PARTS}, "operations": operations / repeats}
