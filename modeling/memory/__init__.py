"""Segment-level recurrence (Dai et al., section 3.2)."""

from .mems import Memory

__all__ = ["Memory"]
