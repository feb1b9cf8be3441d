"""Speculative Forcing: the steps of one chunk."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from . import ops
from .engine import ActiveTokens, Generator, Noise, Request, Schedule, Step, StepOutput, Video, read_back
from .method import Denoised, Method, Sampler
from .refresh import ChunkRefresh, KVRefresh
from .verifiers.base import Draft, Verifier, checked_scores


class SpeculativeSampler(Sampler):
    """It holds what a verifier needs from step to step, so that the verifier itself has no state."""

    def __init__(
        self, video: Video, noise: Noise, schedule: Schedule, verifier: Verifier, refresh: KVRefresh | None = None
    ) -> None:
        self.verifier = verifier = verifier.for_steps(len(schedule.timesteps))
        self.tokens = video.window.chunk * video.layout.frame_tokens  # of a video
        later = [k + 1 for k in range(1, len(schedule.timesteps)) if verifier.remaining(k, self.tokens) != 0]
        super().__init__(video, noise, schedule.only([1, *later]))
        self.refresh = refresh and ChunkRefresh(refresh, video)
        self.scores = torch.zeros_like(self.active.mask, dtype=torch.float32)
        self._scored = 0  # the step whose scores those are
        self._first_scores: Tensor | None = None
        self._previous: Tensor | None = None
        self._hidden: Tensor | None = None

    def forward(self, step: Step) -> StepOutput:
        if self.refresh:
            self.refresh.apply(self.chunk, self.active, step)  # committed tokens' keys follow the noise level
        return super().forward(step)  # only the active tokens run

    def select(self, step: Step, output: StepOutput) -> ActiveTokens:
        """Tokens that have converged leave. Each keeps its score, in proportion to the threshold, for the smoothing."""
        verifier = self.verifier
        draft = self.view(step, output)._replace(first_scores=self._first_scores)
        committed = self.scores * math.prod(map(verifier.rescale, range(self._scored + 1, step.number + 1)))
        self.scores = torch.where(draft.active, checked_scores(verifier, draft), committed)
        self._scored = step.number
        if self._first_scores is None:
            self._first_scores = self.scores
        if verifier.rejoins:
            self.chunk.bring_along(self.active)
        return self._packed(verifier.commit(self.scores, draft), draft, step)

    def view(self, step: Step, output: StepOutput) -> Draft:
        """What the verifier sees of this step."""
        if self.verifier.reads_hidden and self._hidden is None:
            self._hidden = output.hidden.clone()
        elif self._hidden is not None:  # a committed token keeps its last hidden state
            ops.scatter_rows(output.hidden, output.index, self._hidden)
        draft = draft_of(self, step, self._previous, self._hidden)
        self._previous = draft.latents
        return draft

    def _packed(self, left: ops.Commit, draft: Draft, step: Step) -> ActiveTokens:
        video = self.video
        mask, index, counts = map(video.runner.agree, left)
        known = self.verifier.remaining((step.next_number or 0) - 1, self.tokens)
        if video.batch > 1:
            _, index, _ = torch.ops.specforce.compact(mask.view(1, -1), video.kernels.backend)
        if known is not None:
            return ActiveTokens(mask, index, counts, [known] * video.batch)
        return ActiveTokens(mask, index, counts, read_back(video, draft.step, draft.latents, counts))


def draft_of(sampler: Sampler, step: Step, previous: Tensor | None, hidden: Tensor | None) -> Draft:
    video = sampler.video
    active = sampler.active.mask
    return Draft(
        step=step.number,
        frame=video.start - video.given if video.is_aligned else None,
        latents=sampler.chunk.latents(),
        previous=previous,
        history=video.last_frame,
        active=active,
        backend=video.config.backend,
        hidden=None if hidden is None else hidden.view(*active.shape, -1),
    )


@dataclass(frozen=True, eq=False)
class SpeculativeForcing(Method):
    """Commit each token once the verifier accepts it, and forward only the rest. Without one, run every step."""

    serves_streams = True
    verifier: Verifier | None
    refresh: KVRefresh | None = None

    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        if self.verifier is None or (video.is_first_chunk and self.verifier.full_first_chunk):
            return Sampler(video, noise, schedule).run()
        return self.sampler(video, noise, schedule, self.verifier).run()

    def sampler(self, video: Video, noise: Noise, schedule: Schedule, verifier: Verifier) -> Sampler:
        return SpeculativeSampler(video, noise, schedule, verifier, self.refresh)

    @property
    def needs_one_position(self) -> bool:
        return self.verifier is not None and self.verifier.reads_frame

    @property
    def has_fixed_passes(self) -> bool:
        return self.verifier is None or self.verifier.has_budget

    def check(self, model: Generator, request: Request) -> None:
        if self.verifier is not None:
            layout = request.layout
            schedule = request.config.schedule
            self.verifier.check(layout.batch, request.new_frames, layout.grid, schedule.steps)
            self.verifier.check_model(model)
            self.verifier.for_steps(len(schedule.timesteps))  # it raises if a budget is too large
            if self.refresh is not None:
                is_first_verified = request.given or not self.verifier.full_first_chunk
                first = schedule.for_chunk(request.given, request.given)
                self.refresh.check(model, request, [schedule, *([first] if is_first_verified else [])])
