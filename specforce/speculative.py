"""Speculative Forcing: the steps of one chunk."""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import ops
from .method import Denoised, Method, Noise, read_back
from .models.patches import to_latents
from .models.wan import Wan
from .ranges import named_range
from .request import Request
from .schedule import Schedule
from .verifiers.base import Draft, Verifier
from .video import Active, Video


@dataclass(frozen=True, eq=False)
class SpeculativeForcing(Method):
    """Commit each token once the verifier accepts it, and forward only the rest. Without one, run every step."""

    verifier: Verifier | None

    def check(self, model: Wan, request: Request) -> None:
        if self.verifier is not None:
            frames = None if request.frames is None else request.frames - request.given
            self.verifier.check(request.layout.batch, frames, request.layout.grid, request.schedule.steps)
            self.verifier.check_model(model)

    def verifier_for(self, video: Video) -> Verifier | None:
        return None if video.start == 0 and self.verifier and self.verifier.full_first_chunk else self.verifier

    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        verifier, x, active = self.verifier_for(video), noise(0), video.everything
        draft, previous, hidden = torch.empty_like(x), None, None
        depths = torch.zeros_like(active.mask, dtype=torch.int64)
        scores = torch.zeros_like(active.mask, dtype=torch.float32)
        for step in range(1, len(schedule.timesteps) + 1):
            with named_range(f"step {step}", x.device):
                flow, rows, places = video.step(x, schedule.timesteps[step - 1], active)
                depths += active.mask
                update = _packed(x), _packed(draft), flow, places, schedule.sigmas[step - 1]
                if step == len(schedule.timesteps):
                    ops.draft_update(*update, backend=video.backend)
                    read_back(video, step, draft)
                    break
                fresh = _packed(noise(step))
                ops.draft_update(*update, noise=fresh, next_sigma=schedule.noise_sigmas[step], backend=video.backend)
                if verifier is None:
                    continue

                if verifier.reads_hidden:  # a committed token keeps its last
                    hidden = rows.clone() if hidden is None else ops.scatter_rows(rows, places, hidden)
                seen = describe(video, step, to_latents(draft, video.grid), previous, active.mask, hidden)
                scores = torch.where(active.mask, verifier.score(seen), scores * verifier.rescale(step))
                active, previous = _commit(video, verifier, scores, seen), seen.latents
                if active.total == 0:
                    break
        return Denoised(to_latents(draft, video.grid), depths)


def describe(
    video: Video, step: int, latents: Tensor, previous: Tensor | None, active: Tensor, hidden: Tensor | None
) -> Draft:
    history, grid = (
        video.history[-1] if video.history else None,
        None if hidden is None else hidden.view(*active.shape, -1),
    )
    return Draft(step, video.start - video.given, latents, previous, history, active, video.backend, grid)


def _packed(tokens: Tensor) -> Tensor:
    return tokens.view(1, -1, tokens.shape[2])


def _commit(video: Video, verifier: Verifier, scores: Tensor, seen: Draft) -> Active:
    """The tokens that stay active, packed over the batch."""
    mask, flat, counts = map(video.agree, verifier.commit(scores, seen))
    known, total = verifier.remaining(seen.step, flat.shape[1]), counts
    if video.batch > 1:
        _, flat, total = torch.ops.specforce.compact(mask.view(1, -1), video.backend)
    if known:  # with none left, the chunk's one read is due
        return Active(mask, flat, counts, known * video.batch)
    return Active(mask, flat, counts, *read_back(video, seen.step, seen.latents, total))
