"""Baselines: other ways to speed up sampling, on the same engine and noise.

Pass one as `method=`. See docs/baselines.md.
"""

from ..sampling.sampler import Method, Sampler
from .baselines import Euler, NaiveSteps, Reuse, VelocityReuse
from .caching import FlowCache, MotionCache, TaylorSeer, TeaCache
from .catalogue import Entry, add_entry
from .predictors import ATC, DisCa
from .sdvg import SDVG, ImageReward
from .surprise import SurpriseForcing

__all__ = [
    "ATC", "SDVG", "DisCa", "Entry", "Euler", "FlowCache", "ImageReward", "Method", "MotionCache", "NaiveSteps",
    "Reuse", "Sampler", "SurpriseForcing", "TaylorSeer", "TeaCache", "VelocityReuse", "add_entry",
]  # fmt: skip
