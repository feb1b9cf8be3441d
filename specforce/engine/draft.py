"""The sampler's state within one chunk. It is float32, whatever the model's dtype."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import ops
from .config import Step
from .segments import ActiveTokens, StepOutput, packed, to_latents
from .video import Video

Noise = Callable[[int], Tensor]  # noise(k): the tokens [B, N, 4C] that make the input of step k + 1


class ChunkDraft:
    """Every token's latest estimate of its clean value, and its input for the next step."""

    def __init__(self, video: Video, noise: Noise) -> None:
        self.video = video
        self.euler = video.layout.traits.euler  # follow the flow to the next noise level, with no fresh noise
        self.noise = noise
        self.noisy = noise(0)
        self.latest_noise = self.noisy  # from which the next step's input is made
        self._noise_sigma = 1.0
        self.draft = torch.empty_like(self.noisy)
        self.depths = torch.zeros_like(video.all_tokens.mask, dtype=torch.int64)

    def update(self, output: StepOutput, active: ActiveTokens, step: Step) -> None:
        """Form the active tokens' drafts from their flow. Unless the step is the last, form their next input."""
        self.depths += active.mask
        noise = None
        if step.next_number and step.next_sigma is not None and not self.euler:
            self.latest_noise = self.noise(step.next_number - 1)
            self._noise_sigma = step.next_sigma
            noise = packed(self.latest_noise)
        rows = packed(self.noisy), packed(self.draft), output.flow, output.index
        backend = self.video.kernels.backend
        ops.draft_update(*rows, step.sigma, noise=noise, next_sigma=step.next_sigma, euler=self.euler, backend=backend)

    def renoised(self) -> Tensor:
        """The next step's input as it would be for every token, the committed ones included."""
        return torch.lerp(self.draft, self.latest_noise, self._noise_sigma)

    def latents(self) -> Tensor:
        """A copy of the draft, [B, C, F, H, W]."""
        return to_latents(self.draft, self.video.grid, self.video.layout.traits.patch)


def read_back(video: Video, step: int, draft: Tensor, *counts: Tensor) -> list[int]:
    """A step's one read from the device: the counts, and whether each video's draft is finite."""
    values = torch.cat([draft.isfinite().reshape(video.batch, -1).all(1), *counts]).tolist()
    for track, is_finite in zip(video.tracks, values, strict=False):
        if is_finite or track.failure is not None:
            continue
        frames = video.layout.chunk_frames(track.start)
        error = FloatingPointError(
            f"the draft of frames {frames[0]} to {frames[-1]} holds NaN or infinity after step {step}; "
            "check the prompt, the noise and the weights, and prefer bfloat16 to float16, which overflows"
        )
        if not video.drops_failed:
            raise error
        track.failure = error
    return values[video.batch :]
