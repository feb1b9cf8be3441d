"""The denoising steps of a chunk, and their noise levels."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

TRAINING_STEPS = 1000  # the timestep of pure noise, whose sigma is 1


class Step(NamedTuple):
    """One denoising step of a schedule."""

    number: int  # from 1
    timestep: float
    sigma: float
    next_number: int | None  # the number of the next step that runs
    next_sigma: float | None  # the sigma that noises the next step's input

    @property
    def is_last(self) -> bool:
        return self.next_number is None


@dataclass(frozen=True)
class Schedule:
    """A chunk's denoising steps. `timesteps`, `sigmas` and `noise_sigmas` each have one entry for each step.

    timesteps:          the timestep that the model is given
    sigmas:             the sigma in `draft = x - sigma * flow`
    noise_sigmas:       the sigma that noises the step's input; the first is unused, as step 1 starts from pure noise
    first_chunk:        another schedule for a video's first chunk
    context_timestep:   the timestep that the model is given in the clean pass of generated frames
    first_after_given:  apply `first_chunk` to the first generated chunk, even if prefix frames come before it
    """

    timesteps: Sequence[float]
    sigmas: Sequence[float]
    noise_sigmas: Sequence[float]
    first_chunk: "Schedule | None" = None
    context_timestep: float = 0
    first_after_given: bool = False

    def __post_init__(self) -> None:
        for name, most in (("timesteps", math.inf), ("sigmas", 1), ("noise_sigmas", 1)):
            column = tuple(float(value) for value in getattr(self, name))
            object.__setattr__(self, name, column)
            if not column or len(column) != len(self.timesteps):
                expected = len(self.timesteps) or "at least one"
                raise ValueError(f"schedule {name} must have an entry a step ({expected}); got {len(column)}")
            if not all(math.isfinite(value) and 0 <= value <= most for value in column):
                raise ValueError(f"schedule {name} must be finite and in [0, {most}]; got {list(column)}")
        if not 0 <= self.context_timestep < math.inf:
            raise ValueError(f"context_timestep must be finite and at least 0; got {self.context_timestep}")
        first = self.first_chunk
        if first is not None and (not isinstance(first, Schedule) or first.first_chunk is not None):
            raise TypeError(f"first_chunk must be a Schedule without a first_chunk of its own; got {first!r}")

    def for_chunk(self, start: int, prefix_frames: int) -> "Schedule":
        """Return the schedule of the chunk that starts at frame `start`, in a video with this many prefix frames."""
        is_first = start == (prefix_frames if self.first_after_given else 0)
        return self.first_chunk if is_first and self.first_chunk else self

    def __iter__(self) -> Iterator[Step]:
        return iter(self.only(range(1, len(self.timesteps) + 1)))

    def only(self, numbers: Iterable[int]) -> list[Step]:
        """Return only these steps, counted from 1. Each one's draft is noised straight to the level of the next."""
        steps = []
        for number, following in itertools.pairwise([*numbers, 0]):
            next_sigma = self.noise_sigmas[following - 1] if following else None
            k = number - 1
            steps.append(Step(number, self.timesteps[k], self.sigmas[k], following or None, next_sigma))
        return steps

    @classmethod
    def shifted(
        cls, levels: Sequence[float] = (1, 0.75, 0.5, 0.25), shift: float = 5, first_chunk: "Schedule | None" = None
    ) -> "Schedule":
        """Return Wan's schedule, with one step for each of `levels`.

        A level u has `sigma = shift * u / (1 + (shift - 1) * u)`, and the timestep 1000 * sigma.
        """
        if not shift > 0 or not all(0 < u <= 1 for u in levels):
            raise ValueError(f"levels must be in (0, 1] and shift positive; got {list(levels)} and {shift}")
        sigmas = [min(1.0, shift * u / (1 + (shift - 1) * u)) for u in levels]
        return cls([TRAINING_STEPS * sigma for sigma in sigmas], sigmas, sigmas, first_chunk)

    @property
    def later_steps(self) -> int:
        """The number of steps in each chunk after the first, which are those that a step plan counts."""
        return len(self.timesteps)

    @property
    def steps(self) -> int:
        """The most steps that any chunk takes."""
        return max(len(self.timesteps), self.first_chunk.steps if self.first_chunk else 0)


FOUR_STEPS = Schedule.shifted()
