"""Verifiers decide which tokens have converged. They hold no state of a video, so rollouts may share one."""

from .fixed_budget import FixedBudget
from .fixed_depths import FixedDepths
from .training_free import TrainingFree

__all__ = ["FixedBudget", "FixedDepths", "TrainingFree"]
