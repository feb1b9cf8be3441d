"""Speculative Forcing: the steps of one chunk."""

from dataclasses import dataclass

from .engine.draft import ChunkDraft, Noise
from .engine.request import Request
from .engine.schedule import Schedule
from .engine.video import Video
from .method import Denoised, Method
from .models.base import Generator
from .refresh.kv_refresh import ChunkRefresh, KVRefresh
from .utils.nvtx import named_range
from .verifiers.base import Verifier
from .verifiers.verification import Verification


@dataclass(frozen=True, eq=False)
class SpeculativeForcing(Method):
    """Commit each token once the verifier accepts it, and forward only the rest. Without one, run every step."""

    verifier: Verifier | None
    refresh: KVRefresh | None = None

    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        chunk = ChunkDraft(video, noise)
        verification = self.verification_for(video, schedule)
        refresh = self.refresh and ChunkRefresh(self.refresh, video)
        active = video.all_tokens
        for step in schedule:
            with named_range(f"step {step.number}", video.model.device):
                if refresh:
                    refresh.apply(chunk, active, step)  # committed tokens' keys follow the noise level
                output = video.step(chunk.noisy, step.timestep, active)  # only the active tokens run
                chunk.update(output, active, step)
                if step.is_last:
                    chunk.check_finite(step)
                elif verification is not None:
                    draft = verification.view(chunk.latents(), output, active, step)
                    scores = verification.score(draft)
                    active = verification.commit(scores, draft)  # converged tokens leave
            if active.total == 0:
                break
        return Denoised(chunk.latents(), chunk.depths)

    def verification_for(self, video: Video, schedule: Schedule) -> Verification | None:
        """None if the current chunk takes every step."""
        if self.verifier is None or (video.is_first_chunk and self.verifier.full_first_chunk):
            return None
        return Verification(self.verifier.for_steps(len(schedule.timesteps)), video)

    @property
    def serves_streams(self) -> bool:
        return True

    @property
    def needs_one_position(self) -> bool:
        return self.verifier is not None and self.verifier.reads_frame

    def check(self, model: Generator, request: Request) -> None:
        if self.verifier is not None:
            layout = request.layout
            self.verifier.check(layout.batch, request.new_frames, layout.grid, request.schedule.steps)
            self.verifier.check_model(model)
            self.verifier.for_steps(len(request.schedule.timesteps))  # it raises if a budget is too large
            if self.refresh is not None:
                is_first_verified = request.given or not self.verifier.full_first_chunk
                first = request.schedule.for_chunk(request.given, request.given)
                self.refresh.check(model, request, [request.schedule, *([first] if is_first_verified else [])])
