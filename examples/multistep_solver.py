"""Token skipping inside another sampler, diffusers' UniPC solver: python examples/multistep_solver.py"""

import torch
from diffusers import UniPCMultistepScheduler
from torch import Tensor

import specforce

STEPS = 4


def sample(pipe: specforce.Pipeline, prompt: str, noise: Tensor, mean_steps: float | None) -> Tensor:
    """Turn noise [B, C, F, H, W] into latents."""
    solver = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5)
    embeds = pipe.encode_prompt(prompt)
    chunks = []
    with specforce.open_video(
        pipe.model, embeds, size=pipe.size, window=pipe.window, steps=STEPS, mean_steps=mean_steps
    ) as video:
        for x in noise.split(pipe.window.chunk, 2):
            solver.set_timesteps(STEPS, device=noise.device)
            for timestep, sigma in zip(solver.timesteps, solver.sigmas, strict=False):
                flow, _ = video.step(x, timestep, sigma=sigma)  # computes only the tokens that the step plan keeps
                x = solver.step(flow, timestep, x).prev_sample
            video.finish(x)
            chunks.append(x)
    return torch.cat(chunks, 2)


if __name__ == "__main__":
    demo = specforce.Pipeline.from_pretrained("demo")
    print(sample(demo, demo.prompts[0], torch.randn(1, 12, 9, *demo.size), mean_steps=2).shape)
