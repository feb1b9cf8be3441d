"""The one loop over chunks."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .method import Denoised, Method
from .models.wan import Wan
from .parallel.sequence import SharedVideo
from .ranges import named_range
from .request import Request
from .video import Video
from .workspace import lease


@dataclass(frozen=True)
class Chunk:
    """Some frames of every video in the batch. The tensors are the caller's to keep."""

    latents: Tensor  # float32 [B, C, F, H, W]
    depths: Tensor  # int64 [B, F, H/2, W/2], how often the generator computed each token; 0 in given frames
    start: int  # its first frame
    cheap_passes: float = 0  # of a method's predictor or drafter, a video
    frames: Tensor | None = None  # from a Pipeline: uint8 [B, T, H, W, 3] on the CPU


@contextmanager
def inference(model: Wan) -> Iterator[None]:
    """The modes that the engine runs in, whatever the caller's are. Never held across a `yield`."""
    with torch.inference_mode(), torch.autocast(model.device.type, enabled=False):
        yield


def start_video(model: Wan, request: Request) -> Video:
    """An empty video on a leased workspace, which its `close` gives back."""
    kind = Video if request.group is None else partial(SharedVideo, request)
    options: dict[str, Any] = {"merge": request.merge, "clean_pass": request.clean_pass, "given": request.given}
    with inference(model):
        return kind(model, lease(model, request.layout), conditioning=request.conditioning, **options)


def rollout(video: Video, request: Request, method: Method) -> Generator[Chunk, None, None]:
    """Yield the request's chunks, and close the video when it ends or is closed."""
    model, chunk = video.model, video.window.chunk
    try:
        with inference(model):
            method.begin(video, request)
        for start in itertools.count(0, chunk) if request.frames is None else range(0, request.frames, chunk):
            with inference(model), named_range(f"chunk {start // chunk}", model.device):
                if (prompt := request.prompt_at(start)) is not None:
                    video.set_prompt(prompt, request.keep_sink)
                if request.initial is not None and start < request.given:
                    no_steps = torch.zeros_like(video.everything.mask, dtype=torch.int64)
                    made = Denoised(request.initial[:, :, start : start + chunk], no_steps)
                else:
                    schedule = request.schedule.first_chunk if start == 0 else None
                    made = method.denoise(video, partial(request.noise_tokens, start), schedule or request.schedule)
                video.finish(made.latents)
            yield Chunk(made.latents.clone(), made.depths.clone(), start, made.cheap_passes)
    finally:
        video.close()
