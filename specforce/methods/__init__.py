"""Other ways to speed up the sampler, on the same engine and noise. Pass one as `method=`; see docs/quality.md."""

from .baselines import Euler, NaiveSteps, Reuse, VelocityReuse
from .caching import FlowCache, MotionCache, TaylorSeer, TeaCache
from .predictors import ATC, DisCa
from .sdvg import SDVG, ImageReward
from .surprise import SurpriseForcing

__all__ = [
    "ATC", "SDVG", "DisCa", "Euler", "FlowCache", "ImageReward", "MotionCache", "NaiveSteps", "Reuse",
    "SurpriseForcing", "TaylorSeer", "TeaCache", "VelocityReuse",
]  # fmt: skip
