"""Converting between what users count (video frames, seconds, pixels) and latent units."""

import math
import re
import warnings
from typing import NamedTuple


class Units(NamedTuple):
    """A model's scale factors between latents and video."""

    pixels: int  # along a latent's side
    stride: int  # video frames in each latent frame after the first
    fps: int

    def video_frames(self, latent_frames: int) -> int:
        return max(0, self.stride * (latent_frames - 1) + 1)

    def latent_frames(self, length: str, chunk: int, lead: int = 0) -> int:
        """Return a length in latent frames. Video frames ("81") must make whole chunks; seconds ("5s") are rounded.

        Rounding gives a warning. The whole chunks start after `lead` latent frames.
        """
        frames = self._frames(length)
        chunks = self._chunks(frames, chunk, lead)
        nearest = lead + max(1, round(chunks)) * chunk
        if isinstance(frames, int) and self.video_frames(nearest) != frames:
            below, above = (self.video_frames(lead + (max(1, int(chunks)) + more) * chunk) for more in (0, 1))
            raise ValueError(f"video frames must make whole chunks, such as {below} or {above}; got {length}")
        if (fitting := self.video_frames(nearest)) != frames:
            warnings.warn(f"{length} is rounded to whole chunks: {fitting} frames", stacklevel=2)
        return nearest

    def switch_frame(self, time: str, chunk: int, lead: int = 0) -> int:
        """Return the latent frame of the first chunk that starts at or after `time`, with a warning if it is after."""
        frames = self._frames(time)
        start = lead + max(1, math.ceil(self._chunks(frames, chunk, lead))) * chunk
        if (moved := self.video_frames(start)) != frames:
            warnings.warn(f"the switch at {time} moves to a chunk's start, frame {moved}", stacklevel=2)
        return start

    def _chunks(self, video_frames: float, chunk: int, lead: int) -> float:
        return (video_frames + self.stride - 1 - self.stride * lead) / (self.stride * chunk)

    def _frames(self, length: str) -> int | float:
        if not (match := re.fullmatch(r"(\d{1,9})|(\d{1,9}\.?\d*|\.\d+)s", length.lower().replace(" ", ""))):
            raise ValueError(f"a length must be video frames or seconds, such as 81 or 5s; got {length!r}")
        return int(match[1]) if match[1] else float(match[2]) * self.fps

    def latent_size(self, pixels: tuple[int, int], patch: int = 2) -> tuple[int, int]:
        token = patch * self.pixels
        height, width = (max(1, round(side / token)) * token for side in pixels)
        if (height, width) != tuple(pixels):
            raise ValueError(f"height and width must be multiples of {token}, such as {height}x{width}; got {pixels}")
        return height // self.pixels, width // self.pixels


WAN = Units(pixels=8, stride=4, fps=16)
WAN_2_2 = Units(pixels=16, stride=4, fps=24)  # for the VAE with 48 channels
