"""`generate` and `stream`."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .memory import check_fits
from .models.wan import Wan
from .request import Prompts, Request, check_request
from .rollout import Chunk, rollout
from .schedule import FOUR_STEPS, Schedule
from .speculative import SpeculativeForcing
from .verifiers.base import Verifier
from .window import LONGLIVE, Window
from .workspace import lease


@dataclass(frozen=True)
class Result:
    latents: Tensor  # float32 [B, C, F, H, W]
    depths: Tensor  # int64 [B, F, H/2, W/2], the step that committed each token; 0 in given frames

    @property
    def mean_steps(self) -> float:
        """Denoising evaluations a generated token, without the clean pass."""
        return int(self.depths.sum()) / int(self.depths.count_nonzero())


def generate(
    model: Wan,
    prompt_embeds: Prompts,
    *,
    frames: int | None = None,
    size: Sequence[int] | None = None,
    window: Window = LONGLIVE,
    verifier: Verifier | None = None,
    schedule: Schedule = FOUR_STEPS,
    seed: int | Sequence[int] = 0,
    noise: Tensor | None = None,
    initial_latents: Tensor | None = None,
    keep_sink: bool = True,
    merge: bool = True,
    backend: str = "auto",
    graphs: bool | None = None,
) -> Result:
    """Generate a batch of videos as latents. Frames and sizes are in latent units; tensors are on the model's device.

    prompt_embeds:    [B, L, text_dim], or {first frame: embeds} to switch prompts. One prompt serves a whole batch
    frames:           a multiple of the chunk, given frames included. By default those of `noise`, or 21 new ones
    size:             even (height, width). By default that of `noise` or `initial_latents`, or (60, 104)
    verifier:         decides which tokens commit early; None runs every step
    seed:             an int (video b gets seed + b), or one a video
    noise:            [steps, B, C, F, H, W] in place of seeds, for the generated frames only
    initial_latents:  [B, C, F, H, W], whole chunks that head the video
    keep_sink:        at a prompt switch, keep the video's first frames as the sink; else the window's oldest become it
    merge:            run each clean pass together with the next chunk's first step; the result is the same
    backend:          "auto", "triton" or "torch"
    graphs:           replay small passes as CUDA graphs; by default wherever that works. See `warm_up`
    """
    request = check_request(
        model, prompt_embeds, frames=frames, default_frames=21, size=size, window=window, verifier=verifier,
        schedule=schedule, seed=seed, noise=noise, initial_latents=initial_latents, keep_sink=keep_sink, merge=merge,
        backend=backend, graphs=graphs,
    )  # fmt: skip
    batch, (rows, columns), total = request.layout.batch, request.layout.grid, request.frames or 0
    tokens = batch * total * rows * columns
    check_fits(tokens * (16 * request.channels + 8), model.device, f"a result of {total} frames", "use stream")
    chunks = _start(model, request, schedule, verifier)
    latents = torch.empty(
        (batch, request.channels, total, 2 * rows, 2 * columns), dtype=torch.float32, device=model.device
    )
    depths = torch.empty((batch, total, rows, columns), dtype=torch.int64, device=model.device)
    for chunk in chunks:
        place = slice(chunk.start, chunk.start + window.chunk)
        latents[:, :, place], depths[:, place] = chunk.latents, chunk.depths
    return Result(latents, depths)


def stream(
    model: Wan,
    prompt_embeds: Prompts,
    *,
    frames: int | None = None,
    size: Sequence[int] | None = None,
    window: Window = LONGLIVE,
    verifier: Verifier | None = None,
    schedule: Schedule = FOUR_STEPS,
    seed: int | Sequence[int] = 0,
    noise: Tensor | None = None,
    initial_latents: Tensor | None = None,
    keep_sink: bool = True,
    merge: bool = True,
    backend: str = "auto",
    graphs: bool | None = None,
) -> Generator[Chunk, None, None]:
    """Yield each chunk as soon as its last token commits. Without `frames` or `noise` the stream never ends.

    The arguments are those of `generate`, and are checked by this call, not by the first `next`.
    """
    request = check_request(
        model, prompt_embeds, frames=frames, default_frames=None, size=size, window=window, verifier=verifier,
        schedule=schedule, seed=seed, noise=noise, initial_latents=initial_latents, keep_sink=keep_sink, merge=merge,
        backend=backend, graphs=graphs,
    )  # fmt: skip
    return _start(model, request, schedule, verifier)


def _start(model: Wan, request: Request, schedule: Schedule, verifier: Verifier | None) -> Generator[Chunk, None, None]:
    return rollout(model, lease(model, request.layout), request, SpeculativeForcing(schedule, verifier, request.given))
