"""Other ways to speed up the sampler, on the same engine and noise. Pass one as `method=`; see docs/methods.md."""

from .baselines import Euler, NaiveSteps, Reuse, VelocityReuse
from .predictors import ATC, DisCa
from .sdvg import SDVG, ImageReward
from .surprise import SurpriseForcing
from .taylorseer import TaylorSeer
from .teacache import FlowCache, MotionCache, TeaCache

__all__ = [
    "ATC",
    "SDVG",
    "DisCa",
    "Euler",
    "FlowCache",
    "ImageReward",
    "MotionCache",
    "NaiveSteps",
    "Reuse",
    "SurpriseForcing",
    "TaylorSeer",
    "TeaCache",
    "VelocityReuse",
]
