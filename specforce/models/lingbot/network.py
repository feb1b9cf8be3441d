"""Wan with a camera, whose rays scale and shift the residual stream in every block, and the history that feeds it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...engine import Conditioning, Generator, Request, Ring, Runner, Segment, Spans, Traits, to_tokens
from ...ops.checks import check_shape
from ..wan.network import Wan, WanConfig

RAY_CHANNELS = 384  # origin and direction, for each of a latent's 8x8 pixels


class RayConditioning(Conditioning):
    """Conditioning whose `inputs` are the mask and image [batch, 20, F, H, W] and rays [batch, 384, F, H, W]."""


class Blank(RayConditioning):
    def __init__(self, channels: int, size: tuple[int, int]) -> None:
        self.size = size
        self.channels = channels, RAY_CHANNELS

    def inputs(self, first: int, end: int) -> tuple[Tensor, Tensor]:
        image, rays = torch.zeros(()).expand(1, sum(self.channels), end - first, *self.size).split(self.channels, 1)
        return image, rays


class SteeredRing(Ring):
    """A ring history with a camera. In the first pass on its frames, a segment's `camera` holds its rays."""

    @classmethod
    def check(cls, model: Generator, request: Request) -> None:
        if request.conditioning is None:
            raise ValueError("a world model needs an image and a camera path as conditioning; got None")
        if not isinstance(request.conditioning, RayConditioning):
            raise TypeError(f"conditioning must be a Scene for this model; got {type(request.conditioning).__name__}")

    @classmethod
    def blank(cls, model: Generator, size: tuple[int, int]) -> Conditioning:
        return Blank(model.config.in_dim - model.config.out_dim, size)

    @classmethod
    def on_device(cls, segment: Segment, runner: Runner) -> Segment:
        """Attach the camera's scales and shifts to a segment.

        A chunk's first step computes them for each layer, and its later passes read them from a table. One table is
        enough: in a merged pass, the previous chunk has read a layer's entry before it is overwritten.
        """
        model: Any = runner.model
        shape = model.config.num_layers, runner.layout.chunk_tokens, 2 * model.config.dim
        table = runner.workspace.kept("the camera's scales and shifts", shape, model.dtype)[:, None]
        if segment.camera is None:
            return segment._replace(steering=lambda layer: segment.pick(table[layer]))
        embedding = model.camera.embed(segment.camera)

        def steering(layer: int) -> Tensor:
            computed = model.camera.blocks[layer](embedding)
            return computed if segment.clean else table[layer, :, : segment.rows].copy_(computed)

        return segment._replace(steering=steering)

    def revisited(self, segment: Segment) -> Segment:
        return super().revisited(segment)._replace(camera=None)

    def place(self, spans: Spans) -> Segment:
        known: dict[tuple[int, range], tuple[Tensor, Tensor]] = {}  # videos that share a source ask it once
        images = []
        rays = []
        for track, frames in spans.items():
            source = track.conditioning
            assert source is not None
            key = id(source), frames
            if key not in known:
                known[key] = self._input_tokens(source, frames)
            own = track.batch_index if source.batch > 1 else 0
            images.append(known[key][0][own])
            rays.append(known[key][1][own])
        return super().place(spans)._replace(image=torch.cat(images)[None], camera=torch.cat(rays)[None])

    def _input_tokens(self, source: Conditioning, frames: range) -> tuple[Tensor, Tensor]:
        model = self.runner.model
        image, rays = source.inputs(frames.start, frames.stop)
        sizes = {"batch": source.batch, "F": len(frames), "H": source.size[0], "W": source.size[1]}
        channels = model.config.in_dim - model.config.out_dim
        check_shape(sizes | {"C": channels}, "batch C F H W", conditioning_image=image)
        check_shape(sizes | {"C": RAY_CHANNELS}, "batch C F H W", conditioning_rays=rays)
        image, rays = (to_tokens(x.to(model.device)) for x in (image, rays))
        if self.runner.ranks_differ(rays):
            raise ValueError(f"ranks that share a stream must have one camera; theirs differ from frame {frames.start}")
        return self.runner.agree(image.to(model.dtype)), self.runner.agree(rays.to(model.dtype))


class CameraBlock(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.mix_in = nn.Linear(dim, dim)
        self.mix_out = nn.Linear(dim, dim)
        self.scale_shift = nn.Linear(dim, 2 * dim)

    def forward(self, embedding: Tensor) -> Tensor:
        """Return [..., 2 * width]: the scale, then the shift. Neither depends on the timestep or the latents."""
        return self.scale_shift(embedding + self.mix_out(F.silu(self.mix_in(embedding))))


class CameraBranch(nn.Module):
    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        dim = config.dim
        self.patch_in, self.mix_in, self.mix_out = (nn.Linear(n, dim) for n in (4 * RAY_CHANNELS, dim, dim))
        self.blocks: Sequence[CameraBlock] = nn.ModuleList(CameraBlock(dim) for _ in range(config.num_layers))  # type: ignore[assignment]

    def embed(self, rays: Tensor) -> Tensor:
        x = self.patch_in(rays)
        return x + self.mix_out(F.silu(self.mix_in(x)))


class LingBot(Wan):
    traits = Traits(history=SteeredRing)
    stream_dtype = torch.float32  # as in the original. In bfloat16, 30 layers have up to four times the error

    def __init__(self, config: WanConfig) -> None:
        super().__init__(config)
        self.camera = CameraBranch(config)
