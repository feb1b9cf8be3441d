"""A way to denoise a chunk, and the loop over a chunk's steps that the dense sampler and the baselines share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from ..engine import ActiveTokens, ChunkDraft, Generator, Noise, Request, Schedule, Step, StepOutput, Video, read_back
from ..utils.ranges import named_range


class Denoised(NamedTuple):
    latents: Tensor  # float32 [B, C, F, H, W]
    depths: Tensor  # int64 [B, F, H/2, W/2]: how often the generator computed each token
    cheap_passes: float = 0  # of a predictor or a drafter, a video


class Sampler:
    """The steps of one chunk. As it stands, the generator computes every token in each of them.

    A subclass says which tokens run (`select`), and what stands in for the generator (`forward`).
    """

    def __init__(self, video: Video, noise: Noise, steps: Iterable[Step]) -> None:
        self.video = video
        self.steps = steps
        self.chunk = ChunkDraft(video, noise)
        self.active = video.all_tokens

    def run(self) -> Denoised:
        for step in self.steps:
            with named_range(f"step {step.number}", self.video.model.device):
                output = self.forward(step)
                self.chunk.update(output, self.active, step)
                if step.is_last:
                    read_back(self.video, step.number, self.chunk.draft)
                else:
                    self.active = self.select(step, output)
            if self.active.total == 0:
                break
        return Denoised(self.chunk.latents(), self.chunk.depths)

    def forward(self, step: Step) -> StepOutput:
        """The active tokens' flow."""
        return self.video.step(self.chunk.noisy, step.timestep, self.active)

    def select(self, step: Step, output: StepOutput) -> ActiveTokens:
        """The tokens of the next step. The others keep their drafts."""
        return self.active


class Method(ABC):
    """It holds no state of a video, so rollouts may share it: that goes into `video.memory[self]`."""

    serves_streams = False  # an `Engine` may use it: it keeps no `memory`, needs no `begin`, and reads no `video.start`
    needs_one_position: Any = False  # only those of an engine's streams that are at one frame may share its passes
    has_fixed_passes: Any = False  # they have the same sizes in every video, so a warm-up captures only those

    def check(self, model: Generator, request: Request) -> None:  # noqa: B027
        """Raise if this method cannot serve the request."""

    def begin(self, video: Video, request: Request) -> None:  # noqa: B027
        """Called before a video's first prompt and chunk."""

    @abstractmethod
    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        """The video's current chunk. Another method may have stepped it before, as in an evaluation."""
