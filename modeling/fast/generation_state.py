"""What the fast path remembers during one `generate`, where a KV cache needs no check from one step to the next."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn


@dataclass
class Generation:
    modules: set[nn.Module]
    """The generating model and its parts. A logits processor may call some other model."""
    wants_cuda_graph: bool
    steps: int = 0
    bare_at_hook_count: int = -1
    """If the layers were bare in an earlier step: how many hooks PyTorch had registered by then, on any module."""
    decoder: Any = None
    recorder: Any = None
    identity: object = field(default_factory=object)
    """Marks the KV caches that this generation made, without keeping its model alive."""
