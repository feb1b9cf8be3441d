"""A video whose sampling loop is the caller's. The calls on one chunk are its steps, and the last is its clean pass.

The previous chunk's timesteps are taken as the schedule. A chunk skips tokens only while its calls repeat them, and any
other call computes every token.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import NamedTuple, cast

from torch import Tensor

from ..engine import Generator, Request, Runner, Timestep, Video, lease, to_latents, to_tokens
from ..sampling.skipping import SkippingChunk, check_steps, level_of, start_skipping
from ..sampling.speculative import SpeculativeForcing
from .callers_window import CallersWindow, Placement
from .their_cache import Position
from .their_generator import Attention


class Steps(NamedTuple):
    """The calls that a chunk is expected to get."""

    timesteps: Sequence[float]
    clean_timestep: float = 0
    is_guess: bool = False  # learnt from a video's first chunk, which may have a schedule of its own


def steps_in(calls: Sequence[float], ends_with_clean_pass: bool) -> Steps | None:
    """Return the schedule in a chunk's timesteps, or None if they do not fall, as for prefix frames."""
    clean = calls[-1] if calls and ends_with_clean_pass else 0
    timesteps = list(itertools.takewhile(lambda timestep: timestep not in (0, clean), calls))
    falls = all(earlier > later for earlier, later in itertools.pairwise(timesteps))
    return Steps(timesteps, clean) if timesteps and falls else None


class CallersVideo(Video):
    """The specforce video, with its KV cache, that stands behind one of the caller's caches.

    expected:  the schedule, if it is known before the first chunk
    sigma_of:  maps a timestep to the sigma that the caller uses for it
    """

    def __init__(
        self,
        model: Generator,
        request: Request,
        method: SpeculativeForcing,
        expected: Steps | None,
        sigma_of: Callable[[float], float],
    ) -> None:
        super().__init__(Runner(model, lease(model, request.layout)), request.config)
        self.request = request
        self.method = method
        self.expected = expected
        self.sigma_of = sigma_of
        self.callers_window = cast(CallersWindow, self._history)
        self._calls: list[float] = []  # the current chunk's timesteps so far
        self._skipping: SkippingChunk | None = None
        self._newest_frame: Tensor | None = None
        self._prompt: Tensor | None = None

    def use_prompt(self, prompt: Tensor) -> None:
        """Attend to this prompt from now on. The keys of earlier frames stay as they are."""
        if prompt is not self._prompt and (self._prompt is None or not prompt.equal(self._prompt)):
            self.runner.write_prompt(prompt.expand(self.batch, -1, -1), range(self.batch))
            self._skipping = None  # its drafts were made under another prompt
        self._prompt = prompt

    def learnt_steps(self, ends_with_clean_pass: bool = True) -> Steps | None:
        """Return what the next chunk should expect, after the calls that the current one has had."""
        steps = steps_in(self._calls, ends_with_clean_pass)
        if steps is None or (self.is_first_chunk and self.expected):
            return self.expected
        return steps._replace(is_guess=self.is_first_chunk)

    def move_to(self, placement: Placement, attention: Attention, theirs: Position) -> Position:
        """Prepare for a call on these frames, and return the new indices of the caller's cache."""
        window = self.callers_window
        window.follow(theirs, placement.frames.start, attention)
        if placement == window.placement:
            return theirs
        position = window.move_to(placement, attention, theirs.pinned)
        self.restart_chunk()
        self._skipping = None
        if placement.frames.start > self.start and not window.is_rewrite:
            self._begin_chunk(placement.frames.start)
        return position

    def serve(self, latents: Tensor, timestep: Timestep) -> Tensor:
        """Return the flow for the call that `move_to` prepared. Latents and flow are [B, C, F, H, W]."""
        x = to_tokens(latents)
        level = level_of(timestep)
        is_clean = level == 0 or (self.expected is not None and level == self.expected.clean_timestep)
        is_whole_chunk = latents.shape[2] == self.window.chunk
        self._newest_frame = latents[:, :, -1:].float().clone()
        if not self.callers_window.is_rewrite:
            if not (self._calls or is_clean):
                self._skipping = self._start_skipping(is_whole_chunk)
            self._calls.append(level)

        if self._skipping is not None and self._is_expected_step(level):
            sigma = tuple(map(self.sigma_of, timestep)) if isinstance(timestep, tuple) else self.sigma_of(timestep)
            flow, _ = self._skipping.step(x, timestep, sigma)
        else:
            self._skipping = None
            segment = self.next_pass(x, timestep)._replace(clean=is_clean, keeps_output=is_clean)
            flow, _ = self.runner.run(segment, recurs=is_whole_chunk)
        return to_latents(flow.view_as(x), self.grid)

    def _begin_chunk(self, start: int) -> None:
        self.expected = self.learnt_steps()
        self._calls = []
        assert self._newest_frame is not None
        for track, frame in zip(self.tracks, self._newest_frame.split(1), strict=True):
            track.history.append(frame)
            track.start = start

    def _start_skipping(self, is_whole_chunk: bool) -> SkippingChunk | None:
        if not self.method.verifies(self):
            return None
        if self.expected is None:
            if self.is_first_chunk:
                cure = "give it full_first_chunk=True, or accelerate a pipeline that has a denoising_step_list"
                raise ValueError(f"the first chunk's steps are unknown, so its verifier cannot skip any: {cure}")
            return None
        if not is_whole_chunk:
            if self.is_first_chunk:  # a leading frame
                return None
            chunk = f"chunks of {self.window.chunk} frames, as the first call or num_frame_per_block has"
            raise ValueError(f"an accelerated generator skips tokens in {chunk}; got another length")
        steps = len(self.expected.timesteps)
        with suppress(ValueError) if self.expected.is_guess else nullcontext():
            check_steps(self.method, self.request, steps)
            return start_skipping(self.method, self, steps)
        return None

    def _is_expected_step(self, timestep: float) -> bool:
        """Return whether this is the schedule's next step.

        The first step computes every token anyway, so its timestep may change, as in video-to-video.
        """
        assert self._skipping is not None and self.expected is not None
        done = self._skipping.steps_done
        return done == 0 or (done < self._skipping.steps and timestep == self.expected.timesteps[done])
