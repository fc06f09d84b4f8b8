"""Position keys for inference. They do not depend on the text, so later calls can use them again."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from ..attention.masks import Mask
from ..checks import HostCopy
from .fingerprint import same_fingerprint

MIN_RANGE_STEP, STEPS_PER_RANGE = 32, 4
MAX_SHARED_BYTES = 2**28
"""A model keeps its last position keys for the next text only up to this size."""


class Encoding(NamedTuple):
    """The arguments of `encode_distances`."""

    distance_range: tuple[int, int]
    clamp_len: int
    bi_data: bool

    @classmethod
    def covering(cls, mask: Mask, clamp_len: int, bi_data: bool) -> "Encoding":
        """The range is rounded up, so that a growing memory seldom needs new keys."""
        largest, smallest = mask.distance_range
        step = max(MIN_RANGE_STEP, (1 << largest.bit_length() - 1) // STEPS_PER_RANGE)
        has_later_keys = smallest < -1
        rounded = -(-largest // step) * step, smallest // MIN_RANGE_STEP * MIN_RANGE_STEP if has_later_keys else -1
        return cls(rounded, clamp_len, bi_data)


class PositionKeys(NamedTuple):
    encoding: Encoding
    by_depth: dict[int, Tensor]
    """[G, H, R, D] for each layer. They are computed when the layer first needs them."""


_LAST_USED: WeakKeyDictionary[nn.Module, tuple[HostCopy, PositionKeys]] = WeakKeyDictionary()
"""Kept outside the models, so that no copy or pickle of a model has them."""


def shared_position_keys(model: Any, encoding: Encoding, fingerprint: HostCopy | None) -> PositionKeys:
    """The model's last position keys if they are still right, or else new ones."""
    last_fingerprint, last = _LAST_USED.get(model, (None, None))
    if last is not None and last.encoding == encoding and same_fingerprint(fingerprint, last_fingerprint):
        return last
    keys, (largest, smallest) = PositionKeys(encoding, {}), encoding.distance_range
    if fingerprint is not None and fingerprint.tensor.nbytes // 3 * (largest - smallest) <= MAX_SHARED_BYTES:
        _LAST_USED[model] = fingerprint, keys
    return keys
