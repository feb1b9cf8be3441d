"""The frames of a video or an animation, at a model's frame rate."""

import itertools
import math
import statistics
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..utils.extras import VIDEO, need
from ..utils.files import check_no_pointer

ANIMATIONS = (".gif", ".webp", ".png", ".apng")
HDR_CURVES = {16: "PQ", 18: "HLG"}  # by FFmpeg's numbers
WIDE_PRIMARIES = {9: "BT.2020", 11: "DCI-P3", 12: "Display P3"}
MAX_STORED_FRAMES = 16384  # before resampling


def clip_frames(path: Path, fps: int | None) -> Iterator[tuple[Any, int]]:
    """Each PIL image that is used, and for how many frames. Without `fps` the clip keeps its own rate."""
    stored = itertools.islice(_stored_frames(path), MAX_STORED_FRAMES + 1)
    durations = [seconds for _, seconds in stored]
    if len(durations) > MAX_STORED_FRAMES:
        raise ValueError(f"{path} must have at most {MAX_STORED_FRAMES} frames; cut it to its end")
    for (frame, _), count in zip(_stored_frames(path), _counts(path, durations, fps), strict=True):
        if count:
            yield frame if _is_animation(path) else _as_shown(path, *frame), count


def _counts(path: Path, durations: list[float], fps: int | None) -> list[int]:
    """A frame of the result is the one that the clip shows in the middle of its time."""
    if len(durations) < 2 or not any(durations):  # a still, or an animation that states no rate
        return [1] * len(durations)
    usual = statistics.median_low(seconds for seconds in durations if seconds)
    own = [1] * len(durations)
    if _is_animation(path):  # it stores equal frames as one that lasts longer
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
    """Each with the seconds for which it is shown; 0 if the file does not say."""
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
    """A frame of FFmpeg's as a PIL image, with square pixels, mirrored and turned as a player would."""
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
        with path.open("rb") as file, av.open(file) as container:  # a name could read as one of FFmpeg's protocols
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
