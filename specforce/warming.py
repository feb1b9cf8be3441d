"""Paying a shape's one-time costs before its first video."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from .conditioning import Blank
from .method import Denoised, Method, Noise
from .models.wan import Wan
from .ops.attention_cudnn import BUCKET, bucket
from .ops.backends import pick_backend
from .ops.checks import check_int
from .request import DEFAULT_SIZE, check_request
from .rollout import rollout, start_video
from .schedule import Schedule
from .speculative import SpeculativeForcing
from .verifiers import FixedBudget, TrainingFree
from .video import Video
from .window import LONGLIVE, Window


def warm_up(
    model: Wan,
    *,
    batch: int = 1,
    frames: int | None = None,
    size: Sequence[int] | None = None,
    window: Window = LONGLIVE,
    backend: str = "auto",
    graphs: bool | None = None,
    group: Any = None,
) -> None:
    """Allocate the cache, compile the kernels, plan cuDNN and capture the graphs for videos of this shape.

    Without it, each cost is paid by the first chunk that meets it. The arguments are those of `stream`; `frames`
    matters only if it is less than the window's size, or the window has none.
    """
    seeds = range(check_int("batch", batch, 1))
    prompt = torch.ones((1, 1, model.config.text_dim), device=model.device)
    request = check_request(
        model, prompt, frames=frames, size=size, window=window, seed=seeds, backend=backend, graphs=graphs, group=group,
        conditioning=Blank(model, tuple(size or DEFAULT_SIZE)) if model.config.camera else None,  # type: ignore[arg-type]
    )  # fmt: skip
    video = start_video(model, request)
    if pick_backend(backend, model.device) == "torch":
        return video.close()

    # Until the window is full, and one chunk more. An unbounded window's later chunks meet nothing new.
    chunks = 2 if window.size is None else -(-window.size // window.chunk) + 1
    enough = chunks * window.chunk
    for _ in rollout(video, replace(request, frames=min(enough, frames or enough)), _EveryPass()):
        pass


class _EveryPass(Method):
    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        never = TrainingFree(-1, -1, full_first_chunk=False)
        verifier = FixedBudget(never, (1, 1, 1)) if video.start else never
        result = SpeculativeForcing(verifier).denoise(video, noise, schedule)
        if video.start == 0 or video.start < (video.window.size or 0) <= video.start + video.window.chunk:
            x, tokens = noise(0), video.everything.total
            for rows in (*range(bucket(tokens), 0, -BUCKET), 1):  # largest first, so later graphs fit in its memory
                video.step(x, schedule.timesteps[1], video.first_rows(max(1, min(rows, tokens - 1))))
        return result
