"""Samplers that run every token and save no time: for the oracle, for labels, and for judging what stale keys cost."""

from ..engine import ActiveTokens, ChunkDraft, Noise, Schedule, Step, StepOutput, Video
from ..verifiers.base import Draft, Verifier
from .sampler import Denoised, Sampler
from .speculative import SpeculativeForcing, speculative_forcing
from .verification import Verification, draft_of


class DenseRun(Sampler):
    """A run of every step on every token, made by the constructor.

    Each of its `drafts` includes that step's hidden state, and the last step's draft.
    """

    def __init__(self, video: Video, noise: Noise, schedule: Schedule) -> None:
        super().__init__(video, noise, schedule)
        self.schedule = schedule
        self.outputs: list[StepOutput] = []
        self.drafts: list[Draft] = []
        self.result = self.run()
        self.select(list(schedule)[-1], self.outputs[-1])
        self.drafts = [draft._replace(final=self.result.latents) for draft in self.drafts]

    def forward(self, step: Step) -> StepOutput:
        self.outputs.append(StepOutput(*(x.clone() for x in super().forward(step))))
        return self.outputs[-1]

    def select(self, step: Step, output: StepOutput) -> ActiveTokens:
        previous = self.drafts[-1].latents if self.drafts else None
        self.drafts.append(draft_of(self.chunk, self.active, step, previous, output.hidden))
        return self.active


class _DenseVerification(Verification):
    """A verification in which the verifier sees the drafts of a dense run."""

    def __init__(self, dense: DenseRun, verifier: Verifier) -> None:
        super().__init__(dense.video, dense.schedule, verifier)
        self.dense = dense

    def view(self, chunk: ChunkDraft, active: ActiveTokens, step: Step, output: StepOutput) -> Draft:
        return self.dense.drafts[step.number - 1]._replace(active=active.mask, first_scores=self._first_scores)


def replay(dense: DenseRun, verifier: Verifier) -> Denoised:
    """Apply a verifier's choices to a dense run, whose outputs stand in for the generator."""

    def forward(chunk: ChunkDraft, active: ActiveTokens, step: Step) -> StepOutput:
        return dense.outputs[step.number - 1].only(active)

    return speculative_forcing(dense.video, dense.chunk.noise, forward, _DenseVerification(dense, verifier))


def forward_with_fresh_keys(chunk: ChunkDraft, active: ActiveTokens, step: Step) -> StepOutput:
    """Run the committed tokens too, noised from their drafts, and ignore their outputs."""
    x = chunk.noisy if step.number == 1 else chunk.renoised()
    return chunk.video.step(x, step.timestep, chunk.video.all_tokens).only(active)


def with_fresh_keys(video: Video, noise: Noise, schedule: Schedule, verifier: Verifier) -> Denoised:
    """Run Speculative Forcing with no stale key."""
    return speculative_forcing(video, noise, forward_with_fresh_keys, Verification(video, schedule, verifier))


class DenseOracle(SpeculativeForcing):
    """Speculative Forcing replayed on a dense run, for a verifier that reads the last step's draft."""

    has_fixed_passes = True

    def verified(self, video: Video, noise: Noise, schedule: Schedule, verifier: Verifier) -> Denoised:
        return replay(DenseRun(video, noise, schedule), verifier)
