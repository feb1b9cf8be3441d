"""A batch of videos in progress, and the sampler's state within their chunk, which is float32 for any model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .conditioning import Conditioning
from .config import EngineConfig
from .history import Track, last_frames
from .merged_pass import with_deferred_clean_pass
from .runner import Pass, Runner
from .schedule import Step
from .segments import ActiveTokens, Segment, StepOutput, packed, to_latents
from .workspace import release

Noise = Callable[[int], Tensor]  # noise(k): the tokens [B, N, 4C] that make the input of step k + 1
Timestep = float | tuple[float, ...]  # one for all tokens, or one for each frame of each video


class Video:
    """A batch of videos in progress. A method calls `step` on any rows of the current chunk, and `finish` closes it.

    tracks:         the videos, by ascending batch entry of the cache. By default a new one starts in every entry
    prefix_frames:  how many of the video's first frames come from the caller
    drops_failed:   a draft that is not finite marks its track as failed, and raises nothing
    """

    def __init__(
        self,
        runner: Runner,
        config: EngineConfig,
        tracks: Sequence[Track] | None = None,
        *,
        prefix_frames: int = 0,
        conditioning: Conditioning | None = None,
        drops_failed: bool = False,
    ) -> None:
        self.runner = runner
        self.config = config
        self.model = runner.model
        self.layout = layout = runner.layout
        self.grid = layout.grid
        self.window = layout.window
        self.kernels = layout.kernels
        self.prefix_frames = prefix_frames
        self.drops_failed = drops_failed
        if tracks is None:
            tracks = [layout.history.new_track(entry, layout, conditioning) for entry in range(layout.batch)]
            runner.workspace.cache.begin_video()
        self.tracks = list(tracks)
        self.batch = len(self.tracks)
        self.all_tokens = self.first_rows(self.batch * self.window.chunk * layout.frame_tokens)

        self.memory: dict[object, Any] = {}  # what a method keeps from chunk to chunk, under itself
        self.followers: list[Video] = []  # other models' views of this video: they get its prompts and chunks
        self._segment: Segment | None = None
        self._history = layout.history(runner, self.tracks, config, prefix_frames)

    @property
    def begun(self) -> bool:
        """Whether the current chunk has had a step."""
        return self._segment is not None

    @property
    def segment(self) -> Segment:
        """The current chunk's segment, with its tokens' cache slots and RoPE angles."""
        assert self._segment is not None, "the chunk has had no step"
        return self._segment

    @property
    def is_first_chunk(self) -> bool:
        """Whether this is the videos' first chunk. A first chunk shares its passes only with other first chunks."""
        return self.tracks[0].start == 0

    @property
    def last_frame(self) -> Tensor | None:
        """Each video's last clean frame, [B, C, 1, H, W]."""
        return None if self.is_first_chunk else last_frames(self.tracks, 1)

    @property
    def is_aligned(self) -> bool:
        """Whether all videos are at the same frame, which `start`, `chunk_frames`, `kv_len` and `history` need."""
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
        """The number of keys that each video's current chunk attends to."""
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

    def step(self, x: Tensor, timestep: Timestep, active: ActiveTokens) -> StepOutput:
        """Run the active rows of tokens x [B, N, 4C]. A chunk's first step must take them all."""
        total = self.all_tokens.total
        is_dense = active.total == total
        if not (self.begun or is_dense):
            raise ValueError(f"a chunk's first step must run all {total} tokens; got {active.total}")

        work = self.next_pass(x, timestep)._replace(active=None if is_dense else active)
        segments = with_deferred_clean_pass(self._history, work, self.config.merge)
        flow, hidden = self.runner.run(*segments)
        rows = min(flow.shape[1], total)  # row buckets are sized for a full batch, and may exceed these videos
        return StepOutput(flow[:, :rows], hidden[:, :rows], active.index[:, :rows])

    def finish(self, latents: Tensor) -> None:
        """Close the chunk with its latents [B, C, F, H, W]."""
        for follower in self.followers:
            follower.finish(latents)
        self._history.close_chunk(latents, self._segment)
        for track, own in zip(self.tracks, latents.split(1), strict=True):
            track.history.extend(own.split(1, 2))
            track.start = self.layout.chunk_frames(track.start).stop
        self._segment = None

    def restart_chunk(self) -> None:
        """Forget the current chunk's steps. Its next first step writes all their keys again."""
        self._segment = None

    def write_pending(self) -> None:
        """Run the clean pass that the current chunk still needs, as a pass of its own."""
        self._history.write_pending()

    def saturation(self) -> Tensor | None:
        """Return the share of an 8-bit cache's numbers that have not fitted their scale so far."""
        return self.runner.workspace.cache.saturation()

    def close(self) -> None:
        for video in (self, *self.followers):
            release(video.model, video.runner.workspace)

    def select(self, mask: Tensor) -> ActiveTokens:
        """Return the tokens of a mask [B, F, H/2, W/2]. This reads their counts back from the device."""
        mask, index, _ = torch.ops.specforce.compact(self.runner.agree(mask).reshape(1, -1), self.kernels.backend)
        counts = mask.view(self.batch, -1).sum(1, dtype=torch.int32)
        return ActiveTokens(mask.view_as(self.all_tokens.mask), index, counts, counts.tolist())

    def first_rows(self, total: int) -> ActiveTokens:
        """Return the chunk's first `total` tokens, for warming up and timing a pass of that size."""
        tokens = self.window.chunk * self.layout.frame_tokens
        places = torch.arange(self.batch * tokens, dtype=torch.int32, device=self.layout.device)[None]
        mask = (places < total).view(self.batch, self.window.chunk, *self.grid)
        counts = [min(max(total - b * tokens, 0), tokens) for b in range(self.batch)]
        return ActiveTokens(mask, places.where(places < total, -1), mask.sum((1, 2, 3), dtype=torch.int32), counts)

    def open_pass(self, x: Tensor, timestep: float) -> Pass:
        """Return a `Pass` on all tokens x of the current chunk, for a method that runs the model's blocks itself."""
        return self.runner.open_pass(self.with_inputs(self.segment, x, timestep))

    def modulation(self, timestep: float) -> Tensor:
        """Return the modulation for a step on the current chunk: one entry, or those that `entry_of_row` picks from."""
        return self._history.modulation(timestep)

    def next_pass(self, x: Tensor, timestep: Timestep) -> Segment:
        """Return the segment of a pass on all tokens x of the current chunk, which has then begun."""
        segment = self._segment or self._history.open_chunk()
        work = self.with_inputs(segment, x, timestep)
        self._segment = self._history.revisited(segment)
        return work

    def with_inputs(self, segment: Segment, x: Tensor, timestep: Timestep) -> Segment:
        """Give a segment of the current chunk its tokens x, their modulation, and the keys that they see."""
        segment = segment._replace(tokens=packed(x), kv_lens=self._history.kv_lens())
        if not isinstance(timestep, tuple):
            return segment._replace(modulation=self.modulation(timestep))
        if segment.entry_of_row is not None:
            raise ValueError(f"{type(self.model).__name__} takes one timestep for all frames; got {list(timestep)}")
        rows = torch.arange(segment.rows, device=x.device)[None]
        return segment._replace(
            modulation=torch.cat([self.modulation(each) for each in timestep]),
            entry_of_row=rows // self.layout.frame_tokens,
        )


class ChunkDraft:
    """Every token's latest estimate of its clean value, and its input for the next step."""

    def __init__(self, video: Video, noise: Noise) -> None:
        self.video = video
        self.euler = video.layout.traits.euler  # follow the flow to the next noise level, with no fresh noise
        self.noise = noise
        self.noisy = noise(0)
        self.latest_noise = self.noisy  # from which the next step's input is made
        self._noise_sigmas = [1.0]  # of each input so far
        self.draft = torch.empty_like(self.noisy)
        self.depths = torch.zeros_like(video.all_tokens.mask, dtype=torch.int64)

    def update(self, output: StepOutput, active: ActiveTokens, step: Step) -> None:
        """Form the active tokens' drafts from their flow. Unless the step is the last, form their next input."""
        self.depths += active.mask
        noise = None
        self._noise_sigmas.append(step.next_sigma or 0)
        if step.next_number and not self.euler:
            self.latest_noise = self.noise(step.next_number - 1)
            noise = packed(self.latest_noise)
        rows = packed(self.noisy), packed(self.draft), output.flow, output.index
        backend = self.video.kernels.backend
        ops.draft_update(*rows, step.sigma, noise=noise, next_sigma=step.next_sigma, euler=self.euler, backend=backend)

    def renoised(self) -> Tensor:
        """Return the next step's input as it would be for every token, the committed ones included."""
        return torch.lerp(self.draft, self.latest_noise, self._noise_sigmas[-1])

    def bring_along(self, active: ActiveTokens) -> None:
        """Give the tokens that skipped this step their next input too, so they may rejoin. Call it after `update`."""
        before, now = self._noise_sigmas[-2:]
        if self.euler:
            remaining_noise = now / before if before else 0
            others = torch.lerp(self.draft, self.noisy, remaining_noise)
        else:
            others = self.renoised()
        self.noisy = torch.where(active.mask.view(len(others), -1, 1), self.noisy, others)

    def latents(self) -> Tensor:
        """Return a copy of the draft, as latents [B, C, F, H, W]."""
        return to_latents(self.draft, self.video.grid, self.video.layout.traits.patch)


def read_back(video: Video, step: int, draft: Tensor, *counts: Tensor) -> list[int]:
    """Read `counts` back from the device, in a step's only sync, and check that each video's draft is finite.

    A draft that is not finite raises FloatingPointError, or marks its track if the video `drops_failed`.
    """
    values = torch.cat([draft.isfinite().reshape(video.batch, -1).all(1), *counts]).tolist()
    for track, is_finite in zip(video.tracks, values, strict=False):
        if is_finite or track.failure is not None:
            continue
        frames = video.layout.chunk_frames(track.start)
        error = FloatingPointError(
            f"the draft of frames {frames[0]} to {frames[-1]} holds NaN or infinity after step {step}; "
            "check the prompt, the noise and the weights, and prefer bfloat16 to float16, which overflows"
        )
        if not video.drops_failed:
            raise error
        track.failure = error
    return values[video.batch :]
