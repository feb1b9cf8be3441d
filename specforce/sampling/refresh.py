"""Keeping committed tokens' keys and values in step with the tokens that are still active."""

import os
from contextlib import suppress
from typing import cast

import torch
from torch import Tensor, nn

from ..engine import AuxiliaryNetwork, ChunkDraft, KVCache, Pass, Request, Runner, Schedule, Step, Video
from ..engine.generator import Config, Generator, traits_of
from ..engine.segments import ActiveTokens, Segment
from ..ops.checks import check_int
from ..ops.kv_refresh import MAX_RANK
from ..utils.ranges import named_range

FORMAT = "specforce-refresh"


def feature_count(channels: int) -> int:
    return 2 * 4 * channels + 1  # a token is 2x2 latents


def map_features(draft: Tensor, noise: Tensor) -> Tensor:
    """Return a map's inputs beside the stale key and value, [N, E]: the accepted draft, this step's noise, and a 1."""
    return torch.cat([draft, noise, torch.ones_like(draft[..., :1])], -1).flatten(0, -2)


def default_rank(config: Config) -> int:
    """Return a twelfth of the map's outputs, which is 256 for the 1.3B model; but at least 32."""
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
    """Return the timesteps of the schedule that the maps were fitted on, from their file's metadata."""
    return [float(timestep) for timestep in entries["timesteps"].split()]


class KVRefresh:
    """Before each step, bring committed tokens' keys and values up to that step's noise level.

    Without a refresh they stay as the token's last step made them. The first layer's are recomputed exactly.

    path:           low-rank maps from `specforce fit-refresh`, which correct the other layers too
    other_weights:  use the maps although they were made for other weights of this width, such as before a LoRA
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, other_weights: bool = False) -> None:
        self.maps = None if path is None else AuxiliaryNetwork(path, FORMAT, RefreshMaps.from_metadata, other_weights)

    def __repr__(self) -> str:
        return "KVRefresh()" if self.maps is None else f"KVRefresh({self.maps.path.name!r})"

    @property
    def rank(self) -> int:
        """The rank of the maps; 0 without any."""
        return 0 if self.maps is None else self.maps.network.up.shape[2]

    def check(self, model: Generator, request: Request, schedules: list[Schedule]) -> None:
        """Raise unless this refresh can serve the request, whose verified chunks have these schedules."""
        check_can_refresh(model)
        if request.config.ranks > 1:
            raise ValueError("refresh needs all heads on one rank; got a group")
        if self.maps is None:
            return
        self.maps.check(model)
        path = self.maps.path
        kernels = request.layout.kernels
        if kernels.attention.cache != "float":
            attention = kernels.attention.name
            raise ValueError(f"{path} corrects a cache of floats, which attention={attention!r} lacks: use KVRefresh()")
        for name, size in (("num_layers", model.config.num_layers), ("channels", model.config.out_dim)):
            if int(self.maps.metadata[name]) != size:
                raise ValueError(f"{path} is for {name}={self.maps.metadata[name]}; this model has {size}")
        fitted = timesteps_in(self.maps.metadata)
        for schedule in schedules:
            if list(schedule.timesteps) != fitted:
                raise ValueError(f"{path} was fitted on the timesteps {fitted}; got {list(schedule.timesteps)}")

    def check_step(self, number: int, steps: int, timestep: float) -> None:
        """Raise unless the maps were fitted on this step of a caller's schedule, whose timesteps may be rounded."""
        if self.maps is None:
            return
        fitted = timesteps_in(self.maps.metadata)
        if len(fitted) != steps or abs(fitted[number - 1] - timestep) >= 1:
            got = f"{timestep:g} in step {number} of {steps}"
            raise ValueError(f"{self.maps.path} was fitted on the timesteps {fitted}; got {got}")


def check_can_refresh(model: Generator) -> None:
    if traits_of(model).euler:
        raise ValueError(f"a refresh follows fresh noise, and {type(model).__name__} draws none: leave refresh out")


class ChunkRefresh:
    """A refresh at work on one chunk."""

    def __init__(self, refresh: KVRefresh, video: Video) -> None:
        self.refresh = refresh
        self.video = video
        self._computed = video.all_tokens.mask  # by the step before

    def apply(self, chunk: ChunkDraft, active: ActiveTokens, step: Step) -> None:
        """Refresh the committed tokens' keys and values for `step`. Call this before every step."""
        video = self.video
        is_new = self._computed.flatten()
        self._computed = active.mask
        if active.total == video.all_tokens.total:
            return
        runner = video.runner
        mask = active.mask.flatten(1)
        committed = (~mask & mask.any(1, keepdim=True)).view(1, -1)  # a video that is done does not follow the others
        with named_range("refresh", video.model.device):
            noised = video.with_inputs(video.segment, chunk.renoised(), step.timestep)._replace(kv_lens=())
            runner.execute(recompute_first_layer, noised, committed)
            if self.refresh.maps is not None:
                maps = self.refresh.maps.like(cast(KVCache, runner.workspace.cache).all_keys)
                features = map_features(chunk.draft, chunk.latest_noise).to(maps.up.dtype)
                weights = maps.down[step.number - 2], maps.up[step.number - 2]
                runner.execute(_correct_later_layers, video.segment, committed, is_new, features, *weights)


def _correct_later_layers(
    runner: Runner, segment: Segment, committed: Tensor, is_new: Tensor, features: Tensor, down: Tensor, up: Tensor
) -> None:
    workspace = runner.workspace
    cache = cast(KVCache, workspace.cache)
    backend = runner.layout.kernels.backend
    saved = workspace.kept("the stale keys and values", (len(up), len(features), up.shape[2]), up.dtype)
    _, index, _ = torch.ops.specforce.compact(committed, backend)
    torch.ops.specforce.kv_refresh(
        cache.all_keys[1:], cache.all_values[1:], saved, index[0], is_new,
        segment.slots[0], segment.cos[0], segment.sin[0], features, down, up, backend,
    )  # fmt: skip


class _Written(Exception):
    """Ends a model's forward once its first layer has written the cache."""


class _FirstLayerPass(Pass):
    def attend(self, layer: int, qkv: Tensor, q_weight: Tensor, k_weight: Tensor) -> Tensor:
        self.write_cache(layer, self.segments[0], qkv, q_weight, k_weight)
        raise _Written


def recompute_first_layer(runner: Runner, segment: Segment, mask: Tensor) -> None:
    """Recompute the first layer's keys and values for the rows in a mask [1, N].

    All rows are computed, so that the shape never changes, but only those are written.
    """
    assert segment.modulation is not None
    segments = [segment._replace(slots=torch.where(mask, segment.slots, -1))]
    run = _FirstLayerPass(runner.model.config, segments, runner.workspace)
    with suppress(_Written):
        runner.model(runner.model_input(segments), segment.modulation, run)
