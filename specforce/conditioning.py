"""A world model's image and camera inputs, on their way into a pass."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from .models.config import RAY_CHANNELS
from .models.patches import to_tokens
from .models.segments import Segment
from .models.wan import Wan
from .ops.checks import check_shape


class Conditioning(ABC):
    """Gives a world model's inputs a few frames at a time."""

    size: tuple[int, int]  # of the latents
    frames: int | None = None  # how many it covers, if it ends
    batch: int = 1  # 1 serves every video

    @abstractmethod
    def inputs(self, first: int, end: int) -> tuple[Tensor, Tensor]:
        """Mask and image [batch, 20, F, H, W] and rays [batch, 384, F, H, W] of these frames, on any device."""


class Blank(Conditioning):
    """Zeros, for warming up."""

    def __init__(self, model: Wan, size: tuple[int, int]) -> None:
        self.size, self.channels = size, (model.config.in_dim - model.config.out_dim, RAY_CHANNELS)

    def inputs(self, first: int, end: int) -> tuple[Tensor, Tensor]:
        image, rays = torch.zeros(()).expand(1, sum(self.channels), end - first, *self.size).split(self.channels, 1)
        return image, rays


def conditioned(segment: Segment, model: Wan, source: Conditioning, frames: range, batch: int) -> Segment:
    """The segment with its rows' image channels, and a camera that computes each layer's scale and shift."""
    assert model.camera is not None
    camera, (image, rays) = model.camera, source.inputs(frames.start, frames.stop)
    sizes = {"batch": source.batch, "F": len(frames), "H": source.size[0], "W": source.size[1]}
    check_shape(sizes | {"C": model.config.in_dim - model.config.out_dim}, "batch C F H W", conditioning_image=image)
    check_shape(sizes | {"C": RAY_CHANNELS}, "batch C F H W", conditioning_rays=rays)
    image, rays = (
        to_tokens(x.to(model.device)).to(model.dtype).expand(batch, -1, -1).flatten(0, 1)[None] for x in (image, rays)
    )
    embedding = camera.embed(rays)
    return replace(segment, image=image, camera=lambda layer: camera.blocks[layer](embedding))


def keeping(segment: Segment, table: Tensor) -> Segment:
    """The segment, storing its scales and shifts in `table` as each layer asks for them.

    One table is enough: in a merged pass, the chunk before has read a layer's entry by then.
    """
    compute = segment.camera
    assert compute is not None
    return replace(segment, camera=lambda layer: table[layer].copy_(compute(layer)))
