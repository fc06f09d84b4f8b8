"""Position keys depend only on the weights and the distances, so inference keeps them from call to call."""

from dataclasses import dataclass, replace

from torch import Tensor

from ..attention.positions import DistanceRange
from .stamp import WeightStamp

DISTANCE_STEP = 128


@dataclass(frozen=True)
class PositionCache:
    stamp: WeightStamp
    distances: DistanceRange
    keys: list[Tensor]
    """[G, H, R, D] for each layer."""

    def serves(self, needed: DistanceRange, stamp: WeightStamp) -> bool:
        return stamp.matches(self.stamp) and self.distances.covers(needed)

    def keys_for(self, needed: DistanceRange) -> list[Tensor]:
        first, length = self.distances.far - needed.far, needed.far - needed.near + 1
        return [keys.narrow(2, first, length) for keys in self.keys]


def with_room(needed: DistanceRange) -> DistanceRange:
    """The distances to cache. They grow in steps, so that a growing memory does not project them for every token."""
    far = -(-needed.far // DISTANCE_STEP) * DISTANCE_STEP
    near = needed.near if needed.near == -1 else needed.near // DISTANCE_STEP * DISTANCE_STEP
    return replace(needed, far=far, near=near)
