"""The causal Wan generator on packed rows, and its checkpoints."""

from .checkpoint import load_model

__all__ = ["load_model"]
