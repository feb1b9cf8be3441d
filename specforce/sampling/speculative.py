"""Speculative Forcing: commit each token once it has converged, and compute only the rest."""

from collections.abc import Callable
from dataclasses import dataclass

from ..engine import ActiveTokens, ChunkDraft, Generator, Noise, Request, Schedule, Step, StepOutput, Video, read_back
from ..utils.ranges import named_range
from ..verifiers.base import Verifier
from .refresh import ChunkRefresh, KVRefresh
from .sampler import Denoised, Method, Sampler
from .verification import Verification

Forward = Callable[[ChunkDraft, ActiveTokens, Step], StepOutput]  # returns the active tokens' flow


def speculative_forcing(video: Video, noise: Noise, forward: Forward, verification: Verification) -> Denoised:
    """Denoise one chunk. This is the paper's algorithm."""
    chunk = ChunkDraft(video, noise)
    active = video.all_tokens
    for step in verification.steps:
        with named_range(f"step {step.number}", video.model.device):
            # Step: only the active tokens run. They attend to the committed tokens' keys, which stay in the cache.
            output = forward(chunk, active, step)

            # Draft: each gets a new estimate of its clean value, which is noised again for the next step.
            chunk.update(output, active, step)
            if step.is_last:
                read_back(video, step.number, chunk.draft)  # raises if it is not finite
                break

            with named_range("verifier", video.model.device):
                # Score: how far is each token from having converged?
                draft = verification.view(chunk, active, step, output)
                scores = verification.score(draft)
                if verification.verifier.rejoins:
                    chunk.bring_along(active)

                # Smooth the scores over space and time, and commit the tokens whose scores are low.
                active = verification.smooth_and_commit(scores, draft, step)
            if active.total == 0:
                break
    return Denoised(chunk.latents(), chunk.depths)


@dataclass(frozen=True, eq=False)
class SpeculativeForcing(Method):
    """Commit each token once the verifier accepts it, and forward only the rest. Without one, run every step."""

    serves_streams = True
    verifier: Verifier | None
    refresh: KVRefresh | None = None

    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        if self.verifier is None or not self.verifies(video):
            return Sampler(video, noise, schedule).run()
        return self.verified(video, noise, schedule, self.verifier)

    def verifies(self, video: Video) -> bool:
        """Whether tokens of the video's current chunk may be committed."""
        return self.verifier is not None and not (video.is_first_chunk and self.verifier.full_first_chunk)

    def verified(self, video: Video, noise: Noise, schedule: Schedule, verifier: Verifier) -> Denoised:
        """Denoise a chunk whose tokens may be committed."""
        refresh = ChunkRefresh(self.refresh, video) if self.refresh else None

        def forward(chunk: ChunkDraft, active: ActiveTokens, step: Step) -> StepOutput:
            if refresh:
                refresh.apply(chunk, active, step)  # committed tokens' keys follow the noise level
            return video.step(chunk.noisy, step.timestep, active)

        return speculative_forcing(video, noise, forward, Verification(video, schedule, verifier))

    @property
    def needs_one_position(self) -> bool:
        return self.verifier is not None and self.verifier.reads_frame

    @property
    def has_fixed_passes(self) -> bool:
        return self.verifier is None or self.verifier.has_budget

    def check(self, model: Generator, request: Request) -> None:
        if self.verifier is None:
            return
        layout = request.layout
        schedule = request.config.schedule
        verified = [schedule]
        if request.prefix_frames or not self.verifier.full_first_chunk:
            verified.append(schedule.for_chunk(request.prefix_frames, request.prefix_frames))
        # A step plan must fit each chunk that it applies to. Any other verifier only has to stay within the longest.
        step_counts = [len(each.timesteps) for each in verified] if self.verifier.has_budget else [schedule.steps]
        for steps in step_counts:
            self.verifier.check(layout.batch, request.new_frames, layout.grid, steps)
            self.verifier.for_steps(steps)  # it raises if a budget is too large
        self.verifier.check_model(model)
        if self.refresh is not None:
            self.refresh.check(model, request, verified)
