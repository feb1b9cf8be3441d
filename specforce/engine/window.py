"""The frames that a chunk attends to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..ops.checks import check_int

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
        """Return how many frames a chunk that ends at frame `end` attends to. They are always the cache's first."""
        return end if self.size is None else min(end, self.size)

    def slots(self, frames: Tensor) -> Tensor:
        """Return each frame's fixed place in the cache: its own index in the sink, and after that round the ring."""
        if self.size is None:
            return frames
        return torch.where(frames < self.sink, frames, self.sink + (frames - self.sink) % (self.size - self.sink))


LONGLIVE = Window()
