"""Reading images and videos. Frames are uint8 [T, H, W, 3]."""

import io
import itertools
import math
import os
import statistics
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.units import Units
from ..utils.checks import VIDEO, need
from ..utils.files import check_no_pointer

MAX_READ_FRAMES = 1024


def read_image(image: Any, size: tuple[int, int] | None = None) -> Tensor:
    """Return one frame from a path, a PIL image or uint8 [H, W, 3], cropped and resized to `size` pixels if given."""
    from PIL import Image, ImageOps

    if isinstance(image, str | os.PathLike):
        with opened_image(Path(image).expanduser()) as file:
            image = ImageOps.exif_transpose(file)
    elif not isinstance(image, Image.Image):
        array = np.asarray(image.cpu() if isinstance(image, Tensor) else image)
        if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3:
            raise ValueError(f"a frame must be a file, a PIL image or uint8 [H, W, 3]; got {array.dtype} {array.shape}")
        image = Image.fromarray(array)
    image = _as_seen(image)
    if size is not None:
        image = ImageOps.fit(image, size[::-1])
    return torch.from_numpy(np.array(image))[None]


def _as_seen(image: Any) -> Any:
    """Return a PIL image as a viewer shows it: upright, in sRGB, and on white where it is transparent."""
    from PIL import Image, ImageCms, ImageOps

    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode in ("I", "F") and not 0 <= np.min(image) <= np.max(image) < (1 << 16) * (image.mode == "I"):
        raise ValueError(f"a picture must have 8 or 16 bits a channel; got one of mode {image.mode}")
    if image.mode.startswith("I"):  # 16-bit grey, which convert would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if profile:
        colours = image.convert({"LA": "L", "1": "L", "L": "L", "CMYK": "CMYK"}.get(image.mode, "RGB"))
        srgb: Any = ImageCms.createProfile("sRGB")
        try:
            image = ImageCms.profileToProfile(colours, io.BytesIO(profile), srgb, outputMode="RGB")
        except ImageCms.PyCMSError as error:
            raise ValueError(f"the picture's colour profile cannot be applied ({error}); save it in sRGB") from None
    image = image.convert("RGB")
    return image if alpha is None else Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def read_video(video: Any, size: tuple[int, int], fps: int | None = None) -> Tensor:
    """Return the frames of a file or of uint8 [T, H, W, 3], fitted to `size`. With `fps`, a file is resampled."""
    is_file = isinstance(video, str | os.PathLike)
    counted = clip_frames(Path(video).expanduser(), fps) if is_file else ((frame, 1) for frame in video)
    frames: list[Tensor] = []
    for frame, count in counted:
        if len(frames) + count > MAX_READ_FRAMES:
            raise ValueError(f"a video to continue must have at most {MAX_READ_FRAMES} frames; cut it to its end")
        frames += [read_image(frame, size)] * count
    if not frames:
        raise ValueError("a video to continue must have frames; got none")
    return torch.cat(frames)


def leading_frames(
    image: Any, video: Any, size: tuple[int, int], units: Units, chunk: int, leading_frame: bool
) -> Tensor:
    """Return prefix frames that fill whole chunks: a video's last frames, or an image held still for one chunk.

    With `leading_frame`, and for a video of one frame, the first frame is a chunk of its own.
    """
    height, width = (units.pixels * side for side in size)
    first_chunk = 1 if leading_frame else units.video_frames(chunk)
    if image is None:
        frames = read_video(video, (height, width), units.fps)
    else:
        frames = read_image(image, (height, width)).expand(first_chunk, -1, -1, -1)
        if first_chunk > 1:
            cure = "to move from the first frame on, pass leading_frame=True (--leading-frame)"
            warnings.warn(f"the image is held still for {first_chunk} frames; {cure}", stacklevel=3)
    if len(frames) == 1:
        first_chunk = 1
    if len(frames) < first_chunk:
        rule = f"a video to continue must be one frame or fill a chunk, {first_chunk} frames"
        raise ValueError(f"{rule}; got {len(frames)}")
    spare = (len(frames) - first_chunk) % (units.stride * chunk)
    if spare:
        warnings.warn(f"the video's first {spare} frames are left out, so that it is whole chunks", stacklevel=3)
    return frames[spare:]


ANIMATIONS = (".gif", ".webp", ".png", ".apng")
HDR_CURVES = {16: "PQ", 18: "HLG"}  # by FFmpeg's numbers
WIDE_PRIMARIES = {9: "BT.2020", 11: "DCI-P3", 12: "Display P3"}
MAX_STORED_FRAMES = 16384  # before resampling


def clip_frames(path: Path, fps: int | None) -> Iterator[tuple[Any, int]]:
    """Yield each PIL image that is used, and how many frames it lasts. Without `fps` the clip keeps its own rate."""
    stored = itertools.islice(_stored_frames(path), MAX_STORED_FRAMES + 1)
    durations = [seconds for _, seconds in stored]
    if len(durations) > MAX_STORED_FRAMES:
        raise ValueError(f"{path} must have at most {MAX_STORED_FRAMES} frames; cut it to its end")
    for (frame, _), count in zip(_stored_frames(path), _counts(path, durations, fps), strict=True):
        if count:
            yield frame if _is_animation(path) else _as_shown(path, *frame), count


def _counts(path: Path, durations: list[float], fps: int | None) -> list[int]:
    """Return how often each stored frame repeats.

    An output frame is what the clip shows at the middle of its interval.
    """
    if len(durations) < 2 or not any(durations):  # a still, or an animation that states no rate
        return [1] * len(durations)
    usual = statistics.median_low(seconds for seconds in durations if seconds)
    own = [1] * len(durations)
    if _is_animation(path):  # an animation stores equal frames as one that lasts longer
        own = [max(1, round(seconds / usual)) for seconds in durations]
    if fps is None:
        return own
    times = list(itertools.accumulate((seconds or usual for seconds in durations), initial=0))
    ends = [math.floor(time * fps + 0.5) for time in times]
    ends[-1] = max(ends[-1], 1)
    counts = [end - start for start, end in itertools.pairwise(ends)]
    if counts != own:
        change = f"from {sum(own) / times[-1]:.4g} FPS to the model's {fps}"
        warnings.warn(f"{path} is resampled {change}, which gives {ends[-1]} frames", stacklevel=2)
    return counts


def _is_animation(path: Path) -> bool:
    return path.suffix.lower() in ANIMATIONS


def _stored_frames(path: Path) -> Iterator[tuple[Any, float]]:
    """Yield each stored frame and the seconds for which it is shown, or 0 if the file does not say."""
    return _animation_frames(path) if _is_animation(path) else _video_frames(path)


@contextmanager
def opened_image(path: Path) -> Iterator[Any]:
    from PIL import Image

    check_no_pointer(path)
    try:
        with Image.open(path) as file:
            yield file
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path} is too large: {error}") from None


def _animation_frames(path: Path) -> Iterator[tuple[Any, float]]:
    from PIL import ImageOps, ImageSequence

    with opened_image(path) as file:
        first = int(file.info.get("default_image", False))  # an APNG's picture for viewers that do not animate
        for frame in itertools.islice(ImageSequence.Iterator(file), first, None):
            image = ImageOps.exif_transpose(frame)  # this loads it, and only then is a WebP's duration known
            yield image, frame.info.get("duration", 0) / 1000


def _as_shown(path: Path, frame: Any, aspect: float) -> Any:
    """Convert an FFmpeg frame to a PIL image with square pixels, mirrored and rotated as a player would."""
    from PIL import Image, ImageOps

    if space := HDR_CURVES.get(frame.color_trc) or WIDE_PRIMARIES.get(frame.color_primaries):
        raise ValueError(f"{path} is in {space}, and the models know only SDR: export it as SDR, in BT.709")
    image = Image.fromarray(frame.to_ndarray(format="rgba", width=round(frame.width * aspect), height=frame.height))
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else struct.unpack("5i", bytes(matrix)[:20])
    return (ImageOps.flip(image) if a * d < b * c else image).rotate(frame.rotation, expand=True)


def _video_frames(path: Path) -> Iterator[tuple[Any, float]]:
    av = need("av", VIDEO)
    check_no_pointer(path)
    try:
        # Opened here, since FFmpeg could read a file name as a protocol.
        with path.open("rb") as file, av.open(file) as container:
            if not container.streams.video:
                raise ValueError(f"{path} has no video stream")
            aspect = container.streams.video[0].sample_aspect_ratio or 1
            frames: Iterator[Any] = itertools.chain(container.decode(video=0), [None])
            for frame, following in itertools.pairwise(frames):
                if following is not None and None not in (frame.time, following.time):
                    yield (frame, aspect), max(following.time - frame.time, 0)
                else:
                    yield (frame, aspect), float((frame.duration or 0) * (frame.time_base or 0))
    except av.FFmpegError as error:
        raise ValueError(f"{path} is not a video that FFmpeg reads: {error.strerror}") from None
