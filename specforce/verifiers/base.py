"""The interface between the speculative loop and a verifier."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..engine import Generator


class Draft(NamedTuple):
    """A chunk after one of its denoising steps, as a verifier sees it."""

    step: int  # from 1
    frame: int | None  # the chunk's first frame, counted among the generated ones. See `Verifier.reads_frame`
    latents: Tensor  # [B, C, F, H, W]; a committed token has the draft that was accepted
    previous: Tensor | None  # `latents` a step earlier
    history: Tensor | None  # [B, C, 1, H, W], the last clean frame
    active: Tensor  # bool [B, F, H/2, W/2], the tokens that this step computed
    backend: str
    hidden: Tensor | None = None  # [B, F, H/2, W/2, width], each token's last hidden state, if the verifier reads it
    final: Tensor | None = None  # like latents, the last step's draft, if the verifier reads it
    first_scores: Tensor | None = None  # the scores of step 1, in a later step

    @property
    def patch(self) -> int:
        """The latents along a token's side, which replaces the 2 in the shapes [B, F, H/2, W/2]."""
        return self.latents.shape[-1] // self.active.shape[-1]


class Verifier(ABC):
    """The base class of verifiers, which score each token's draft and decide whether to commit it.

    A subclass defines `score` and `threshold`. It must hold no state of a video, because rollouts may share it.
    """

    reads_hidden: bool = False
    reads_final: bool = False  # then every step runs densely, and no time is saved
    reads_frame: bool = True  # if not, videos at different positions may share a draft, whose `frame` is then None
    smooth: bool = True
    full_first_chunk: bool = True  # a video's first chunk has no history and sets the scene

    @abstractmethod
    def score(self, draft: Draft) -> Tensor:
        """Return float32 [B, F, H/2, W/2], where lower is closer to converged. Only active tokens' scores are used."""

    @abstractmethod
    def threshold(self, step: int) -> float:
        """Return the highest smoothed score that commits a token after `step`, which counts from 1."""

    def check(self, batch: int, frames: int | None, grid: tuple[int, int], steps: int) -> None:  # noqa: B027
        """Raise if this verifier cannot serve a rollout that generates `frames` latent frames on this token grid."""

    def check_model(self, model: Generator) -> None:  # noqa: B027
        """Raise if this verifier was made for another model."""

    def for_steps(self, steps: int) -> "Verifier":
        """Return the verifier to use on a chunk of this many steps."""
        return self

    @property
    def has_budget(self) -> bool:
        """Whether this is a step plan, whose counts of active tokens the host knows in advance."""
        return type(self).remaining is not Verifier.remaining

    @property
    def rejoins(self) -> bool:
        """Whether a token that has skipped a step may be active again in a later one."""
        return False

    def remaining(self, step: int, tokens: int) -> int | None:
        """Return how many of a video's `tokens` the step after `step` computes; None if only the device knows."""
        return None

    def commit(self, scores: Tensor, draft: Draft) -> ops.Commit:
        """Smooth the scores, commit the tokens at or below this step's threshold, and return those that stay active."""
        return ops.commit(scores, draft.active, self.threshold(draft.step), smooth=self.smooth, backend=draft.backend)

    def rescale(self, step: int) -> float:
        """Return the factor that keeps committed tokens' scores in proportion to the threshold at `step`."""
        now = self.threshold(step)
        before = self.threshold(max(step - 1, 1))
        return max(now, 0) / before if 0 < before < math.inf and math.isfinite(now) else 1.0


class Wrapper(Verifier):
    """A verifier that changes one thing about another."""

    def __init__(self, verifier: Verifier) -> None:
        if not isinstance(verifier, Verifier):
            raise TypeError(f"verifier must be an instance from specforce.verifiers; got {verifier!r}")
        if verifier.has_budget:
            raise ValueError(f"{type(self).__name__} takes only scores, and would lose the budget of {verifier!r}")
        self.verifier = verifier
        self.smooth = verifier.smooth
        self.full_first_chunk = verifier.full_first_chunk
        self.reads_hidden = verifier.reads_hidden
        self.reads_final = verifier.reads_final
        self.reads_frame = verifier.reads_frame

    def score(self, draft: Draft) -> Tensor:
        """Return the wrapped verifier's scores."""
        return checked_scores(self.verifier, draft)

    def threshold(self, step: int) -> float:
        """Return the wrapped verifier's threshold."""
        return self.verifier.threshold(step)

    def rescale(self, step: int) -> float:
        """Return the wrapped verifier's factor for committed tokens' scores."""
        return self.verifier.rescale(step)

    def check(self, batch: int, frames: int | None, grid: tuple[int, int], steps: int) -> None:
        """Raise if the wrapped verifier cannot serve this rollout."""
        self.verifier.check(batch, frames, grid, steps)

    def check_model(self, model: Generator) -> None:
        """Raise if the wrapped verifier was made for another model."""
        self.verifier.check_model(model)


@dataclass(frozen=True)
class OneThreshold(Verifier):
    """A verifier whose threshold is the same at every step."""

    epsilon: float = 0.24
    smooth: bool = True
    full_first_chunk: bool = True

    def __post_init__(self) -> None:
        check_threshold("epsilon", self.epsilon)

    def threshold(self, step: int) -> float:
        """Return `epsilon`, at every step."""
        return float(self.epsilon)


def checked_scores(verifier: Verifier, draft: Draft) -> Tensor:
    """Return the verifier's scores, checked and expanded to one for each token."""
    scores = verifier.score(draft)
    tokens = draft.active
    if isinstance(scores, Real):
        return torch.full_like(tokens, float(scores), dtype=torch.float32)
    expected = f"{type(verifier).__name__}.score must return a tensor [B, F, H/2, W/2], here {list(tokens.shape)}"
    if not isinstance(scores, Tensor):
        raise TypeError(f"{expected}; got {type(scores).__name__}")
    try:
        return scores.expand(tokens.shape)
    except RuntimeError:
        raise ValueError(f"{expected}; got {list(scores.shape)}") from None


def check_threshold(name: str, value: float) -> None:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if math.isnan(value):
        raise ValueError(f"{name} must be a number; got NaN")
