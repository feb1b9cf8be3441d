"""Commit Forcing's short clean pass."""

from dataclasses import dataclass

from torch import Tensor

from ..engine import ContextPolicy, View
from ..ops.checks import check_int


@dataclass(frozen=True)
class ShortCleanPass(ContextPolicy):
    """A context policy whose clean pass reads only its own chunk and the newest `frames` latent frames before it.

    The clean pass reads no sink. The denoising steps are unchanged.
    """

    clean_only = True
    frames: int = 3

    def __post_init__(self) -> None:
        check_int("frames", self.frames, 0)

    def reads(self, view: View) -> Tensor:
        """Return the mask of the chunk and the newest `frames` before it."""
        return (view.ages <= self.frames)[None, :, None, :, None]
