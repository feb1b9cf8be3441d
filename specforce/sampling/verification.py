"""A verifier at work on one chunk: the state that it needs from step to step, and the lists of tokens that it makes."""

import math

import torch
from torch import Tensor

from .. import ops
from ..engine import ActiveTokens, ChunkDraft, Schedule, Step, StepOutput, Video, read_back
from ..verifiers.base import Draft, Verifier, checked_scores


class Verification:
    """A verifier's state within one chunk. The verifier itself has none, so rollouts may share it."""

    def __init__(self, video: Video, schedule: Schedule, verifier: Verifier) -> None:
        self.video = video
        self.verifier = verifier.for_steps(len(schedule.timesteps))
        self.tokens = video.window.chunk * video.layout.frame_tokens  # of a video
        self.steps = schedule.only(filter(self._has_tokens, range(1, len(schedule.timesteps) + 1)))
        self._scores = torch.zeros_like(video.all_tokens.mask, dtype=torch.float32)
        self._scored = 0  # the step whose scores those are
        self._first_scores: Tensor | None = None
        self._previous: Tensor | None = None
        self._hidden: Tensor | None = None

    def view(self, chunk: ChunkDraft, active: ActiveTokens, step: Step, output: StepOutput) -> Draft:
        """Return what the verifier sees of this step."""
        if self.verifier.reads_hidden and self._hidden is None:
            self._hidden = output.hidden.clone()
        elif self._hidden is not None:  # a committed token keeps its last hidden state
            ops.scatter_rows(output.hidden, output.index, self._hidden)
        draft = draft_of(chunk, active, step, self._previous, self._hidden)
        self._previous = draft.latents
        return draft._replace(first_scores=self._first_scores)

    def score(self, draft: Draft) -> Tensor:
        """Score the active tokens. A committed one keeps its score, in proportion to the threshold, for smoothing."""
        steps_since = range(self._scored + 1, draft.step + 1)
        committed = self._scores * math.prod(map(self.verifier.rescale, steps_since))
        self._scores = torch.where(draft.active, checked_scores(self.verifier, draft), committed)
        self._scored = draft.step
        if self._first_scores is None:
            self._first_scores = self._scores
        return self._scores

    def smooth_and_commit(self, scores: Tensor, draft: Draft, step: Step) -> ActiveTokens:
        """Return the tokens of the next step, as one list for the whole batch that all ranks agree on."""
        video = self.video
        left = self.verifier.commit(scores, draft)
        mask, index, counts = map(video.runner.agree, left)
        if video.batch > 1:
            _, index, _ = torch.ops.specforce.compact(mask.view(1, -1), video.kernels.backend)

        assert step.next_number is not None
        planned = self.verifier.remaining(step.next_number - 1, self.tokens)
        if planned is not None:  # a step plan needs no read from the device
            return ActiveTokens(mask, index, counts, [planned] * video.batch)
        return ActiveTokens(mask, index, counts, read_back(video, draft.step, draft.latents, counts))

    def _has_tokens(self, number: int) -> bool:
        """Whether the step with this number can have any tokens. A step plan may leave it out."""
        if number == 1:
            return True
        planned = self.verifier.remaining(number - 1, self.tokens)
        return planned is None or planned > 0


def draft_of(
    chunk: ChunkDraft, active: ActiveTokens, step: Step, previous: Tensor | None, hidden: Tensor | None
) -> Draft:
    video = chunk.video
    return Draft(
        step=step.number,
        frame=video.start - video.prefix_frames if video.is_aligned else None,
        latents=chunk.latents(),
        previous=previous,
        history=video.last_frame,
        active=active.mask,
        backend=video.config.backend,
        hidden=None if hidden is None else hidden.view(*active.mask.shape, -1),
    )
