"""Trying each kernel on this GPU in another process, and recording which to use."""

from .session import tune_once

__all__ = ["tune_once"]
