"""Side-by-side videos, with a map of the steps that each token took."""

import numpy as np
import torch
from torch import Tensor

from ..utils.arithmetic import cdiv

DEPTH_COLOURS = ((40, 40, 40), (68, 1, 84), (49, 104, 142), (53, 183, 121), (253, 231, 37))  # 0 to 4, from viridis
LEAST_HEIGHT = 240
LABEL = 28
GAP = 4


def enlargement(height: int) -> int:
    return cdiv(LEAST_HEIGHT, height)


def depth_frames(depths: Tensor, like: Tensor) -> Tensor:
    """Return depths [F, H/2, W/2] as coloured frames, in the shape of the video `like`."""
    frames, height, width, _ = like.shape
    stride = cdiv(frames, len(depths))  # a video's first latent frame may stand for fewer frames
    colours = torch.tensor(DEPTH_COLOURS, dtype=torch.uint8)[depths.cpu().clamp_max(len(DEPTH_COLOURS) - 1)]
    colours = colours.repeat_interleave(stride, 0)[-frames:]
    return colours.repeat_interleave(height // depths.shape[1], 1).repeat_interleave(width // depths.shape[2], 2)


def side_by_side(videos: dict[str, Tensor], depths: Tensor, steps: int = 4) -> Tensor:
    """Return the labelled videos side by side, followed by the last one's depth map and its legend."""
    from PIL import Image, ImageDraw, ImageFont

    *_, last = videos.values()
    panels = [*videos.items(), ("steps", depth_frames(depths, last))]
    scale = enlargement(last.shape[1])
    height = scale * last.shape[1]
    width = scale * last.shape[2]
    sheet = Image.new("RGB", (len(panels) * (width + GAP) - GAP, LABEL + height), (16, 16, 16))
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(15)
    for i, (label, _) in enumerate(panels):
        left = i * (width + GAP)
        # Covers the end of a label that was too long.
        draw.rectangle((left - GAP, 0, left + width, LABEL), (16, 16, 16))
        draw.text((left + 6, LABEL // 2), label, font=font, anchor="lm")
    for depth, colour in enumerate(DEPTH_COLOURS[1 : steps + 1], 1):
        # Greater depths share the last colour.
        text = f"{depth}+" if depth == len(DEPTH_COLOURS) - 1 < steps else str(depth)
        draw.rectangle((left + 28 + 28 * depth, 4, left + 52 + 28 * depth, LABEL - 5), colour)
        draw.text((left + 40 + 28 * depth, LABEL // 2), text, "white" if depth < 3 else "black", font, "mm")

    result = torch.from_numpy(np.array(sheet)).repeat(len(last), 1, 1, 1)
    for i, (_, frames) in enumerate(panels):
        left = i * (width + GAP)
        result[:, LABEL:, left : left + width] = frames.repeat_interleave(scale, 1).repeat_interleave(scale, 2)
    return result
