"""Segment-level recurrence (Dai et al., section 3.2), and the cache that makes it fast."""

from .mems import Memory

__all__ = ["Memory"]
