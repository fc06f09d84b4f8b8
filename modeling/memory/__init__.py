"""Segment-level recurrence, and the caches that make it fast."""

from .recurrence import Memory

__all__ = ["Memory"]
