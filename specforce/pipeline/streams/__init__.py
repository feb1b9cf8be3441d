"""Many live streams on one model."""

from .engine import Engine

__all__ = ["Engine"]
