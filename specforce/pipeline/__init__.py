"""Presets, text in and pixels out."""

from .pipeline import Pipeline

__all__ = ["Pipeline"]
