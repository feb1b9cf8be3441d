"""A batch of videos in progress: their tracks, their prompts and their history."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .conditioning import Conditioning
from .history import History
from .passes import Pass
from .placement import Placement
from .retrieved_memory import RetrievedMemory
from .ring import Ring
from .runner import Runner, Work
from .tokens import ActiveTokens, StepOutput, first_tokens, packed
from .track import Track, last_frames, new_track
from .workspace import release


class Video:
    """A batch of videos in progress. A method calls `step` on any rows of the current chunk, and `finish` closes it.

    tracks:      the videos, by ascending row of the cache. By default a new one starts in every row
    merge:       run a chunk's clean pass together with the next chunk's first step
    clean_pass:  False keeps the keys of each token's last step as history
    given:       how many frames head the video
    context_timestep:  that of the clean passes, except for given frames' own, which is 0. For a
                       retrieved memory, 0 stands for the model's own
    drops_failed:      a draft that is not finite marks its track, and raises nothing
    """

    def __init__(
        self,
        runner: Runner,
        tracks: Sequence[Track] | None = None,
        *,
        merge: bool = True,
        clean_pass: bool = True,
        given: int = 0,
        context_timestep: float = 0,
        conditioning: Conditioning | None = None,
        drops_failed: bool = False,
    ) -> None:
        self.runner = runner
        self.model = runner.model
        self.layout = runner.layout
        self.grid = self.layout.grid
        self.window = self.layout.window
        self.kernels = self.layout.kernels
        self.merge = merge
        self.given = given
        self.drops_failed = drops_failed
        if tracks is None:
            tracks = [new_track(row, self.layout, conditioning) for row in range(self.layout.batch)]
            runner.workspace.cache.begin_video()
        self.tracks = list(tracks)
        self.batch = len(self.tracks)
        self.all_tokens = self.first_rows(self.batch * self.window.chunk * self.layout.frame_tokens)

        self.memory: dict[object, Any] = {}  # what a method keeps from chunk to chunk, under itself
        self.followers: list[Video] = []  # other models' views of this video: they get its prompts and chunks
        self._placement: Placement | None = None  # of the current chunk, once it has had a step
        self._history: History
        if (memory := self.layout.traits.memory) is None:
            self._history = Ring(runner, self.tracks, clean_pass, given, float(context_timestep))
        else:
            memory = memory._replace(timestep=float(context_timestep or memory.timestep))
            self._history = RetrievedMemory(runner, self.tracks, memory)

    @property
    def begun(self) -> bool:
        """Whether the current chunk has had a step."""
        return self._placement is not None

    @property
    def placement(self) -> Placement:
        assert self._placement is not None, "the chunk has had no step"
        return self._placement

    @property
    def is_first_chunk(self) -> bool:
        """A video's first chunk shares its passes only with other first chunks."""
        return self.tracks[0].start == 0

    @property
    def last_frame(self) -> Tensor | None:
        """Each video's last clean frame, [B, C, 1, H, W]."""
        return None if self.is_first_chunk else last_frames(self.tracks, 1)

    @property
    def is_aligned(self) -> bool:
        """Whether all videos are at one position. The next four properties need that."""
        return len({track.start for track in self.tracks}) == 1

    @property
    def start(self) -> int:
        """The current chunk's first frame."""
        if not self.is_aligned:
            raise ValueError(f"the videos have no common position; they are at {[t.start for t in self.tracks]}")
        return self.tracks[0].start

    @property
    def chunk_frames(self) -> range:
        return self.layout.chunk_frames(self.start)

    @property
    def kv_len(self) -> int:
        """The keys that each video's current chunk sees."""
        return max(self._history.kv_lens())

    @property
    def history(self) -> Sequence[Tensor]:
        """Copies of the window's clean frames, each [B, C, 1, H, W]."""
        return last_frames(self.tracks, self.window.live(self.start)).split(1, 2) if self.start else ()

    def set_prompt(self, prompt: Tensor, keep_sink: bool = True, only: Sequence[int] | None = None) -> None:
        """Use prompt [B, L, text_dim] from the current chunk on.

        only:  the videos that switch, which must be at one position. The others are not touched
        """
        for follower in self.followers:
            follower.set_prompt(prompt, keep_sink, only)
        self.prompt = prompt
        tracks = self.tracks if only is None else [self.tracks[b] for b in only]
        if only is not None:
            prompt = torch.cat([prompt.expand(self.batch, -1, -1)[b : b + 1] for b in only])
        self._history.set_prompt(tracks, prompt, keep_sink)

    def step(self, x: Tensor, timestep: float, active: ActiveTokens) -> StepOutput:
        """Run the active rows of tokens x [B, N, 4C]. A chunk's first step must take them all."""
        total = self.all_tokens.total
        is_dense = active.total == total
        if not (self.begun or is_dense):
            raise ValueError(f"a chunk's first step must run all {total} tokens; got {active.total}")

        history = self._history
        placement = self._placement or history.open_chunk()
        work = self._work(x, placement, timestep, None if is_dense else active)
        self._placement = placement.revisited()
        if history.pending and not (self.merge and history.can_merge(history.pending)):
            history.write_pending()
        segments = [work] if history.pending is None else [history.pending, work]
        history.pending = None
        flow, hidden = self.runner.run(*segments)
        rows = min(flow.shape[1], total)  # the row buckets are those of a whole cache's videos
        return StepOutput(flow[:, :rows], hidden[:, :rows], active.index[:, :rows])

    def finish(self, latents: Tensor) -> None:
        """Close the chunk with its latents [B, C, F, H, W]."""
        for follower in self.followers:
            follower.finish(latents)
        self._history.close_chunk(latents, self._placement)
        for track, own in zip(self.tracks, latents.split(1), strict=True):
            track.history.extend(own.split(1, 2))
            track.start = self.layout.chunk_frames(track.start).stop
        self._placement = None

    def write_pending(self) -> None:
        """Run the clean pass or the memory pass that the current chunk still needs, as a pass of its own."""
        self._history.write_pending()

    def saturation(self) -> Tensor | None:
        """The share of an 8-bit cache's numbers that have not fitted their scale so far."""
        return self.runner.workspace.cache.saturation()

    def close(self) -> None:
        saturation = None if self.is_first_chunk else self.saturation()
        for video in (self, *self.followers):
            release(video.model, video.runner.workspace)
        if saturation is not None and (share := float(saturation)):
            cause = "they exceeded the scales that the first chunk set"
            warnings.warn(f"{100 * share:.2g} % of the 8-bit cache's numbers saturated: {cause}", stacklevel=2)

    def select(self, mask: Tensor) -> ActiveTokens:
        """The tokens of a mask [B, F, H/2, W/2]. Reads their counts back from the device."""
        mask, index, _ = torch.ops.specforce.compact(self.runner.agree(mask).reshape(1, -1), self.kernels.backend)
        counts = mask.view(self.batch, -1).sum(1, dtype=torch.int32)
        return ActiveTokens(mask.view_as(self.all_tokens.mask), index, counts, counts.tolist())

    def first_rows(self, total: int) -> ActiveTokens:
        """The chunk's first `total` tokens, for warming up and timing a pass of that size."""
        return first_tokens((self.batch, self.window.chunk, *self.grid), total, self.layout.device)

    def open_pass(self, x: Tensor, timestep: float) -> Pass:
        """A pass on all tokens x of the current chunk, for a method that runs blocks of its own."""
        return self.runner.open_pass(self._work(x, self.placement, timestep))

    def step_modulation(self, timestep: float) -> Tensor:
        """That of a step on the current chunk: one entry, or those that `placement.frame_of_row` picks from."""
        return self.runner.segment_modulation(timestep, self._history.actions)

    def _work(self, x: Tensor, placement: Placement, timestep: float, active: ActiveTokens | None = None) -> Work:
        return Work(packed(x), placement, self._history.kv_lens(), timestep, active, actions=self._history.actions)
