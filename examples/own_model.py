"""Your own model on specforce's loop, cache and kernels: python examples/own_model.py

It is the smallest network that meets the `Generator` protocol: self-attention and text attention, with no FFN.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import specforce
from specforce.models import PassOps
from specforce.verifiers import FixedBudget, TrainingFree


@dataclass(frozen=True)
class Config:
    dim: int = 64
    num_layers: int = 2
    num_heads: int = 2
    head_dim: int = 32
    in_dim: int = 4
    out_dim: int = 4
    text_dim: int = 8
    text_len: int = 16
    eps: float = 1e-6


class AttentionOnly(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed = nn.Linear(4 * config.in_dim, config.dim)  # a token is 2x2 latents
        self.time = nn.Linear(1, 2 * config.dim)
        self.qkv = nn.ModuleList(nn.Linear(config.dim, 3 * config.dim) for _ in range(config.num_layers))
        self.text_kv = nn.ModuleList(nn.Linear(config.text_dim, 2 * config.dim) for _ in range(config.num_layers))
        self.gain = nn.Parameter(torch.ones(config.dim))
        self.head = nn.Linear(config.dim, 4 * config.out_dim)

    @property
    def device(self) -> torch.device:
        return self.gain.device

    @property
    def dtype(self) -> torch.dtype:
        return self.gain.dtype

    def fingerprint(self) -> str:
        return f"{float(self.head.weight.sum()):.4f}"

    def modulation(self, timesteps: Tensor) -> Tensor:
        """Return a scale and a shift for each timestep."""
        return self.time(timesteps[:, None].to(self.dtype) / 1000).unflatten(1, (2, -1))

    def text_keys_and_values(self, prompt: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for layer in self.text_kv:
            k, v = layer(prompt.to(self.dtype)).unflatten(2, (2, self.config.num_heads, -1)).unbind(2)
            yield k, v

    def forward(self, tokens: Tensor, modulation: Tensor, run: PassOps) -> tuple[Tensor, Tensor]:
        scale, shift = modulation.unbind(1)
        x, y = run.norm(run.linear(self.embed, tokens), None, None, scale, shift)
        for layer, qkv in enumerate(self.qkv):
            attended = run.attend(layer, run.linear(qkv, y), self.gain, self.gain)
            x = x[:, x.shape[1] - attended.shape[1] :]  # in the last layer, clean rows stop here
            if x.shape[1] == 0:
                break
            x, y = run.norm(x, attended + run.attend_text(layer, attended, self.gain), None, scale, shift)
        return run.linear(self.head, x), x


if __name__ == "__main__":
    verifier = FixedBudget.for_mean_steps(TrainingFree(), 2)
    result = specforce.generate(AttentionOnly(Config()), torch.randn(1, 5, 8), size=(8, 8), verifier=verifier)
    print(f"{list(result.latents.shape)} in {result.mean_steps:.2f} mean steps")
