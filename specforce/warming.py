"""Paying a shape's one-time costs before its first video."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .models.wan import Wan
from .ops.attention_cudnn import BUCKET, bucket
from .ops.backends import pick_backend
from .ops.checks import check_int
from .request import check_request
from .rollout import rollout
from .schedule import FOUR_STEPS
from .speculative import SpeculativeForcing
from .verifiers import FixedBudget, TrainingFree
from .video import Video
from .window import LONGLIVE, Window
from .workspace import lease, release


def warm_up(
    model: Wan,
    *,
    batch: int = 1,
    frames: int | None = None,
    size: Sequence[int] | None = None,
    window: Window = LONGLIVE,
    backend: str = "auto",
    graphs: bool | None = None,
) -> None:
    """Allocate the cache, compile the kernels, plan cuDNN and capture the graphs for videos of this shape.

    Without it, each cost is paid by the first chunk that meets it. The arguments are those of `stream`; `frames`
    matters only if it is less than the window's size, or the window has none.
    """
    seeds = range(check_int("batch", batch, 1))
    prompt = torch.ones((1, 1, model.config.text_dim), device=model.device)
    request = check_request(
        model, prompt, frames=frames, default_frames=None, size=size, window=window, verifier=None, schedule=FOUR_STEPS,
        seed=seeds, noise=None, initial_latents=None, keep_sink=True, merge=True, backend=backend, graphs=graphs,
    )  # fmt: skip
    workspace = lease(model, request.layout)
    if pick_backend(backend, model.device) == "torch":
        return release(model, workspace)

    # Until the window is full, and one chunk more. An unbounded window's later chunks meet nothing new.
    chunks = 2 if window.size is None else -(-window.size // window.chunk) + 1
    enough = chunks * window.chunk
    for _ in rollout(model, workspace, replace(request, frames=min(enough, frames or enough)), _every_pass):
        pass


def _every_pass(video: Video, noise: Callable[[int], Tensor]) -> tuple[Tensor, Tensor]:
    never = TrainingFree(-1, -1, full_first_chunk=False)
    verifier = FixedBudget(never, (1, 1, 1)) if video.start else never
    result = SpeculativeForcing(FOUR_STEPS, verifier)(video, noise)
    if video.start == 0 or video.start < (video.window.size or 0) <= video.start + video.window.chunk:
        x, tokens = noise(0), video.everything.total
        for rows in (*range(bucket(tokens), 0, -BUCKET), 1):  # largest first, so that later graphs fit in its memory
            video.step(x, FOUR_STEPS.timesteps[1], video.first_rows(max(1, min(rows, tokens - 1))))
    return result
