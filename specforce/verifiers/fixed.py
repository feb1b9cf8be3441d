"""Costs that are known in advance: given depths, and step plans under any verifier's scores."""

import copy
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import ops
from ..engine import TRAINING_STEPS
from ..ops.checks import check_int, check_shape
from .ablations import ChunkWise
from .base import Draft, Verifier, Wrapper, check_threshold


class FixedDepths(Verifier):
    """Commit every token at a given step, in the first chunk too.

    depths:  an int, or integers [B, F, H/2, W/2] for the generated frames, on any device; each in 1..steps
    """

    smooth = False
    full_first_chunk = False

    def __init__(self, depths: int | Tensor) -> None:
        if isinstance(depths, Tensor):
            check_shape({}, "B F H/2 W/2", depths=depths)
            if depths.is_floating_point() or depths.is_complex() or depths.dtype == torch.bool or not depths.numel():
                raise ValueError(f"depths must hold integers; got {depths.dtype} {list(depths.shape)}")
            self.depths: int | Tensor = depths.to(torch.int64, copy=True)
            self._least = int(self.depths.min())
            self._most = int(self.depths.max())
        else:
            self.depths = self._least = self._most = check_int("depths", depths)
        if self._least < 1:
            raise ValueError(f"depths must be in 1..K, for a schedule of K steps; got {self._least}")
        self.reads_frame = isinstance(depths, Tensor)
        self._copies: dict[torch.device, Tensor] = {}

    def check(self, batch: int, frames: int | None, grid: tuple[int, int], steps: int) -> None:
        """Raise unless the depths fit the schedule's steps and the rollout's shape."""
        if self._most > steps:
            raise ValueError(f"depths must be in 1..{steps}, the schedule's steps; got {self._most}")
        if isinstance(self.depths, Tensor):
            if frames is None:
                raise ValueError(f"FixedDepths' depths cover {self.depths.shape[1]} frames, so frames must be given")
            check_shape({"B": batch, "F": frames, "H/2": grid[0], "W/2": grid[1]}, "B F H/2 W/2", depths=self.depths)

    def score(self, draft: Draft) -> Tensor:
        """Return each token's depth as its score."""
        if isinstance(self.depths, int):
            return torch.full_like(draft.active, self.depths, dtype=torch.float32)
        assert draft.frame is not None
        device = draft.active.device
        if device not in self._copies:  # a copy from the host at every step would make it wait for the pass
            self._copies[device] = self.depths.to(device, torch.float32)
        return self._copies[device].narrow(1, draft.frame, draft.active.shape[1])

    def threshold(self, step: int) -> float:
        """Return the step's number, so that a token commits once it has reached its depth."""
        return step


def _check_mean_steps(mean: float, steps: int) -> None:
    check_threshold("mean steps", mean)
    if not 1 <= mean <= steps:
        raise ValueError(f"mean steps must be in [1, {steps}]; got {mean}")


def rising_shares(mean: float, steps: int) -> list[float]:
    """Return the share of each step after the first, such that `mean = 1 + sum(shares)`.

    The last step gets twice the share of each middle one: 1:1:2 of four steps. Once it has every token, the middle
    steps get the rest.
    """
    _check_mean_steps(mean, steps)
    later = mean - 1
    middle_steps = steps - 2
    if middle_steps < 1:
        return [later] * (steps - 1)
    last = min(2 * later / steps, 1)
    return [*[(later - last) / middle_steps] * middle_steps, last]


def geometric_shares(mean: float, steps: int) -> list[float]:
    """Return the share p, p^2, ... of each step after the first, such that `mean = 1 + p + p^2 + ...`."""
    _check_mean_steps(mean, steps)
    low = 0.0
    high = 1.0
    for _ in range(50):
        p = (low + high) / 2
        if sum(p**k for k in range(steps)) < mean:
            low = p
        else:
            high = p
    return [low**k for k in range(1, steps)]


class FixedBudget(Wrapper):
    """A step plan: each step computes the worst-scoring share of a chunk's tokens, whatever their scores are.

    verifier:  gives the scores, the smoothing and the rule for a video's first chunk. If it is a step plan itself, its
               own verifier is used
    keep:      for each step after the first, the share in [0, 1] of each video's tokens that it computes

    `keep` is shares, as the flag `--budget` is. A method spec's `budget=` is mean steps instead: see `for_mean_steps`.

    Where the share falls, tokens leave by their latest scores. Where it rises, others join by their scores after the
    first step. A step whose share is 0 runs no pass. Mean steps are `1 + sum(keep)`. The host knows every count, so a
    chunk reads back only whether it is finite.
    """

    def __init__(self, verifier: Verifier, keep: Sequence[float] = (0.4, 0.2, 0.1)) -> None:
        super().__init__(verifier.verifier if isinstance(verifier, FixedBudget) else verifier)
        if isinstance(verifier, ChunkWise):
            raise ValueError(f"a budget chooses single tokens, which {verifier!r} scores all alike; use a threshold")
        self.keep = tuple(keep)
        self.mean_steps: float | None = None  # if it is set, the shares follow each chunk's schedule
        for share in self.keep:
            check_threshold("each share of keep", share)
        if not all(0 <= share <= 1 for share in self.keep):
            raise ValueError(f"keep must be shares in [0, 1], such as (0.4, 0.2, 0.1); got {self.keep}")
        if self.rejoins and self.reads_final:
            raise ValueError(f"{verifier!r} chooses among the dense drafts, so keep must never rise; got {self.keep}")

    @property
    def rejoins(self) -> bool:
        """Whether `keep` ever rises, so that tokens which have skipped a step are active again."""
        return any(later > earlier for earlier, later in itertools.pairwise(self.keep))

    @classmethod
    def for_mean_steps(cls, verifier: Verifier, mean_steps: float, steps: int = 4) -> "FixedBudget":
        """Return the step plan with these mean steps in which the same share of active tokens survives each step.

        A method spec's `budget=` makes this plan. It adapts to any schedule, and its `keep` shows the shares for a
        schedule of `steps`.
        """
        budget = cls(verifier, geometric_shares(mean_steps, steps))
        budget.mean_steps = mean_steps
        return budget

    def for_steps(self, steps: int) -> "FixedBudget":
        """Return the step plan for a chunk of this many steps. Only one made from mean steps changes."""
        if self.mean_steps is None or steps == len(self.keep) + 1:
            return self
        budget = copy.copy(self)
        budget.keep = tuple(geometric_shares(self.mean_steps, steps))
        return budget

    def __repr__(self) -> str:
        return f"FixedBudget({self.verifier!r}, keep={self.keep})"

    def check(self, batch: int, frames: int | None, grid: tuple[int, int], steps: int) -> None:
        """Raise unless `keep` has a share for each step after the first, and the verifier suits the rollout."""
        if self.mean_steps is None and len(self.keep) != steps - 1:
            raise ValueError(f"keep must have {steps - 1} shares for a schedule of {steps} steps; got {self.keep}")
        self.verifier.check(batch, frames, grid, steps)

    def remaining(self, step: int, tokens: int) -> int:
        """Return how many of a video's `tokens` the step after `step` computes."""
        return round(self.keep[step - 1] * tokens)

    def commit(self, scores: Tensor, draft: Draft) -> ops.Commit:
        """Keep as many of the worst-scoring tokens as the next step that runs computes, and return them."""
        active = draft.active
        tokens = active[0].numel()
        last = draft.step  # before the next step that runs
        while not self.remaining(last, tokens):
            last += 1
        count = self.remaining(last, tokens)
        if draft.first_scores is not None and count > self.remaining(last - 1, tokens):
            scores = draft.first_scores
            active = active if last == draft.step else torch.zeros_like(active)
        return ops.commit_top_k(scores, active, count, smooth=self.smooth, backend=draft.backend)


class RisingPlan(FixedBudget):
    """The step plan that `mean_steps` always stands for: the last step computes twice the share of each middle one.

    It follows each chunk's schedule. Its `keep` shows the shares for a schedule of `steps`, by default four.
    """

    def __init__(self, verifier: Verifier, mean_steps: float, steps: int | None = None) -> None:
        check_threshold("mean steps", mean_steps)
        if getattr(verifier, "reads_final", False):
            cure = "use FixedBudget.for_mean_steps, or its option budget="
            raise ValueError(f"{verifier!r} chooses among the dense drafts, so no token can rejoin: {cure}")
        if steps is None:
            steps = math.ceil(mean_steps) if 4 < mean_steps <= TRAINING_STEPS else 4
        super().__init__(verifier, rising_shares(mean_steps, steps))
        self.mean_steps: float = mean_steps

    def for_steps(self, steps: int) -> "RisingPlan":
        """Return the step plan with the same mean steps for a chunk of this many steps."""
        return RisingPlan(self, self.mean_steps, steps)


class SafePlan(FixedBudget):
    """A step plan that computes a quarter of the tokens in each middle step, and all of them in the last.

    It adapts to any schedule. Of four steps, that makes 2.5 mean steps.
    """

    def __init__(self, verifier: Verifier, steps: int = 4) -> None:
        shares = [0.25] * (steps - 1)  # of the tokens, in each step after the first
        if shares:
            shares[-1] = 1
        super().__init__(verifier, shares)

    def for_steps(self, steps: int) -> "SafePlan":
        """Return this step plan for a chunk of this many steps."""
        return SafePlan(self, steps)

    def check(self, batch: int, frames: int | None, grid: tuple[int, int], steps: int) -> None:
        """Raise unless the verifier suits the rollout. The step plan itself fits any schedule."""
        self.verifier.check(batch, frames, grid, steps)
