"""Relative positions: the encoding of a distance, and the shift from distances to keys (Dai et al., section 3.3)."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..tracing import size
from .masks import Mask

WAVELENGTH_BASE = 10_000
DISTANCE_STEP = 128


def frequencies(width: int, device: torch.device | None = None) -> Tensor:
    """The angular frequencies [C / 2] of the sinusoids."""
    return 1 / torch.pow(WAVELENGTH_BASE, torch.arange(0, width, 2, device=device, dtype=torch.float32) / width)


@dataclass
class Positions:
    """The papers' R: the distances `far`, `far - 1`, ..., `near` from a query back to a key. A later key's is < 0."""

    far: int
    near: int
    clamp_len: int
    both_directions: bool
    _encodings: Tensor | None = field(default=None, repr=False)

    @classmethod
    def of(
        cls, mask: Mask, hidden: Tensor, clamp_len: int, dropout: nn.Module, cached: bool, both_directions: bool = False
    ) -> "Positions":
        """The distances within `mask`. If their keys are `cached`, they are encoded only when a layer lacks those."""
        far, near = mask.distance_range
        if cached and (mask.causal or mask.memory_len):  # In steps, so that a growing memory seldom needs new ones.
            far = (far // DISTANCE_STEP + 1) * DISTANCE_STEP
        positions = cls(far, near, clamp_len, both_directions)
        if not cached:
            encodings = positions.encodings(hidden)
            positions._encodings = dropout(encodings) if dropout.training else encodings
        return positions

    def encodings(self, like: Tensor) -> Tensor:
        """Sinusoids [G, R, C], computed in float32 because 16 bits cannot count past a few hundred."""
        if self._encodings is None:
            distances = self.far - torch.arange(self.far - self.near + 1, device=like.device)
            if self.clamp_len > 0:
                distances = distances.clamp(-self.clamp_len, self.clamp_len)
            # Rows that hold reversed text see every distance with the other sign.
            distances = torch.stack([distances, -distances]) if self.both_directions else distances[None]
            angles = distances[..., None].float() * frequencies(size(like, -1), like.device)
            self._encodings = torch.cat([angles.sin(), angles.cos()], dim=-1).to(like.dtype)
        return self._encodings.to(like.device)

    def covers(self, other: "Positions") -> bool:
        same_encoding = (self.clamp_len, self.both_directions) == (other.clamp_len, other.both_directions)
        return same_encoding and self.far >= other.far and self.near <= other.near


def shift_to_keys(scores: Tensor, key_len: int) -> Tensor:
    """Turn scores by distance [B, H, Q, R] into scores by key [B, H, Q, K].

    Column 0 must be the distance from the last query to the first key, and R must exceed K. Each query needs the
    same run of distances as the one before it, moved by one, so a view with shorter rows does it without a copy
    (Dai et al., appendix B). A distance past the last column yields garbage, which only a causal mask may ignore.
    """
    query_len, distance_len = size(scores, -2), size(scores, -1)
    run = scores.flatten(-2).narrow(-1, query_len - 1, query_len * (distance_len - 1))
    return run.view(*scores.shape[:2], query_len, distance_len - 1).narrow(-1, 0, key_len)
