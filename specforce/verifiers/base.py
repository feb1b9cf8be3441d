"""What the speculative loop asks of a verifier."""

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
    """A chunk after one of its steps."""

    step: int  # from 1
    frame: int | None  # the chunk's first, counted among the generated ones. See `Verifier.reads_frame`
    latents: Tensor  # [B, C, F, H, W]; a committed token has the draft that was accepted
    previous: Tensor | None  # the same, a step earlier
    history: Tensor | None  # [B, C, 1, H, W], the last clean frame
    active: Tensor  # bool [B, F, H/2, W/2], the tokens that this step computed
    backend: str
    hidden: Tensor | None = None  # [B, F, H/2, W/2, width], each token's last hidden state, if the verifier reads it
    final: Tensor | None = None  # like latents, the last step's draft, if the verifier reads it
    first_scores: Tensor | None = None  # those of step 1, in a later step

    @property
    def patch(self) -> int:
        """The latents along a token's side. It stands for the 2 in these shapes."""
        return self.latents.shape[-1] // self.active.shape[-1]


class Verifier(ABC):
    """Subclass it with `score` and `threshold`. It must hold no state of a video."""

    reads_hidden: bool = False
    reads_final: bool = False  # then every step runs densely, and no time is saved
    reads_frame: bool = True  # if not, videos at different positions may share a draft, whose `frame` is then None
    smooth: bool = True
    full_first_chunk: bool = True  # a video's first chunk has no history and sets the scene

    @abstractmethod
    def score(self, draft: Draft) -> Tensor:
        """Float32 [B, F, H/2, W/2]; lower is closer to converged. Only active tokens' scores are used."""

    @abstractmethod
    def threshold(self, step: int) -> float:
        """The highest smoothed score that commits a token after `step`."""

    def check(self, batch: int, frames: int | None, grid: tuple[int, int], steps: int) -> None:  # noqa: B027
        """Raise if this verifier cannot serve a rollout that generates so many frames."""

    def check_model(self, model: Generator) -> None:  # noqa: B027
        """Raise if this verifier was made for another model."""

    def for_steps(self, steps: int) -> "Verifier":
        """The verifier for a chunk of so many steps."""
        return self

    @property
    def has_budget(self) -> bool:
        return type(self).remaining is not Verifier.remaining

    @property
    def rejoins(self) -> bool:
        """Whether a token that has left may be active again."""
        return False

    def remaining(self, step: int, tokens: int) -> int | None:
        """How many of a video's `tokens` the step after `step` computes, if that is known without reading it back."""
        return None

    def commit(self, scores: Tensor, draft: Draft) -> ops.Commit:
        return ops.commit(scores, draft.active, self.threshold(draft.step), smooth=self.smooth, backend=draft.backend)

    def rescale(self, step: int) -> float:
        """The factor that keeps committed tokens' scores in proportion to the threshold, as it changes at `step`."""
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
        return checked_scores(self.verifier, draft)

    def threshold(self, step: int) -> float:
        return self.verifier.threshold(step)

    def rescale(self, step: int) -> float:
        return self.verifier.rescale(step)

    def check(self, batch: int, frames: int | None, grid: tuple[int, int], steps: int) -> None:
        self.verifier.check(batch, frames, grid, steps)

    def check_model(self, model: Generator) -> None:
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
        return float(self.epsilon)


def checked_scores(verifier: Verifier, draft: Draft) -> Tensor:
    """The verifier's scores, with one for each token."""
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
