"""Your own sampler on specforce's model and cache: python examples/own_sampler.py

It commits the tokens that a step has hardly changed, with no smoothing and no history.
"""

import torch
from torch import Tensor

import specforce
from specforce import ops


def sample(pipe: specforce.Pipeline, prompt: str, noise: Tensor, threshold: float) -> Tensor:
    """Sample latents from noise [steps, B, C, F, H, W]."""
    schedule = pipe.schedule
    chunks = []
    with specforce.open_video(pipe.model, pipe.encode_prompt(prompt), size=pipe.size, window=pipe.window) as video:
        for fresh in noise.split(pipe.window.chunk, 3):
            draft = torch.zeros_like(fresh[0])
            active = torch.ones_like(fresh[0, :, 0, :, ::2, ::2], dtype=torch.bool)
            for step, (timestep, sigma) in enumerate(zip(schedule.timesteps, schedule.sigmas, strict=True)):
                x = (1 - sigma) * draft + sigma * fresh[step]
                flow, _ = video.step(x, timestep, active)  # computes only the active tokens
                computed = active.repeat_interleave(2, 2).repeat_interleave(2, 3)[:, None]
                before = draft
                draft = torch.where(computed, x - sigma * flow, draft)
                if step and chunks:
                    active = ops.commit(ops.draft_scores(draft, before), active, threshold, smooth=False).active
            video.finish(draft)
            chunks.append(draft)
    return torch.cat(chunks, 2)


if __name__ == "__main__":
    demo = specforce.Pipeline.from_pretrained("demo")
    print(sample(demo, demo.prompts[0], torch.randn(4, 1, 12, 9, *demo.size), threshold=0.05).shape)
