"""Judging verifiers and methods: their calibration, and what each gains and loses."""

from .calibration import calibrate
from .evaluating import evaluate

__all__ = ["calibrate", "evaluate"]
