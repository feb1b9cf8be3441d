"""Speculative Forcing: the steps of one chunk."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from . import ops
from .models.patches import to_latents
from .ranges import named_range
from .schedule import Schedule
from .verifiers.base import Draft, Verifier
from .video import Active, Video


@dataclass(frozen=True)
class SpeculativeForcing:
    """Commit each token once the verifier accepts it, and forward only the rest. Without one, run every step."""

    schedule: Schedule
    verifier: Verifier | None
    given: int = 0  # frames that head the video

    def __call__(self, video: Video, noise: Callable[[int], Tensor]) -> tuple[Tensor, Tensor]:
        """The current chunk's latents and depths. `noise(k)` gives the tokens that make the input of step k + 1."""
        schedule, verifier = self.schedule, self.verifier
        if video.start == 0:
            schedule = schedule.first_chunk or schedule
            verifier = None if verifier and verifier.full_first_chunk else verifier

        x, active = noise(0), video.everything
        draft, previous = torch.empty_like(x), None
        depths = torch.zeros_like(active.mask, dtype=torch.int64)
        scores = torch.zeros_like(active.mask, dtype=torch.float32)
        for step in range(1, len(schedule.timesteps) + 1):
            with named_range(f"step {step}", x.device):
                flow, _, places = video.step(x, schedule.timesteps[step - 1], active)
                depths += active.mask
                update = _packed(x), _packed(draft), flow, places, schedule.sigmas[step - 1]
                if step == len(schedule.timesteps):
                    ops.draft_update(*update, backend=video.backend)
                    _read_back(video, step, draft)
                    break
                fresh = _packed(noise(step))
                ops.draft_update(*update, noise=fresh, next_sigma=schedule.noise_sigmas[step], backend=video.backend)
                if verifier is None:
                    continue

                latents, history = to_latents(draft, video.grid), video.history[-1] if video.history else None
                seen = Draft(step, video.start - self.given, latents, previous, history, active.mask, video.backend)
                scores = torch.where(active.mask, verifier.score(seen), scores * verifier.rescale(step))
                active, previous = _commit(video, verifier, scores, seen), latents
                if active.total == 0:
                    break
        return to_latents(draft, video.grid), depths


def _packed(tokens: Tensor) -> Tensor:
    return tokens.view(1, -1, tokens.shape[2])


def _commit(video: Video, verifier: Verifier, scores: Tensor, seen: Draft) -> Active:
    """The tokens that stay active, packed over the batch."""
    kept = verifier.commit(scores, seen)
    flat, total = kept.index, kept.count
    if video.batch > 1:
        _, flat, total = torch.ops.specforce.compact(kept.active.view(1, -1), video.backend)
    if known := verifier.remaining(seen.step, kept.index.shape[1]):  # with none left, the chunk's one read is due
        return Active(kept.active, flat, kept.count, known * video.batch)
    return Active(kept.active, flat, kept.count, *_read_back(video, seen.step, seen.latents, total))


def _read_back(video: Video, step: int, draft: Tensor, *counts: Tensor) -> list[int]:
    """A step's one read from the device: the counts, and whether the draft is finite."""
    finite, *values = torch.cat([draft.isfinite().all()[None], *counts]).tolist()
    if not finite:
        raise FloatingPointError(
            f"the draft of frames {video.start} to {video.start + video.window.chunk - 1} holds NaN or infinity after "
            f"step {step}; check the prompt, the noise and the weights, and prefer bfloat16 to float16, which overflows"
        )
    return values
