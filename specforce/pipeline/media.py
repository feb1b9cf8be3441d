"""Reading images and videos. Frames are uint8 [T, H, W, 3]."""

import io
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.units import Units
from .clips import clip_frames, opened_image

MAX_READ_FRAMES = 1024


def read_image(image: Any, size: tuple[int, int] | None = None) -> Tensor:
    """One frame from a path, a PIL image or uint8 [H, W, 3]; with `size` in pixels, cropped and resized to it."""
    from PIL import Image, ImageOps

    if isinstance(image, str | os.PathLike):
        with opened_image(Path(image).expanduser()) as file:
            image = ImageOps.exif_transpose(file)
    elif not isinstance(image, Image.Image):
        array = np.asarray(image.cpu() if isinstance(image, Tensor) else image)
        if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3:
            raise ValueError(
                f"a frame must be a file, a PIL image or uint8 [H, W, 3]; got {array.dtype} {list(array.shape)}"
            )
        image = Image.fromarray(array)
    image = _as_seen(image)
    if size is not None:
        image = ImageOps.fit(image, size[::-1])
    return torch.from_numpy(np.array(image))[None]


def _as_seen(image: Any) -> Any:
    """What a viewer shows of a PIL image: upright, in sRGB, and on white where it is transparent."""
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
        try:
            image = ImageCms.profileToProfile(colours, io.BytesIO(profile), ImageCms.createProfile("sRGB"), 1, "RGB")
        except ImageCms.PyCMSError as error:
            raise ValueError(f"the picture's colour profile cannot be applied ({error}); save it in sRGB") from None
    image = image.convert("RGB")
    return image if alpha is None else Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def read_video(video: Any, size: tuple[int, int], fps: int | None = None) -> Tensor:
    """The frames of a file or of uint8 [T, H, W, 3], fitted to `size`. With `fps`, a file is resampled to that rate."""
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
    """Whole chunks to continue from: a video's last frames, or an image that is held for one chunk.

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
