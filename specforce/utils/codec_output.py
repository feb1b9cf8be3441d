"""Calling any codec's `decode`, checking what it returns, and bringing the frames to the host."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .ranges import named_range

WAN_STRIDE = 4


class PendingFrames:
    """Frames on their way to the host. Whether the pixels were finite travels with them, so one wait serves both."""

    def __init__(self, frames: Tensor, finite: Tensor, latents: Tensor, origin: str) -> None:
        self._origin = origin
        self._latents = latents  # held until the wait, or the allocator could give their memory to another stream
        self._frames = frames.to("cpu", non_blocking=True)
        self._finite = finite.to("cpu", non_blocking=True)
        gpus = {x.device for x in (frames, latents) if x.is_cuda}
        self._copies = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def are_finite(self) -> bool:
        """Wait for the frames, and return whether the pixels were finite."""
        for copy in self._copies:
            copy.synchronize()
        return bool(self._finite.all())

    def wait(self) -> Tensor:
        """Wait for the frames, and return them as uint8 [B, T, H, W, 3] on the CPU. Raise if they were not finite."""
        if not self.are_finite():
            cause = "finite latents" if self._latents.isfinite().all() else "latents that were not finite either"
            raise FloatingPointError(f"{self._origin} must return finite pixels; got NaN or infinity from {cause}")
        return self._frames.clone() if self._copies else self._frames  # out of pinned memory


@dataclass(frozen=True)
class DecodedSoFar:
    """A codec's progress through one video.

    A codec chooses its own picture size and its own number of frames for a latent frame, as a preview or an upscaler
    does. It must keep to both throughout the video, whose first latent frame gives one frame.
    """

    state: Any = None  # the codec's own
    latent_frames: int = 0
    stride: int | None = None  # frames for each latent frame after the first, once one has been decoded
    size: tuple[int, ...] | None = None

    def advance(self, codec: Any, latents: Tensor) -> tuple[Tensor, "DecodedSoFar"]:
        """Decode the next chunk. Return its pixels, whose shape is checked, and the progress after them."""
        origin = _origin(codec)
        with torch.no_grad():
            returned = codec.decode(latents, self.state)
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise ValueError(f"{origin} must return (pixels, state); got {_describe(returned)}")
        pixels, state = returned
        self._check_shape(origin, pixels, len(latents))
        return pixels, self._after(origin, pixels, latents, state)

    def frames(self, codec: Any, latents: Tensor) -> tuple[PendingFrames, "DecodedSoFar"]:
        """Decode the next chunk as `advance` does, and start sending its pixels to the host as uint8 frames."""
        pixels, after = self.advance(codec, latents)
        return PendingFrames(to_frames(pixels), pixels.isfinite().all(), latents, _origin(codec)), after

    def _after(self, origin: str, pixels: Tensor, latents: Tensor, state: Any) -> "DecodedSoFar":
        stride = self._checked_stride(origin, pixels.shape[2], latents.shape[2])
        return DecodedSoFar(state, self.latent_frames + latents.shape[2], stride, tuple(pixels.shape[3:]))

    def _check_shape(self, origin: str, pixels: object, batch: int) -> None:
        is_video = isinstance(pixels, Tensor) and pixels.is_floating_point() and pixels.ndim == 5
        if not is_video or pixels.shape[:2] != (batch, 3) or 0 in pixels.shape[3:]:  # type: ignore[attr-defined]
            raise ValueError(f"{origin} must return float pixels [{batch}, 3, T, H, W]; got {_describe(pixels)}")
        size = tuple(pixels.shape[3:])  # type: ignore[attr-defined]
        if self.size not in (None, size):
            raise ValueError(f"{origin} must keep to the video's height and width, {self.size}; got {size}")

    def _checked_stride(self, origin: str, frames: int, latent_frames: int) -> int | None:
        first = int(self.latent_frames == 0)
        later = latent_frames - first
        stride = self.stride or (max(1, (frames - first) // later) if later else None)
        if frames == first + later * (stride or 0):
            return stride
        if self.stride:
            expected = f"{later * self.stride}, as it gave {self.stride} for each before"
        else:
            rule = "1 for a video's first, and equally many for each later one"
            expected = f"{rule}, such as {first + later * WAN_STRIDE} here with Wan's {WAN_STRIDE}"
        raise ValueError(f"{origin} returned {frames} frames for {latent_frames} latent frames; expected {expected}")


class ChunkDecoding:
    """The decoding of one chunk, launched without waiting for the GPU. It uses up the progress `before` it.

    A codec with `launch_frames` writes uint8 itself, and leaves it to this class to notice an overflow.
    """

    def __init__(self, before: DecodedSoFar, codec: Any, latents: Tensor) -> None:
        self._codec = codec
        self._latents = latents
        self._unchecked: Any = None
        with named_range("decoder", latents.device):
            if hasattr(codec, "launch_frames"):
                self._unchecked = launched = codec.launch_frames(latents, before.state)
                self._frames = PendingFrames(launched.pixels, launched.is_finite, latents, _origin(codec))
                self._progress = before
            else:
                self._frames, self._progress = before.frames(codec, latents)

    def progress(self) -> DecodedSoFar:
        """Return the progress after the chunk. This may wait for the GPU."""
        if self._unchecked is not None:
            with named_range("decoder", self._latents.device):
                self._check_launched()
        return self._progress

    def _check_launched(self) -> None:
        """Take the state after the launched chunk, or decode the chunk again if it has overflowed."""
        before = self._progress
        launched, self._unchecked = self._unchecked, None
        if self._frames.are_finite():
            if before.state:
                before.state.clear()  # gigabytes, which the next state may now have
            pixels = launched.pixels.movedim(4, 1)
            self._progress = before._after(_origin(self._codec), pixels, self._latents, launched.state())
        else:
            del launched
            self._frames, self._progress = before.frames(self._codec, self._latents)

    def frames(self) -> Tensor:
        """Wait for the chunk's frames: uint8 [B, T, H, W, 3] on the CPU."""
        self.progress()
        return self._frames.wait()


def _origin(codec: Any) -> str:
    return f"the codec's {type(codec).__name__}.decode"


def _describe(value: object) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def to_frames(pixels: Tensor) -> Tensor:
    """Convert a codec's floats [B, 3, T, H, W] in [-1, 1] to uint8 [B, T, H, W, 3]."""
    levels = (127.5 * (pixels.float() + 1)).round().clamp(0, 255)
    return levels.permute(0, 2, 3, 4, 1).to(torch.uint8, memory_format=torch.contiguous_format)


def to_pixels(frames: Tensor) -> Tensor:
    return frames.permute(0, 4, 1, 2, 3) / 127.5 - 1
