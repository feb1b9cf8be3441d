"""How a video is run: its window, its steps, and `EngineConfig`, where a new keyword of the entry points is added."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from ..ops.checks import check_int, check_type
from .context import ContextPolicy

MAX_FRAMES = (1 << 31) - 1


@dataclass(frozen=True)
class Window:
    """The attention window, in latent frames. The defaults are LongLive's.

    chunk:     frames that are denoised together
    sink:      the video's first frames, which stay in the window
    size:      all frames in the window, sink and chunk included; None keeps every frame
    relative:  count positions from the window's start, so the sink sits right before the oldest frame (endless video)
    """

    chunk: int = 3
    sink: int = 3
    size: int | None = 12
    relative: bool = False

    def __post_init__(self) -> None:
        check_int("window chunk", self.chunk, 1)
        check_int("window sink", self.sink, 0)
        if self.size is None:
            if self.relative:
                raise ValueError("a relative window needs a size; got size=None")
        elif check_int("window size", self.size) < self.sink + self.chunk:
            least = f"sink + chunk = {self.sink} + {self.chunk} = {self.sink + self.chunk}"
            raise ValueError(f"window size must be at least {least} to have room for a chunk; got size={self.size}")
        if (largest := max(self.chunk, self.sink, self.size or 0)) > MAX_FRAMES:
            raise ValueError(f"a window's chunk, sink and size must be at most {MAX_FRAMES} frames; got {largest}")

    def live(self, end: int) -> int:
        """How many frames a chunk that ends at frame `end` sees. They are always the cache's first."""
        return end if self.size is None else min(end, self.size)

    def slots(self, frames: Tensor) -> Tensor:
        """Each frame's fixed place: its own in the sink, then round the ring."""
        if self.size is None:
            return frames
        return torch.where(frames < self.sink, frames, self.sink + (frames - self.sink) % (self.size - self.sink))


LONGLIVE = Window()


class Step(NamedTuple):
    number: int  # from 1
    timestep: float
    sigma: float
    next_number: int | None  # of the next step that runs
    next_sigma: float | None  # that noises its input

    @property
    def is_last(self) -> bool:
        return self.next_number is None


@dataclass(frozen=True)
class Schedule:
    """A chunk's denoising steps, with one entry a step in each column.

    timesteps:     what the model is told
    sigmas:        the sigma in `draft = x - sigma * flow`
    noise_sigmas:  the sigma that noises the step's input; the first is unused, as step 1 starts from pure noise
    first_chunk:   another schedule for a video's first chunk
    context_timestep:  what the model is told in the clean pass of generated frames
    first_after_given:  the first generated chunk takes `first_chunk` even if given frames head the video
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

    def for_chunk(self, start: int, given: int) -> "Schedule":
        """The schedule of the chunk that starts at this frame, in a video that `given` frames head."""
        is_first = start == (given if self.first_after_given else 0)
        return self.first_chunk if is_first and self.first_chunk else self

    def __iter__(self) -> Iterator[Step]:
        return iter(self.only(range(1, len(self.timesteps) + 1)))

    def only(self, numbers: Iterable[int]) -> list[Step]:
        """These steps, counted from 1. Each one's draft is noised straight to the level of the next."""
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
        """Wan's schedule: `sigma = shift * u / (1 + (shift - 1) * u)` for each level u, and timestep 1000 * sigma."""
        if not shift > 0 or not all(0 < u <= 1 for u in levels):
            raise ValueError(f"levels must be in (0, 1] and shift positive; got {list(levels)} and {shift}")
        sigmas = [min(1.0, shift * u / (1 + (shift - 1) * u)) for u in levels]
        return cls([1000 * sigma for sigma in sigmas], sigmas, sigmas, first_chunk)

    @property
    def steps(self) -> int:
        """The most steps that any chunk takes."""
        return max(len(self.timesteps), self.first_chunk.steps if self.first_chunk else 0)


FOUR_STEPS = Schedule.shifted()


@dataclass(frozen=True)
class EngineConfig:
    """window:      which frames a chunk sees
    schedule:    the denoising steps
    keep_sink:   at a prompt switch, keep the video's first frames as the sink; else the window's oldest become it
    clean_pass:  False keeps each token's last step's keys as history, which is faster and changes the result
    merge:       run each clean pass together with the next chunk's first step; the result is the same
    backend:     "auto", "triton" or "torch"
    attention:   of self-attention: "auto", "triton", "hopper", "int8", "cudnn", "torch", or a registered name
    context:     policies from `specforce.context`, which shorten what each head reads and change the result
    graphs:      replay passes as CUDA graphs; by default wherever that is safe. See `warm_up`
    group:       a torch.distributed process group whose ranks all make this call, and all get the result
    """

    window: Window = LONGLIVE
    schedule: Schedule = FOUR_STEPS
    keep_sink: bool = True
    clean_pass: bool = True
    merge: bool = True
    backend: str = "auto"
    attention: str = "auto"
    context: tuple[ContextPolicy, ...] = ()
    graphs: bool | None = None
    group: Any = None

    def __post_init__(self) -> None:
        check_type("window", self.window, Window, "a specforce.Window")
        check_type("schedule", self.schedule, Schedule, "a specforce.Schedule")
        check_type("graphs", self.graphs, bool | None, "True, False or None")
        policies = self.context if isinstance(self.context, list | tuple) else [self.context] * bool(self.context)
        for policy in policies:
            check_type("context", policy, ContextPolicy, "a policy from specforce.context, or a list of them")
            object.__setattr__(self, "window", policy.window(self.window))
        object.__setattr__(self, "context", tuple(policies))
        if self.group is not None:
            expected = "a torch.distributed process group with this rank in it"
            check_type("group", self.group, torch.distributed.ProcessGroup, expected)

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else self.group.size()


class EngineOptions(TypedDict, total=False):
    """The fields of `EngineConfig`, as keywords."""

    window: Window
    schedule: Schedule
    keep_sink: bool
    clean_pass: bool
    merge: bool
    backend: str
    attention: str
    context: ContextPolicy | Sequence[ContextPolicy] | None
    graphs: bool | None
    group: Any


class VideoOptions(EngineOptions, total=False):
    """With the keywords that say which videos to make."""

    frames: int | None
    size: Sequence[int] | None
    seed: int | Sequence[int]
    noise: Tensor | None
    initial_latents: Tensor | None
    conditioning: Any  # a `Conditioning`
