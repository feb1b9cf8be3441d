"""The one loop over chunks."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .models.wan import Wan
from .ranges import named_range
from .request import Request
from .video import Video
from .workspace import Workspace, release

# Denoises the current chunk of a video, from the noise of each step, and returns its latents and depths.
Method = Callable[[Video, Callable[[int], Tensor]], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Chunk:
    """Some frames of every video in the batch. The tensors are the caller's to keep."""

    latents: Tensor  # float32 [B, C, F, H, W]
    depths: Tensor  # int64 [B, F, H/2, W/2], the step that committed each token; 0 in given frames
    start: int  # its first frame


@contextmanager
def inference(model: Wan) -> Iterator[None]:
    """The modes that the engine runs in, whatever the caller's are. Never held across a `yield`."""
    with torch.inference_mode(), torch.autocast(model.device.type, enabled=False):
        yield


def rollout(model: Wan, workspace: Workspace, request: Request, method: Method) -> Generator[Chunk, None, None]:
    """Yield the request's chunks, and give the workspace back when it ends or is closed."""
    try:
        with inference(model):
            video = Video(model, workspace, merge=request.merge)
        chunk = video.window.chunk
        for start in itertools.count(0, chunk) if request.frames is None else range(0, request.frames, chunk):
            with inference(model), named_range(f"chunk {start // chunk}", model.device):
                if start in request.prompts:
                    video.set_prompt(request.prompts[start], request.keep_sink)
                if request.initial is not None and start < request.given:
                    latents = request.initial[:, :, start : start + chunk]
                    depths = torch.zeros_like(video.everything.mask, dtype=torch.int64)
                else:
                    latents, depths = method(video, partial(request.noise_tokens, start))
                video.finish(latents)
            yield Chunk(latents.clone(), depths.clone(), start)
    finally:
        release(model, workspace)
