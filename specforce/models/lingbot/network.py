"""Wan with a camera branch: from a token's rays, a scale and a shift of the residual stream in every block."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from ...engine.generator import Traits
from ..wan.config import WanConfig
from ..wan.network import Wan
from .history import RAY_CHANNELS, SteeredRing


class CameraBlock(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.mix_in = nn.Linear(dim, dim)
        self.mix_out = nn.Linear(dim, dim)
        self.scale_shift = nn.Linear(dim, 2 * dim)

    def forward(self, embedding: Tensor) -> Tensor:
        """[..., 2 * width]: the scale, then the shift. Neither depends on the timestep or the latents."""
        return self.scale_shift(embedding + self.mix_out(F.silu(self.mix_in(embedding))))


class CameraBranch(nn.Module):
    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        dim = config.dim
        self.patch_in, self.mix_in, self.mix_out = (nn.Linear(n, dim) for n in (4 * RAY_CHANNELS, dim, dim))
        self.blocks: Sequence[CameraBlock] = nn.ModuleList(CameraBlock(dim) for _ in range(config.num_layers))  # type: ignore[assignment]

    def embed(self, rays: Tensor) -> Tensor:
        x = self.patch_in(rays)
        return x + self.mix_out(F.silu(self.mix_in(x)))


class LingBot(Wan):
    traits = Traits(history=SteeredRing)

    def __init__(self, config: WanConfig) -> None:
        super().__init__(config)
        self.camera = CameraBranch(config)
