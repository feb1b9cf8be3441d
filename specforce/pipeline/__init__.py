"""Presets, text in and pixels out."""

from ..models.wan.decoder import WanDecoder
from ..models.wan.tiny_decoder import TinyDecoder
from .pipeline import Pipeline

__all__ = ["Pipeline", "TinyDecoder", "WanDecoder"]
