"""The generator's parts, called apart on a chunk's tokens [B, N, ...]."""

from torch import Tensor

from .. import ops
from ..models.patches import join_channels
from ..video import Video
from .lettered import Step


def full_pass(video: Video, step: Step) -> tuple[Tensor, Tensor]:
    """The float32 flow and g, the last block's output. Both are the caller's to keep."""
    flow, hidden, _ = video.step(step.x, step.timestep, video.everything)
    return flow.view_as(step.x).to(step.x.dtype, copy=True), hidden.view(*step.x.shape[:2], -1).clone()


def embed(video: Video, step: Step) -> Tensor:
    """h, the first block's input. The chunk must have had a step."""
    x, image = step.x, video.chunk.image
    return video.model.embed(x if image is None else join_channels(x, image.view(*x.shape[:2], -1))).x


def indicator(video: Video, step: Step, h: Tensor) -> Tensor:
    """m, the first block's modulated input."""
    return _modulated(video, h, *video.modulation(step.timestep)[0, :2])


def head(video: Video, step: Step, g: Tensor) -> Tensor:
    return video.model.patch_out(_modulated(video, g, *video.modulation(step.timestep)[0, -2:])).float()


def _modulated(video: Video, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    model = video.model
    return ops.residual_norm(x.to(model.dtype), None, None, scale, shift, eps=model.config.eps, backend=video.backend)[
        1
    ]
