"""Calibrating verifiers and methods, and measuring their speed and error."""

from .calibration import calibrate
from .evaluating import evaluate

__all__ = ["calibrate", "evaluate"]
