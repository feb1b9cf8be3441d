"""Verifying with the final draft in hand: the oracle, and the labels that a learned verifier is trained on."""

import itertools

import torch
from torch import Tensor

from .method import Denoised, Noise, read_back
from .models.patches import to_latents
from .schedule import Schedule
from .speculative import SpeculativeForcing, describe
from .verifiers.base import Draft
from .video import Video


def dense_drafts(video: Video, noise: Noise, schedule: Schedule) -> list[Draft]:
    """Run every step on every token. Each step's draft comes with its hidden state and with the last draft."""
    drafts: list[Draft] = []
    x = noise(0)
    for k, (timestep, sigma) in enumerate(zip(schedule.timesteps, schedule.sigmas, strict=True)):
        x = torch.lerp(x, noise(k), schedule.noise_sigmas[k]) if k else x
        flow, hidden, _ = video.step(x, timestep, video.everything)
        x = x - sigma * flow.float().view_as(x)
        previous = drafts[-1].latents if drafts else None
        drafts.append(
            describe(video, k + 1, to_latents(x, video.grid), previous, video.everything.mask, hidden.clone())
        )
    read_back(video, len(drafts), x)
    return [draft._replace(final=drafts[-1].latents) for draft in drafts]


class Hindsight(SpeculativeForcing):
    """Run every step densely, then assemble the chunk from the drafts that the verifier accepts. It saves no time."""

    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        if self.verifier_for(video) is None:
            return super().denoise(video, noise, schedule)
        return self.assemble(video, dense_drafts(video, noise, schedule))

    def assemble(self, video: Video, drafts: list[Draft]) -> Denoised:
        assert self.verifier is not None
        active, latents = video.everything.mask, drafts[0].latents
        depths, scores = active.long(), torch.zeros_like(active, dtype=torch.float32)
        for draft, following in itertools.pairwise(drafts):
            seen = draft._replace(active=active)
            scores = torch.where(active, self.verifier.score(seen), scores * self.verifier.rescale(seen.step))
            active = video.agree(self.verifier.commit(scores, seen).active)
            depths += active
            latents = torch.where(_per_latent(active), following.latents, latents)
        return Denoised(latents, depths)


def _per_latent(mask: Tensor) -> Tensor:
    return mask.repeat_interleave(2, 2).repeat_interleave(2, 3)[:, None]
