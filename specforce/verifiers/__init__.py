"""Verifiers decide which tokens have converged. They hold no state of a video, so rollouts may share one."""

from .ablations import ChannelVariance, ChunkWise, Oracle, TemporalDifference
from .base import Draft, Verifier
from .fixed import FixedBudget, FixedDepths, RisingPlan, SafePlan
from .learned import Learned
from .training_free import TrainingFree

__all__ = [
    "ChannelVariance", "ChunkWise", "Draft", "FixedBudget", "FixedDepths", "Learned", "Oracle", "RisingPlan",
    "SafePlan", "TemporalDifference", "TrainingFree", "Verifier",
]  # fmt: skip
