"""The fitted maps from a committed token's stale key and value to their correction, and their file."""

import torch
from torch import Tensor, nn

from ..engine.generator import Config
from ..ops.checks import check_int
from ..ops.kv_refresh import MAX_RANK

FORMAT = "specforce-refresh"


def feature_count(channels: int) -> int:
    return 2 * 4 * channels + 1  # a token is 2x2 latents


def map_features(draft: Tensor, noise: Tensor) -> Tensor:
    """What a map sees beside the stale key and value, [N, E]: the accepted draft, this step's noise, and a 1."""
    return torch.cat([draft, noise, torch.ones_like(draft[..., :1])], -1).flatten(0, -2)


def default_rank(config: Config) -> int:
    """A twelfth of the map's outputs, which is 256 for the 1.3B model; but at least 32."""
    return min(max(config.dim // 6, 32), 2 * config.dim, MAX_RANK)


class RefreshMaps(nn.Module):
    """One low-rank map for each step after the first, and each layer after the first."""

    def __init__(self, steps: int, layers: int, width: int, channels: int, rank: int) -> None:
        super().__init__()
        if check_int("rank", rank, 1) > MAX_RANK:
            raise ValueError(f"rank must be at most {MAX_RANK}; got {rank}")
        self.down = nn.Parameter(torch.zeros(steps - 1, layers - 1, 2 * width + feature_count(channels), rank))
        self.up = nn.Parameter(torch.zeros(steps - 1, layers - 1, rank, 2 * width))

    @classmethod
    def from_metadata(cls, entries: dict[str, str]) -> "RefreshMaps":
        sizes = (int(entries[name]) for name in ("num_layers", "width", "channels", "rank"))
        return cls(len(timesteps_in(entries)), *sizes)


def timesteps_in(entries: dict[str, str]) -> list[float]:
    """Of the schedule that the maps were fitted on."""
    return [float(timestep) for timestep in entries["timesteps"].split()]
