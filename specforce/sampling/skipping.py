"""Speculative Forcing in a loop that we do not own: the caller's solver makes each step's input, and we answer it.

Only the active tokens run. A committed token gets the flow that keeps its draft, `(x - draft) / sigma`. Any solver then
sees a prediction that has stopped changing, whether it noises the draft again or follows the flow.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..engine import ChunkDraft, Generator, Request, Schedule, Step, StepOutput, Timestep, Video, on_device, packed
from ..ops.backends import NoBackward
from .refresh import ChunkRefresh
from .sampler import Method
from .speculative import SpeculativeForcing
from .verification import Verification

Sigma = float | tuple[float, ...]  # one for all tokens, or one for each frame of each video


def as_skipping(method: Method) -> SpeculativeForcing:
    """Return the method, or raise if it cannot work in a caller's loop."""
    assert isinstance(method, SpeculativeForcing)
    if method.verifier is not None and method.verifier.reads_final:
        raise ValueError(f"{method.verifier!r} reads the last step's draft, which a loop of your own has yet to make")
    return method


def check_skipping(method: SpeculativeForcing, model: Generator, request: Request) -> None:
    """Raise if the verifier or the refresh does not suit this model and its kernels."""
    if method.verifier is not None:
        method.verifier.check_model(model)
    if method.refresh is not None:
        method.refresh.check(model, request, schedules=[])


def check_steps(method: SpeculativeForcing, request: Request, steps: int) -> None:
    """Raise if the verifier does not suit chunks of so many steps."""
    if method.verifier is not None:
        method.verifier.check(request.layout.batch, request.new_frames, request.layout.grid, steps)
        method.verifier.for_steps(steps)


def start_skipping(method: SpeculativeForcing, video: Video, steps: int) -> "SkippingChunk | None":
    """Return the state of the video's current chunk; None if all its tokens take every step."""
    return SkippingChunk(method, video, steps) if method.verifies(video) else None


class CallersDraft(ChunkDraft):
    """The drafts of a chunk whose inputs the caller makes."""

    def take(self, x: Tensor, sigma: Tensor) -> None:
        """Accept a later step's input. The noise in it is whatever the drafts do not account for."""
        self.noisy = x
        self.latest_noise = torch.where(sigma > 0, self.draft + (x - self.draft) / sigma, 0)

    def renoised(self) -> Tensor:
        return self.noisy


class SkippingChunk:
    """The steps of one chunk, one call at a time. It scores, smooths and commits as `speculative_forcing` does."""

    def __init__(self, method: SpeculativeForcing, video: Video, steps: int) -> None:
        assert method.verifier is not None
        self.video = video
        self.steps = steps
        self.steps_done = 0
        self.active = video.all_tokens  # in the next step that runs
        self._refresh = ChunkRefresh(method.refresh, video) if method.refresh else None
        levels = [0] * steps  # each call brings its own
        self._verification = Verification(video, Schedule(levels, levels, levels), method.verifier)
        self._planned = {step.number: step for step in self._verification.steps}

    def step(self, x: Tensor, timestep: Timestep, sigma: Sigma) -> tuple[Tensor, StepOutput | None]:
        """Return the flow of all tokens x [B, N, 4C], and the output of the step's pass if it needed one."""
        number = self.steps_done + 1
        if self._refresh:
            self._refresh.refresh.check_step(number, self.steps, level_of(timestep))
        self.steps_done = number
        sigmas = self._of_tokens(sigma)
        if number == 1:
            self._chunk = CallersDraft(self.video, lambda _: x)
            self._flow = torch.zeros_like(x)
        else:
            self._chunk.take(x, sigmas)
            self._flow = torch.where(sigmas > 0, (x - self._chunk.draft) / sigmas, self._flow)
        if number not in self._planned or self.active.total == 0:
            return self._flow, None

        levels: dict[str, Any] = {"timestep": timestep, "sigma": sigmas.view(1, -1)}
        output = self._run(self._planned[number]._replace(**levels))
        ops.scatter_rows(output.flow.float(), output.index, packed(self._flow))
        return self._flow, output

    def _run(self, step: Step) -> StepOutput:
        chunk = self._chunk
        verification = self._verification
        if self._refresh:
            self._refresh.apply(chunk, self.active, step)
        output = self.video.step(chunk.noisy, step.timestep, self.active)
        chunk.update(output, self.active, step._replace(next_number=None, next_sigma=None))  # the caller noises it
        if not step.is_last:
            draft = verification.view(chunk, self.active, step, output)
            self.active = verification.smooth_and_commit(verification.score(draft), draft, step)
        return output

    def _of_tokens(self, sigma: Sigma) -> Tensor:
        """Return each token's sigma, float32 [B, N, 1]."""
        video = self.video
        frames = video.batch * video.window.chunk
        of_frames = on_device(
            sigma if isinstance(sigma, tuple) else [sigma] * frames, video.layout.device, torch.float32
        )
        return of_frames[:, None].expand(-1, video.layout.frame_tokens).reshape(video.batch, -1, 1)


def level_of(timestep: Timestep) -> float:
    """Return the timestep that stands for a call: that of its noisiest frame, as prefix frames have 0."""
    return max(timestep) if isinstance(timestep, tuple) else timestep


def by_frame(name: str, value: Any, batch: int, frames: int) -> Timestep:
    """Read a number, or a tensor [F] or [B, F] whose axes may be 1. Equal values come back as one number."""
    if isinstance(value, bool | str) or value is None:
        raise TypeError(f"{name} must be a number or a tensor; got {value!r}")
    values = torch.as_tensor(value, dtype=torch.float64, device="cpu")
    sizes = zip(reversed(values.shape), (frames, batch), strict=False)
    if values.ndim > 2 or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"{name} must be a number, [F={frames}] or [B={batch}, F={frames}]; got {list(values.shape)}")
    numbers = values.expand(batch, frames).flatten().tolist()
    if not all(0 <= number < math.inf for number in numbers):
        raise ValueError(f"{name} must be finite and at least 0; got {values.tolist()}")
    return numbers[0] if len(set(numbers)) == 1 else tuple(numbers)


def without_backward(flow: Tensor, subject: str, *sources: Tensor) -> Tensor:
    """Mark a result, so that a backward pass through it raises and does not give a wrong gradient."""
    needing = [x for x in sources if x.requires_grad]
    return NoBackward.apply(flow, subject, *needing) if needing and torch.is_grad_enabled() else flow
