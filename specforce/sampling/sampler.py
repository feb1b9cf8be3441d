"""A way to denoise a chunk, and the loop over a chunk's steps that the dense sampler and the baselines share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from ..engine import ActiveTokens, ChunkDraft, Generator, Noise, Request, Schedule, Step, StepOutput, Video, read_back
from ..utils.ranges import named_range


class Denoised(NamedTuple):
    """One denoised chunk, and what it cost."""

    latents: Tensor  # float32 [B, C, F, H, W]
    depths: Tensor  # int64 [B, F, H/2, W/2]: how often the generator computed each token
    cheap_passes: float = 0  # per video: the passes of a predictor or a drafter


class Sampler:
    """The loop over one chunk's denoising steps. By default the generator computes every token in each of them.

    A subclass says which tokens run (`select`), and what stands in for the generator (`forward`).
    """

    def __init__(self, video: Video, noise: Noise, steps: Iterable[Step]) -> None:
        self.video = video
        self.steps = steps
        self.chunk = ChunkDraft(video, noise)
        self.active = video.all_tokens

    def run(self) -> Denoised:
        """Run the steps until the last, or until no token is active, and return the chunk."""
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
        """Return the active tokens' flow and hidden state for this step."""
        return self.video.step(self.chunk.noisy, step.timestep, self.active)

    def select(self, step: Step, output: StepOutput) -> ActiveTokens:
        """Return the tokens that the next step computes. The others keep their drafts."""
        return self.active


class Method(ABC):
    """A way to denoise a chunk, such as Speculative Forcing or a baseline.

    Rollouts may share a method, so it must keep no state of a video itself. That goes into `video.memory[self]`.
    """

    serves_streams = False  # an `Engine` may use it: it keeps no `memory`, needs no `begin`, and reads no `video.start`
    needs_one_position: Any = False  # only those of an engine's streams that are at one frame may share its passes
    has_fixed_passes: Any = False  # its passes have the same sizes in every video, so a warm-up captures only those

    def check(self, model: Generator, request: Request) -> None:  # noqa: B027
        """Raise if this method cannot serve the request."""

    def begin(self, video: Video, request: Request) -> None:  # noqa: B027
        """Prepare for a video. This is called before its first prompt and chunk."""

    @abstractmethod
    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        """Denoise the video's current chunk. Another method may have stepped it before, as in an evaluation."""
