"""Paying a shape's one-time costs before its first video."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from typing_extensions import Unpack

from .engine.arguments import blank_request, check_model, check_size
from .engine.draft import ChunkDraft
from .engine.generator import Generator, traits_of
from .engine.layout import Layout
from .engine.patches import to_latents
from .engine.request import Request
from .engine.ring import Ring
from .engine.runner import Runner
from .engine.schedule import FOUR_STEPS
from .engine.video import Video
from .generation import Options, pop_method, start_stream
from .method import Method
from .refresh.kv_refresh import ChunkRefresh, KVRefresh
from .rollout import inference, start_video
from .speculative import SpeculativeForcing
from .utils.keywords import check_keywords
from .utils.progress import tracked
from .verifiers import FixedBudget, TrainingFree

Task = Callable[[], object]
CONTENT = {"seed", "noise", "initial_latents", "conditioning"}  # keywords of `stream` that a warm-up has no use for


def warm_up(
    model: Generator, *, batch: int = 1, leading_frame: bool = False, tune: bool = False, **options: Unpack[Options]
) -> None:
    """Allocate the cache, compile the kernels, plan cuDNN and capture the graphs for videos of this shape.

    Without it, each cost is paid by the first chunk that meets it. The keywords are those of `stream`; `frames`
    matters only if the videos end before the window has been full for two chunks, or the window has no size. With a
    `verifier` or a `method` it prepares what that needs, and otherwise all that any could.

    leading_frame:  for videos whose `initial_latents` are one frame and then whole chunks
    tune:           on a Hopper card without a tuning record, first try the attention kernels, for at most 30 s
    """
    check_keywords("warm_up", options, Options.__annotations__.keys() - CONTENT)
    check_model(model)
    if not {"verifier", "method"} & options.keys():
        options["verifier"] = TrainingFree()  # its passes may have any size
    method = pop_method(options)
    if leading_frame:
        size = check_size("size", options.get("size"), traits_of(model).patch)
        options["initial_latents"] = torch.zeros((1, model.config.out_dim, 1, *size), device=model.device)
    warm_up_for(model, blank_request(model, batch, **options), method, tune)  # type: ignore[misc]


def warm_up_for(model: Generator, request: Request, method: Method, tune: bool = False) -> None:
    """The same for a request that has been checked."""
    method.check(model, request)
    layout = request.layout
    if tune and layout.kernels.alternatives:
        from .tuner import tune_once

        sizes = layout.heads, model.config.head_dim, layout.chunk_tokens // layout.batch
        tune_once(model.device, model.dtype, *sizes, layout.frames * layout.frame_tokens)
    request = replace(request, noise=None, conditioning=layout.history.blank(model, layout.size))
    if method.has_fixed_passes and _has_one_time_costs(layout):
        short = _shortened(request)
        with closing(start_stream(model, short, method)) as chunks:
            for _ in tracked(chunks, len(layout.chunk_starts(short.frames or 0)), "warming up", "chunk"):
                pass
    else:
        with closing(start_video(model, request)) as video:
            refresh = getattr(method, "refresh", None)
            _run(video.runner, _Rehearsal(video.runner, request, refresh, layout.batch).tasks())


def _has_one_time_costs(layout: Layout) -> bool:
    return layout.pads_rows or layout.kernels.backend == "triton"


def _enough_frames(layout: Layout) -> int:
    """Until the window is full, and then twice more: a relative window's first rotation is not merged."""
    if not issubclass(layout.history, Ring):  # nothing is rotated, and its clean passes are costly
        return layout.window_lengths * layout.window.chunk
    return (2 if layout.window.size is None else layout.window_lengths + 2) * layout.window.chunk


def _shortened(request: Request) -> Request:
    """It meets every pass that the whole request would. One switch on a full window stands for all the later ones."""
    end = request.given + _enough_frames(request.layout)
    prompts = {min(start, end): prompt for start, prompt in request.prompts.items()}
    frames = end + request.layout.window.chunk * (end in prompts)
    return replace(request, frames=min(frames, request.frames or frames), prompts=prompts)


def rehearse_mixes(runner: Runner, request: Request, refresh: KVRefresh | None) -> None:
    """The same for an engine: every number of streams, and a full house whose windows differ."""

    def tasks() -> Iterator[Task]:
        full = _Rehearsal(runner, request, refresh, request.layout.batch)
        yield from full.tasks()
        yield from full.staggered()
        for videos in reversed(range(1, request.layout.batch)):
            yield from _Rehearsal(runner, request, refresh, videos).tasks()

    _run(runner, tasks())
    with inference(runner.model):
        runner.workspace.cache.begin_video()


def _run(runner: Runner, tasks: Iterable[Task]) -> None:
    if _has_one_time_costs(runner.layout):
        with inference(runner.model):
            todo = list(tasks)
            for task in tracked(todo, len(todo), "warming up", "pass"):
                task()


class _Rehearsal:
    """Every kind of pass that a video can meet, as short videos that take turns on one workspace."""

    def __init__(self, runner: Runner, request: Request, refresh: KVRefresh | None, videos: int) -> None:
        self.refresh = refresh
        self.runner = runner
        self.layout = runner.layout
        self.request = replace(request, seeds=request.seeds[:videos])
        self.videos = videos
        self.prompt = request.prompts[0][:videos]
        self.tokens = self.request.noise_tokens(0, 0)
        self.rows = videos * self.tokens.shape[1]
        self.latents = to_latents(self.tokens, self.layout.grid, self.layout.traits.patch)
        enough = _enough_frames(self.layout)
        self.starts = self.layout.chunk_starts(min(enough, request.frames or enough))

    def tasks(self) -> Iterator[Task]:
        # Graphs share one memory pool, and smaller passes fit in what larger ones have left: merged passes go first.
        yield from self._stepped(merge=True)
        yield from self._stepped(merge=False)
        if issubclass(self.layout.history, Ring):  # else given frames and a switch have no passes of their own
            yield from self._given_and_switched()

    def staggered(self) -> Iterator[Task]:
        """Dense passes in which the first video is ahead of the others."""
        for merge in (True, False) if self.videos > 1 else ():
            for lead in self.starts[1:2] + self.starts[-2:-1]:  # before its sink is rotated, and after
                video = self._video(merge)
                video.tracks[0].start = lead
                for _ in range(min(2, len(self.starts) - self.starts.index(lead))):
                    yield partial(self._step, video, self.rows)
                    yield partial(self._step, video, self.rows)
                    yield partial(self._finish, video)

    def _stepped(self, merge: bool) -> Iterator[Task]:
        video = self._video(merge)
        yield partial(video.set_prompt, self.prompt)
        for number, start in enumerate(self.starts, 1):
            if start >= self.layout.lead:
                yield partial(self._step, video, self.rows)
                yield from () if merge else self._later_steps(video, number)
            yield partial(self._finish, video)

    def _later_steps(self, video: Video, number: int) -> Iterator[Task]:
        """Of the video's chunk `number`, from 1."""
        layout = self.layout
        yield partial(self._step, video, self.rows)
        if number <= 2 + layout.lead:
            yield partial(self._verify, video)
        if number == 1 + layout.lead and self.refresh is not None:
            yield partial(self._refresh, video, self.refresh)

        # A sparse pass depends on the window's length only once it is full, unless its kernel needs that on the host.
        is_just_full = layout.window.size is not None and number == layout.window_lengths
        needs_length = layout.kernels.attention.host_lengths and number <= layout.window_lengths
        has_own_buckets = layout.chunk_tokens > 1 and self.videos == layout.batch  # fewer videos use the same graphs
        if has_own_buckets and (number == 1 + layout.lead or is_just_full or needs_length):
            for rows in (*reversed(layout.row_buckets), 1):
                yield partial(self._step, video, min(rows, layout.chunk_tokens - 1))

    def _given_and_switched(self) -> Iterator[Task]:
        """A prompt switch runs eagerly, but each size of its rewrite has a cuDNN plan. The largest goes first."""
        prompt = self.prompt
        video = self._video(merge=True)
        for _ in self.starts[:-1]:
            yield partial(self._finish, video)
            yield video.write_pending
        yield partial(video.set_prompt, prompt, keep_sink=False)
        yield partial(video.set_prompt, prompt, keep_sink=True)

        if self.layout.has_few_window_lengths:
            filling = self._video(merge=True)
            for _ in self.starts[: self.layout.window_lengths - 1]:
                yield partial(self._finish, filling)
                yield partial(filling.set_prompt, prompt)

    def _video(self, merge: bool) -> Video:
        layout = self.layout
        tracks = [layout.history.new_track(row, layout, self.request.conditioning) for row in range(self.videos)]
        return Video(self.runner, replace(self.request.config, merge=merge), tracks)

    def _step(self, video: Video, rows: int) -> Tensor:
        return video.step(self.tokens, FOUR_STEPS.timesteps[0], video.first_rows(rows)).flow

    def _finish(self, video: Video) -> None:
        video.finish(self.latents[:, :, : len(self.layout.chunk_frames(video.tracks[0].start))])

    def _refresh(self, video: Video, refresh: KVRefresh) -> None:
        chunk = ChunkDraft(video, lambda step: self.tokens)
        chunk.draft.copy_(self.tokens)
        second_step = list(FOUR_STEPS)[1]
        ChunkRefresh(refresh, video).apply(chunk, video.first_rows(0), second_step)

    def _verify(self, video: Video) -> None:
        """Compile the kernels of the sampler and the verifiers. These thresholds and budgets commit nothing."""
        never = TrainingFree(-1, -1, full_first_chunk=False)
        method = SpeculativeForcing(FixedBudget(never, (1, 1, 1)) if video.start else never)
        method.denoise(video, partial(self.request.noise_tokens, video.start), FOUR_STEPS)
