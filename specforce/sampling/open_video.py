"""The model and its cache, step by step, for a sampler of one's own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from typing_extensions import Unpack

from .. import ops
from ..engine import (
    TRAINING_STEPS,
    Generator,
    Request,
    StepOutput,
    Timestep,
    Video,
    VideoOptions,
    check_batch_size,
    check_request,
    packed,
    to_latents,
    to_tokens,
)
from ..ops.checks import FLOATS, check_dtype, check_int, check_same, check_shape
from ..utils.checks import check_keywords
from ..utils.keywords import shows_keywords
from ..verifiers import Verifier
from .generate import DEFAULTS, as_method
from .refresh import KVRefresh
from .rollout import Rollout, check_weights, inference, start_video
from .skipping import (
    Sigma,
    SkippingChunk,
    as_skipping,
    by_frame,
    check_skipping,
    check_steps,
    start_skipping,
    without_backward,
)
from .speculative import SpeculativeForcing

SAMPLERS_OWN = {"schedule", "seed", "noise", "initial_latents"}  # keywords of `stream` that only its sampler reads


class OpenVideo:
    """A batch of videos in progress, from `open_video`. Tensors that it returns are the caller's."""

    def __init__(self, video: Video, request: Request, method: SpeculativeForcing, steps: int) -> None:
        self._video = video
        self._request = request
        self._method = method
        self._steps = steps
        self._rollout = Rollout(request, video.tracks)
        self._skipping: SkippingChunk | None = None
        self._open = True
        self.shape = (video.batch, request.channels, video.window.chunk, *video.layout.size)
        self.active = video.all_tokens.mask.clone()  # bool [B, F, H/2, W/2]: the tokens that the last step computed

    def step(
        self,
        latents: Tensor,
        timestep: float | Tensor,
        active: Tensor | None = None,
        *,
        sigma: float | Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Run one denoising step. Return the flow, which is [B, C, F, H, W] like `latents`, and the last hidden state.

        timestep:  a number, or a tensor [F] or [B, F] with one for each frame
        active:    bool [B, F, H/2, W/2], the tokens to compute. A chunk's first step must take them all. The others
                   keep the keys of their last step, and their flow is zero. Without it, a verifier chooses the tokens,
                   and each other one gets the flow that keeps its draft
        sigma:     like `timestep`: the sigma in the sampler's `draft = x - sigma * flow`. By default timestep / 1000

        The hidden state is [B, F, H/2, W/2, width], and zero at the tokens that were not computed.
        """
        video = self._checked(latents, active)
        if active is not None and self._method.verifier is not None:
            raise ValueError("this video's verifier chooses the active tokens: leave active out")
        timesteps = by_frame("timestep", timestep, video.batch, video.window.chunk)
        if sigma is None:
            sigma = torch.as_tensor(timestep, dtype=torch.float64) / TRAINING_STEPS
        sigmas = by_frame("sigma", sigma, video.batch, video.window.chunk)

        patch = video.layout.traits.patch
        with inference(video.model):
            flow, chosen, output = self._run(to_tokens(latents, patch), timesteps, sigmas, active)
            hidden = flow.new_zeros((*chosen.shape, video.model.config.dim), dtype=video.model.dtype)
            if output is not None:
                ops.scatter_rows(output.hidden, output.index, hidden.view(1, -1, hidden.shape[-1]))
        self.active = torch.zeros_like(chosen) if output is None else chosen.clone()
        flow = to_latents(flow, video.grid, patch)
        return without_backward(flow, "video.step", latents), without_backward(hidden.clone(), "video.step", latents)

    def _run(
        self, x: Tensor, timestep: Timestep, sigma: Sigma, active: Tensor | None
    ) -> tuple[Tensor, Tensor, StepOutput | None]:
        """Return the flow of all tokens x, the mask of those that were to run, and their output if any did."""
        video = self._video
        if not video.begun:
            self._skipping = start_skipping(self._method, video, self._steps)
        skipping = self._skipping
        if skipping is not None and skipping.steps_done < self._steps:
            mask = skipping.active.mask
            flow, output = skipping.step(x, timestep, sigma)
            return flow, mask, output

        flow = torch.zeros_like(x)
        chosen = video.all_tokens if active is None else video.select(active)
        if chosen.total == 0:
            return flow, chosen.mask, None
        output = video.step(x, timestep, chosen)
        ops.scatter_rows(output.flow.float(), output.index, packed(flow))
        return flow, chosen.mask, output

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
@shows_keywords(VideoOptions, DEFAULTS, without=SAMPLERS_OWN)
def open_video(
    model: Generator,
    prompt_embeds: Tensor,
    *,
    batch: int | None = None,
    steps: int | None = None,
    mean_steps: float | None = None,
    verifier: Verifier | None = None,
    refresh: KVRefresh | None = None,
    **options: Unpack[VideoOptions],
) -> Iterator[OpenVideo]:
    """Lend the model and a KV cache to a sampler of your own, as an `OpenVideo` for a `with` block.

    The other keywords are those of `stream`. `frames` counts latent frames, whereas the commands' `--frames` counts
    video frames.

    batch:  the number of videos, by default the prompt's
    steps:  how often the sampler calls `step` on a chunk. `mean_steps` or a `verifier` needs it to skip tokens, and any
            further call computes every token
    """
    check_keywords("open_video", options, VideoOptions.__annotations__.keys() - SAMPLERS_OWN)
    method = as_skipping(as_method(verifier, None, refresh, mean_steps))
    if method.verifier is not None and steps is None:
        raise ValueError("mean_steps and a verifier need steps, the sampler's calls of `step` on each chunk")
    steps = 1 if steps is None else check_int("steps", steps, 1)
    if steps > TRAINING_STEPS:
        raise ValueError(f"steps must be at most {TRAINING_STEPS}; got {steps}")
    if batch is not None:
        options["seed"] = range(check_batch_size(check_int("batch", batch, 1)))
    request = check_request(model, prompt_embeds, **options)
    check_skipping(method, model, request)
    check_steps(method, request, steps)
    opened = OpenVideo(start_video(model, request), request, method, steps)
    try:
        yield opened
    finally:
        opened._open = False
        opened._video.close()
