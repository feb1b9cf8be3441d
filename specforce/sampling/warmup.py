"""Paying a shape's one-time costs before its first video."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..engine import (
    Generator,
    Layout,
    Request,
    Ring,
    Runner,
    Schedule,
    Video,
    blank_request,
    check_model,
    check_size,
    traits_of,
)
from ..utils.arithmetic import cdiv
from ..utils.checks import check_keywords
from ..utils.keywords import shows_keywords
from ..utils.progress import tracked
from ..verifiers import FixedBudget, TrainingFree
from .generate import DEFAULTS, Options, pop_method
from .refresh import KVRefresh
from .rollout import Rollout, inference, next_chunks, start_video
from .sampler import Denoised, Method, Noise, Sampler
from .speculative import SpeculativeForcing

CONTENT = {"seed", "noise", "initial_latents", "conditioning"}  # keywords of `stream` that a warm-up has no use for


@shows_keywords(Options, DEFAULTS, without=CONTENT)
def warm_up(
    model: Generator, *, batch: int = 1, leading_frame: bool = False, tune: bool = False, **options: Unpack[Options]
) -> None:
    """Pay the one-time costs for videos of this shape: KV cache, kernel compilation, cuDNN plans and CUDA graphs.

    Without a warm-up, each cost is paid by the first chunk that meets it. With `mean_steps`, a `verifier` or a `method`
    it prepares what that needs, and otherwise all that any could.

    The other keywords are those of `stream`. `frames` counts latent frames, whereas the commands' `--frames` counts
    video frames. It matters only if the videos end before the window has been full for two chunks, or if the window
    has no size.

    batch:          the number of videos
    leading_frame:  warm up for videos whose `initial_latents` are one frame and then whole chunks
    tune:           on a Hopper GPU without a tuning record, first try the attention kernels, for at most 30 s
    """
    check_keywords("warm_up", options, Options.__annotations__.keys() - CONTENT)
    check_model(model)
    if not {"mean_steps", "verifier", "method"} & options.keys():
        options["verifier"] = TrainingFree()  # its passes may have any size
    method = pop_method(options)
    if leading_frame:
        size = check_size("size", options.get("size"), traits_of(model).patch)
        options["initial_latents"] = torch.zeros((1, model.config.out_dim, 1, *size), device=model.device)
    warm_up_for(model, blank_request(model, batch, **options), method, tune)  # type: ignore[misc]


def warm_up_for(model: Generator, request: Request, method: Method, tune: bool = False) -> None:
    """Do what `warm_up` does, for a request that has been checked already."""
    method.check(model, request)
    layout = request.layout
    if tune:
        tune_for(model, layout)
    request = replace(request, noise=None, conditioning=layout.history.blank(model, layout.size))
    videos = [_Rehearsal(_shortened(request), method)] if method.has_fixed_passes else _every_kind(request, method)
    with closing(start_video(model, request)) as video:
        _play(video.runner, videos)


def tune_for(model: Generator, layout: Layout) -> None:
    """Try the attention kernels that `auto` chooses among, unless this GPU has a tuning record."""
    if layout.kernels.alternatives:
        from ..tuner import tune_once

        sizes = layout.heads, model.config.head_dim, layout.chunk_tokens // layout.batch
        tune_once(model.device, model.dtype, *sizes, layout.frames * layout.frame_tokens)


def run_every_bucket(video: Video, x: Tensor, timestep: float) -> None:
    """Run a pass of each padded row count on a chunk that has had its first step. The largest goes first."""
    layout = video.layout
    if layout.chunk_tokens > 1:
        for rows in (*reversed(layout.row_buckets), 1):
            video.step(x, timestep, video.first_rows(min(rows, layout.chunk_tokens - 1)))


def warm_up_mixes(runner: Runner, request: Request, method: Method) -> None:
    """Warm up an `Engine`: a full batch, one whose first video is ahead of the others, and every smaller batch."""
    layout = request.layout
    videos = _every_kind(request, method)
    starts = layout.chunk_starts(_shortened(request).frames or 0)
    if layout.batch > 1:
        for rehearsal in videos[:2]:
            dense = rehearsal._replace(method=_AnyPass(sweeps=False))
            leads = starts[1:2] + starts[-2:-1]  # before and after its sink is first rotated
            videos += [dense._replace(lead=lead) for lead in leads]
    for count in reversed(range(1, layout.batch)):  # their sparse passes are those of a full batch
        fewer = replace(request, seeds=request.seeds[:count], prompts={0: request.prompts[0][:count]})
        videos += _every_kind(fewer, method, sweeps=False)
    _play(runner, videos)
    with inference(runner.model):
        runner.workspace.cache.begin_video()


class _Rehearsal(NamedTuple):
    """A short video that is generated only to warm up."""

    request: Request
    method: Method
    lead: int = 0  # the frame at which the batch's first video starts


def _play(runner: Runner, videos: list[_Rehearsal]) -> None:
    layout = runner.layout
    if not (layout.pads_rows or layout.kernels.backend == "triton"):  # nothing is slower the first time
        return
    for request, method, lead in tracked(videos, len(videos), "warming up", "video"):
        tracks = [layout.history.new_track(entry, layout, request.conditioning) for entry in range(len(request.seeds))]
        tracks[0].start = lead
        with inference(runner.model):
            runner.workspace.cache.begin_video()
            video = Video(runner, request.config, tracks, prefix_frames=request.prefix_frames)
            method.begin(video, request)
        progress = Rollout(request, tracks)
        while not progress.is_finished:
            next_chunks(video, [progress], method)


def _shortened(request: Request) -> Request:
    """Return a shorter request that meets every kind of pass that the whole one would.

    One prompt switch on a full window stands for all the later ones.
    """
    layout = request.layout
    chunk = layout.window.chunk
    chunks = layout.window_lengths
    if issubclass(layout.history, Ring):  # twice more, since a relative window's first rotation is not merged
        chunks = 2 if layout.window.size is None else chunks + 2
    end = request.prefix_frames + chunks * chunk
    prompts = {min(start, end): prompt for start, prompt in request.prompts.items()}
    frames = end + chunk if end in prompts else end
    return replace(request, frames=min(frames, request.frames or frames), prompts=prompts)


def _every_kind(request: Request, method: Method, sweeps: bool = True) -> list[_Rehearsal]:
    """Return rehearsals of every pass that a video of this shape can meet.

    The largest passes go first, because smaller CUDA graphs fit in the memory of larger ones.
    """
    layout = request.layout
    prompt = request.prompts[0]
    plain = _shortened(replace(request, prompts={0: prompt}))
    dense = _AnyPass(sweeps=False)

    def configured(request: Request, **changes: Any) -> Request:
        return replace(request, config=replace(request.config, **changes))

    thorough = _AnyPass(sweeps, verifies=True, refresh=getattr(method, "refresh", None))
    videos = [_Rehearsal(configured(plain, merge=True), dense), _Rehearsal(configured(plain, merge=False), thorough)]
    starts = layout.chunk_starts(plain.frames or 0)
    if issubclass(layout.history, Ring) and starts[1:]:
        prefix = torch.zeros((len(prompt), request.channels, starts[-1], *layout.size), device=layout.device)
        with_prefix = replace(plain, initial=prefix)
        videos += [_Rehearsal(configured(with_prefix, merge=merge), dense) for merge in (True, False)]

        # A switch runs eagerly, but each size of its rewrite has a cuDNN plan.
        early = starts[: layout.window_lengths] if layout.has_few_window_lengths else [0]
        for keep_sink, switches in ((False, [0, starts[-1]]), (True, [*early, starts[-1]])):
            switched = replace(with_prefix, prompts=dict.fromkeys(switches, prompt))
            videos += [_Rehearsal(configured(switched, keep_sink=keep_sink), dense)]
    return videos


@dataclass(frozen=True, eq=False)
class _AnyPass(Method):
    """A stand-in for a method whose passes may have any size.

    sweeps:    run a pass of each row bucket
    verifies:  run the kernels of the verifiers and of the `refresh` too
    """

    sweeps: bool
    verifies: bool = False
    refresh: KVRefresh | None = None

    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        layout = video.layout
        number = cdiv(video.tracks[0].start, layout.window.chunk)  # from 0
        steps = list(schedule)
        denoised = Sampler(video, noise, schedule.only(range(1, min(2, len(steps)) + 1))).run()
        if self.verifies and number <= 1:
            never = TrainingFree(-1, -1, full_first_chunk=False)
            nearly_all = FixedBudget.for_mean_steps(never, max(len(steps) - 0.5, 1), len(steps))
            SpeculativeForcing(nearly_all if number else never, self.refresh).denoise(video, noise, schedule)

        # A sparse pass depends on the window's length only once it is full, unless its kernel needs that on the host.
        is_just_full = layout.window.size is not None and number + 1 == layout.window_lengths
        needs_length = layout.kernels.attention.host_lengths and number < layout.window_lengths
        if self.sweeps and (number == layout.lead or is_just_full or needs_length):
            run_every_bucket(video, noise(0), steps[0].timestep)
        return denoised
