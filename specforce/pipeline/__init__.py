"""The text-to-video pipeline: presets, prompt encoding, generation and decoding."""

from ..models.wan.decoder import WanDecoder
from ..models.wan.tiny_decoder import TinyDecoder
from .pipeline import Pipeline

__all__ = ["Pipeline", "TinyDecoder", "WanDecoder"]
