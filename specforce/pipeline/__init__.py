"""Presets, text in and pixels out."""

from .pipeline import Pipeline
from .tiny_decoder import TinyDecoder

__all__ = ["Pipeline", "TinyDecoder"]
