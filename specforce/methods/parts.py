"""Single stages of the generator, run on a chunk's tokens [B, N, ...]."""

from typing import cast

from torch import Tensor

from .. import ops
from ..engine import Video, packed
from ..models.shared import Network
from .step_pattern import Step


def network_of(video: Video) -> Network:
    """The video's model, for a method that sets `NEEDS_WAN`."""
    return cast(Network, video.model)


def full_pass(video: Video, step: Step) -> tuple[Tensor, Tensor]:
    """The float32 flow and the last block's hidden states. Both are the caller's to keep."""
    flow, hidden, _ = video.step(step.x, step.timestep, video.all_tokens)
    return flow.view_as(step.x).to(step.x.dtype, copy=True), hidden.view(*step.x.shape[:2], -1).clone()


def embed(video: Video, step: Step) -> Tensor:
    """The first block's input. The chunk must have had a step."""
    tokens = video.runner.model_input([video.segment._replace(tokens=packed(step.x))])
    return network_of(video).embed(tokens.view(*step.x.shape[:2], -1)).x


def indicator(video: Video, step: Step, h: Tensor) -> Tensor:
    """The first block's modulated input, whose change TeaCache takes as a sign of the output's."""
    shift, scale = video.modulation(step.timestep)[:, :2].unbind(1)
    return _modulated(video, h, shift, scale)


def head(video: Video, step: Step, g: Tensor) -> Tensor:
    """The flow, from the last block's hidden states `g`."""
    shift, scale = video.modulation(step.timestep)[:, -2:].unbind(1)
    return network_of(video).patch_out(_modulated(video, g, shift, scale)).float()


def _modulated(video: Video, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    x = x.to(video.model.dtype)
    eps = video.model.config.eps
    frames = video.segment.entry_of_row
    entries = None if frames is None else frames.view(x.shape[:2])
    _, normed = ops.residual_norm(x, None, None, scale, shift, segments=entries, eps=eps, backend=video.kernels.backend)
    return normed
