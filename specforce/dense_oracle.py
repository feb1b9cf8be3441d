"""Samplers that run every token and save no time: for the oracle, for labels, and for judging what stale keys cost."""

from .engine import ActiveTokens, Noise, Schedule, Step, StepOutput, Video
from .method import Sampler
from .speculative import SpeculativeForcing, SpeculativeSampler, draft_of
from .verifiers.base import Draft, Verifier


class DenseRun(Sampler):
    """Every step on every token, run at once. Each of its `drafts` has its hidden state, and the last draft."""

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
        self.drafts.append(draft_of(self, step, previous, output.hidden))
        return self.active


class Replay(SpeculativeSampler):
    """A verifier's choices among the drafts of a dense run, whose outputs stand in for the generator."""

    def __init__(self, dense: DenseRun, verifier: Verifier) -> None:
        super().__init__(dense.video, dense.chunk.noise, dense.schedule, verifier)
        self.dense = dense

    def forward(self, step: Step) -> StepOutput:
        return self.dense.outputs[step.number - 1].only(self.active)

    def view(self, step: Step, output: StepOutput) -> Draft:
        return self.dense.drafts[step.number - 1]._replace(active=self.active.mask)


class FreshKeys(SpeculativeSampler):
    """Speculative Forcing with nothing stale: committed tokens run too, noised from their drafts, and are ignored."""

    def forward(self, step: Step) -> StepOutput:
        x = self.chunk.noisy if step.number == 1 else self.chunk.renoised()
        return self.video.step(x, step.timestep, self.video.all_tokens).only(self.active)


class DenseOracle(SpeculativeForcing):
    """For a verifier that reads the last step's draft."""

    has_fixed_passes = True

    def sampler(self, video: Video, noise: Noise, schedule: Schedule, verifier: Verifier) -> Sampler:
        return Replay(DenseRun(video, noise, schedule), verifier)
