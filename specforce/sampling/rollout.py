"""The one loop over chunks. `generate` and `stream` run it on one request, and an `Engine` on many at once."""

from collections import abc
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ..engine import Generator, Request, Runner, Track, Video, lease
from ..engine.parallel import SharedRunner, check_same
from ..utils.arithmetic import cdiv
from ..utils.description import weights_digest
from ..utils.ranges import named_range
from .sampler import Denoised, Method


@dataclass(frozen=True)
class Chunk:
    """Some frames of every video in the batch. The tensors are the caller's to keep."""

    latents: Tensor  # float32 [B, C, F, H, W]
    depths: Tensor  # int64 [B, F, H/2, W/2], how often the generator computed each token; 0 in prefix frames
    start: int  # its first frame
    cheap_passes: float = 0  # per video: the passes of a method's predictor or drafter
    frames: Tensor | None = None  # from a Pipeline: uint8 [B, T, H, W, 3] on the CPU
    saturation: Tensor | None = None  # with attention="int8": the share of numbers that have not fitted so far, 0-d


@dataclass(eq=False)
class Rollout:
    """A request in progress. Its videos started together."""

    request: Request
    tracks: list[Track]
    prompt: Tensor | None = None  # the one in effect

    @property
    def start(self) -> int:
        return self.tracks[0].start

    @property
    def is_finished(self) -> bool:
        return self.request.frames is not None and self.start >= self.request.frames

    def update_prompt(self, video: Video) -> None:
        """Switch to the prompt that takes effect with this chunk, if any. A live switch beats a scheduled one."""
        request = self.request
        prompt = request.switches.pop() if request.switches else request.prompts.get(self.start)
        if request.config.ranks > 1 and self.start:
            switch = {"the prompt that is switched to": prompt, "its text": prompt is None or request.texts.get(prompt)}
            check_same(switch, request.config.group, request.layout.device)
        if prompt is not None:
            first = video.tracks.index(self.tracks[0])
            switching = [first + b for b in request.switching_videos(self.prompt, prompt)]
            video.set_prompt(prompt, request.config.keep_sink, only=switching)
            self.prompt = prompt


@contextmanager
def inference(model: Generator) -> abc.Iterator[None]:
    """Enter inference mode with autocast off, whatever the caller's modes are. Never hold this across a `yield`."""
    with torch.inference_mode(), torch.autocast("cuda" if model.device.type == "cuda" else "cpu", enabled=False):
        yield


def start_video(model: Generator, request: Request) -> Video:
    """Return an empty video on a leased workspace, which its `close` gives back."""
    with inference(model):
        if request.config.ranks == 1:
            runner = Runner(model, lease(model, request.layout))
        else:
            weights = {"the dtype": str(model.dtype), "the config": model.config, "the weights": weights_digest(model)}
            check_same(request.summary() | weights, request.config.group, model.device)
            runner = SharedRunner(model, lease(model, request.layout), request.config.group)
        return Video(runner, request.config, prefix_frames=request.prefix_frames, conditioning=request.conditioning)


def rollout(video: Video, request: Request, method: Method) -> abc.Generator[Chunk, None, None]:
    """Yield the request's chunks, and close the video when it ends or is closed."""
    try:
        with inference(video.model):
            method.begin(video, request)
        progress = Rollout(request, video.tracks)
        while not progress.is_finished:
            yield from next_chunks(video, [progress], method)
    finally:
        video.close()


def next_chunks(video: Video, rollouts: abc.Sequence[Rollout], method: Method) -> list[Chunk]:
    """Make the next chunk of each rollout, in shared passes. `video` has their tracks, in the same order."""
    model = video.model
    starts = [each.start for each in rollouts]
    numbers = ", ".join(str(cdiv(start, video.window.chunk)) for start in starts)
    with inference(model), named_range(f"chunk {numbers}", model.device):
        check_weights(video)
        for each in rollouts:
            each.update_prompt(video)
        is_prefix = starts[0] < video.prefix_frames
        made = _prefix_chunk(video, rollouts[0].request) if is_prefix else _denoise(video, rollouts, method)
        video.finish(made.latents)
    sizes = [len(each.tracks) for each in rollouts]
    return [
        Chunk(latents.clone(), depths.clone(), start, made.cheap_passes, None, video.saturation())
        for latents, depths, start in zip(made.latents.split(sizes), made.depths.split(sizes), starts, strict=True)
    ]


def check_weights(video: Video) -> None:
    if video.runner.has_old_weights():
        raise RuntimeError("the model's weights have changed under a video in progress, whose keys the old ones made")


def _prefix_chunk(video: Video, request: Request) -> Denoised:
    assert request.initial is not None
    latents = request.initial.narrow(2, video.start, len(video.chunk_frames))
    depths = latents.new_zeros((video.batch, latents.shape[2], *video.grid), dtype=torch.int64)
    return Denoised(latents, depths)


def _denoise(video: Video, rollouts: abc.Sequence[Rollout], method: Method) -> Denoised:
    def noise(step: int) -> Tensor:
        return torch.cat([each.request.noise_tokens(each.start, step) for each in rollouts])

    first = rollouts[0]
    return method.denoise(video, noise, first.request.config.schedule.for_chunk(first.start, video.prefix_frames))
