"""What the loop over chunks asks of a way to denoise one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .models.wan import Wan
from .request import Request
from .schedule import Schedule
from .video import Video

Noise = Callable[[int], Tensor]  # noise(k): the tokens [B, N, 4C] that make the input of step k + 1


class Denoised(NamedTuple):
    latents: Tensor  # float32 [B, C, F, H, W]
    depths: Tensor  # int64 [B, F, H/2, W/2]: how often the generator computed each token
    cheap_passes: float = 0  # of a predictor or a drafter, a video


class Method(ABC):
    """It holds no state of a video, so rollouts may share it: that goes into `video.memory[self]`."""

    def check(self, model: Wan, request: Request) -> None:  # noqa: B027
        """Raise if this method cannot serve the request."""

    def begin(self, video: Video, request: Request) -> None:  # noqa: B027
        """Called before a video's first prompt and chunk."""

    @abstractmethod
    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        """The video's current chunk. Another method may have stepped it before, as in an evaluation."""


def read_back(video: Video, step: int, draft: Tensor, *counts: Tensor) -> list[int]:
    """A step's one read from the device: the counts, and whether the draft is finite."""
    finite, *values = torch.cat([draft.isfinite().all()[None], *counts]).tolist()
    if not finite:
        raise FloatingPointError(
            f"the draft of frames {video.start} to {video.start + video.window.chunk - 1} holds NaN or infinity after "
            f"step {step}; check the prompt, the noise and the weights, and prefer bfloat16 to float16, which overflows"
        )
    return values
