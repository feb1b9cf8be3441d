"""The base of methods that follow a step pattern such as "FxxF", and the generator's stages that they run."""

from abc import abstractmethod
from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar, NamedTuple, cast

import torch
from torch import Tensor

from .. import ops
from ..engine import Generator, Noise, Request, Schedule, StepOutput, Video, packed
from ..engine.schedule import Step as ScheduleStep
from ..models.network import Network
from ..models.wan.network import Wan
from ..sampling.sampler import Denoised, Method, Sampler
from .catalogue import Parsers, boolean

MEANINGS = {"F": "a full pass", "x": "the method decides", "R": "reuse", "P": "the predictor", "-": "left out"}
PATTERN_OPTIONS: Parsers = {"schedule": str, "full_first_chunk": boolean}  # for a catalogue entry
State = SimpleNamespace  # a method's own state, new in every chunk


class Step(NamedTuple):
    k: int  # from 0
    letter: str
    x: Tensor  # tokens [B, N, 4C]
    timestep: float
    sigma: float


@dataclass(frozen=True, eq=False, kw_only=True)
class StepPatternMethod(Method):
    """A method that treats each step according to its letter in a pattern such as "FxxF".

    schedule:          one letter per step, starting with F. `MEANINGS` explains the letters
    full_first_chunk:  a video's first chunk takes every step in full, whatever the schedule
    """

    LETTERS: ClassVar[str] = "Fx-"
    SHAREABLE: ClassVar[bool] = True  # the ranks of a process group can share its passes
    NEEDS_WAN: ClassVar[bool] = True  # it runs single stages of Wan's network
    # It runs only the embedding and the head, which every supported network has.
    OUTER_STAGES_ONLY: ClassVar[bool] = False
    FOLLOWS_FLOW: ClassVar[bool] = False  # it follows the flow to the next noise level, with no fresh noise
    SELECTS_TOKENS: ClassVar[bool] = False  # some of its passes are on a part of the chunk
    schedule: str = "FxxF"
    full_first_chunk: bool = True

    def __post_init__(self) -> None:
        spelt = {letter.lower(): letter for letter in self.LETTERS}
        letters = self.schedule.strip().lower() if isinstance(self.schedule, str) else ""
        if not letters.startswith("f") or set(letters) - set(spelt):
            forms = ", ".join(f"{letter} ({MEANINGS[letter]})" for letter in self.LETTERS)
            rule = f"one letter per step, starting with F, from {forms}; such as F{self.LETTERS[1] * 2}F"
            raise ValueError(f"the schedule of {type(self).__name__} must be {rule}. Got {self.schedule!r}")
        object.__setattr__(self, "schedule", "".join(spelt[letter] for letter in letters))

    def check(self, model: Generator, request: Request) -> None:
        """Raise if the pattern does not fit the schedule, or the method does not fit the model or the ranks."""
        schedules = [request.config.schedule]
        if not self.full_first_chunk and request.config.schedule.first_chunk:
            schedules.append(request.config.schedule.first_chunk)
        for steps in schedules:
            if len(self.letters(len(steps.timesteps))) != len(steps.timesteps):
                raise ValueError(
                    f"schedule must have {len(steps.timesteps)} letters, one per step; got {self.schedule!r}"
                )
        if self.NEEDS_WAN and not isinstance(model, Network if self.OUTER_STAGES_ONLY else Wan):
            raise ValueError(f"{type(self).__name__} works on the parts of a Wan model; got {type(model).__name__}")
        if request.config.ranks > 1 and not self.SHAREABLE:
            raise ValueError(f"{type(self).__name__} works inside the blocks, so ranks cannot share it; got a group")

    @property
    def has_fixed_passes(self) -> bool:
        """Whether the shapes of the method's passes are known in advance."""
        return not self.SELECTS_TOKENS

    def letters(self, steps: int) -> str:
        """Return the pattern for a schedule of `steps` steps."""
        return self.schedule

    def is_first(self, video: Video) -> bool:
        """Return whether the video is at a first chunk that takes every step in full."""
        return self.full_first_chunk and video.is_first_chunk

    @abstractmethod
    def flow(self, video: Video, step: Step, state: State) -> tuple[Tensor, Tensor | bool]:
        """Return the flow, shaped like `step.x`, and the tokens that the generator computed: all, none, or a mask."""

    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        """Denoise one chunk, calling `flow` for each step that the pattern does not leave out."""
        steps = len(schedule.timesteps)
        letters = "F" * steps if self.is_first(video) else self.letters(steps)
        sampler = _PatternSampler(self, letters, video, noise, schedule)
        return Denoised(sampler.run().latents, sampler.computed, letters.count("P"))


class _PatternSampler(Sampler):
    """A sampler in which every token gets a flow in each step that is kept, from the generator or from the method."""

    def __init__(self, method: StepPatternMethod, letters: str, video: Video, noise: Noise, schedule: Schedule) -> None:
        super().__init__(video, noise, schedule.only(k for k, letter in enumerate(letters, 1) if letter != "-"))
        self.chunk.euler |= method.FOLLOWS_FLOW
        self.method = method
        self.letters = letters
        self.state = State()
        self.computed = torch.zeros_like(self.chunk.depths)

    def forward(self, step: ScheduleStep) -> StepOutput:
        k = step.number - 1
        own = Step(k, self.letters[k], self.chunk.noisy, step.timestep, step.sigma)
        flow, computed = self.method.flow(self.video, own, self.state)
        self.computed += computed
        rows = flow.flatten(0, 1)[None]
        return StepOutput(rows, rows[..., :0], self.active.index)


def network_of(video: Video) -> Network:
    """Return the video's model as a `Network`, for a method that sets `NEEDS_WAN`."""
    return cast(Network, video.model)


def full_pass(video: Video, step: Step) -> tuple[Tensor, Tensor]:
    """Run all tokens, and return the float32 flow and the last block's hidden states. The caller owns both."""
    flow, hidden, _ = video.step(step.x, step.timestep, video.all_tokens)
    return flow.view_as(step.x).to(step.x.dtype, copy=True), hidden.view(*step.x.shape[:2], -1).clone()


def embed(video: Video, step: Step) -> Tensor:
    """Return the first block's input. The chunk must already have had a step."""
    tokens = video.runner.model_input([video.segment._replace(tokens=packed(step.x))])
    return network_of(video).embed(tokens.view(*step.x.shape[:2], -1)).x


def indicator(video: Video, step: Step, h: Tensor) -> Tensor:
    """Return the first block's modulated input, whose change TeaCache uses to estimate the output's."""
    shift, scale = video.modulation(step.timestep)[:, :2].unbind(1)
    return _modulated(video, h, shift, scale)


def head(video: Video, step: Step, g: Tensor) -> Tensor:
    """Return the flow that the model's head computes from the last block's hidden states `g`."""
    shift, scale = video.modulation(step.timestep)[:, -2:].unbind(1)
    return network_of(video).patch_out(_modulated(video, g, shift, scale)).float()


def _modulated(video: Video, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    x = x.to(video.model.dtype)
    eps = video.model.config.eps
    frames = video.segment.entry_of_row
    entries = None if frames is None else frames.view(x.shape[:2])
    _, normed = ops.residual_norm(x, None, None, scale, shift, segments=entries, eps=eps, backend=video.kernels.backend)
    return normed
