"""The model and its cache, step by step, for a sampler of one's own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from typing_extensions import Unpack

from .. import ops
from ..engine import Generator, Request, Video, VideoOptions, check_batch_size, check_request, to_latents, to_tokens
from ..ops.checks import FLOATS, check_dtype, check_int, check_same, check_shape
from ..utils.checks import check_keywords
from .rollout import Rollout, check_weights, inference, start_video

SAMPLERS_OWN = {"schedule", "seed", "noise", "initial_latents"}  # keywords of `stream` that only its sampler reads


class OpenVideo:
    """A batch of videos in progress, from `open_video`. Tensors that it returns are the caller's."""

    def __init__(self, video: Video, request: Request) -> None:
        self._video = video
        self._request = request
        self._rollout = Rollout(request, video.tracks)
        self._open = True
        self.shape = (video.batch, request.channels, video.window.chunk, *video.layout.size)

    def step(self, latents: Tensor, timestep: float, active: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Run the current chunk's `active` tokens, bool [B, F, H/2, W/2]. A chunk's first step must run them all.

        Returns the flow, like `latents`, and the last hidden state [B, F, H/2, W/2, width]. Both are zero at the other
        tokens, which keep the keys of their last step.
        """
        video = self._checked(latents, active)
        patch = video.layout.traits.patch
        with inference(video.model):
            x = to_tokens(latents, patch)
            rows = video.all_tokens.total
            flow = x.new_zeros((1, rows, x.shape[2]))
            hidden = x.new_zeros((1, rows, video.model.config.dim), dtype=video.model.dtype)
            chosen = video.all_tokens if active is None else video.select(active)
            if chosen.total:
                output = video.step(x, float(timestep), chosen)
                ops.scatter_rows(output.flow.float(), output.index, flow)
                ops.scatter_rows(output.hidden, output.index, hidden)
        return to_latents(flow.view_as(x), video.grid, patch), hidden.view(*video.all_tokens.mask.shape, -1).clone()

    def finish(self, latents: Tensor) -> None:
        """Close the current chunk with its clean latents, which become history."""
        video = self._checked(latents, None)
        with inference(video.model):
            video.finish(latents.float().clone())

    def switch(self, prompt_embeds: Tensor) -> None:
        """Use another prompt from the next chunk that starts."""
        self._request.switch(self._video.model, prompt_embeds)

    def _checked(self, latents: Tensor, active: Tensor | None) -> Video:
        video = self._video
        request = self._request
        if not self._open:
            raise ValueError("this video is closed: use it inside its `with` block")
        if self._rollout.is_finished:
            raise ValueError(f"this video was opened for {request.frames} frames, and all are finished")
        sizes = dict(zip("BCFHW", self.shape, strict=True)) | {"H/2": video.grid[0], "W/2": video.grid[1]}
        check_shape(sizes, "B C F H W", latents=latents)
        check_shape(sizes, "B F H/2 W/2", active=active)
        check_dtype(FLOATS, latents=latents)
        check_dtype((torch.bool,), active=active)
        check_same("device", model=video.all_tokens.mask, latents=latents, active=active)
        if not video.begun:
            with inference(video.model):
                check_weights(video)
                self._rollout.update_prompt(video)
        return video


@contextmanager
def open_video(
    model: Generator, prompt_embeds: Tensor, *, batch: int | None = None, **options: Unpack[VideoOptions]
) -> Iterator[OpenVideo]:
    """Lease a cache for a `with` block. The keywords are those of `stream`; `batch` defaults to the prompt's."""
    check_keywords("open_video", options, VideoOptions.__annotations__.keys() - SAMPLERS_OWN)
    if batch is not None:
        options["seed"] = range(check_batch_size(check_int("batch", batch, 1)))
    request = check_request(model, prompt_embeds, **options)
    opened = OpenVideo(start_video(model, request), request)
    try:
        yield opened
    finally:
        opened._open = False
        opened._video.close()
