"""What the loop over chunks asks of a way to denoise one."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from .engine.draft import Noise
from .engine.request import Request
from .engine.schedule import Schedule
from .engine.video import Video
from .models.base import Generator


class Denoised(NamedTuple):
    latents: Tensor  # float32 [B, C, F, H, W]
    depths: Tensor  # int64 [B, F, H/2, W/2]: how often the generator computed each token
    cheap_passes: float = 0  # of a predictor or a drafter, a video


class Method(ABC):
    """It holds no state of a video, so rollouts may share it: that goes into `video.memory[self]`."""

    @property
    def serves_streams(self) -> bool:
        """Whether an `Engine` may use it. It then keeps no `memory`, needs no `begin`, and reads no `video.start`."""
        return False

    @property
    def needs_one_position(self) -> bool:
        """Whether only those of an engine's streams that are at the same frame may share its passes."""
        return False

    def check(self, model: Generator, request: Request) -> None:  # noqa: B027
        """Raise if this method cannot serve the request."""

    def begin(self, video: Video, request: Request) -> None:  # noqa: B027
        """Called before a video's first prompt and chunk."""

    @abstractmethod
    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        """The video's current chunk. Another method may have stepped it before, as in an evaluation."""
