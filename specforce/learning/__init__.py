"""Fitting small networks to a frozen generator's rollouts: a verifier's head, a predictor, and the refresh's maps."""

from .head import train_verifier
from .predictor import train_predictor
from .refresh import fit_refresh

__all__ = ["fit_refresh", "train_predictor", "train_verifier"]
