"""What a benchmark replays: a model or its shape, depth maps, and a refresh. Its units are Wan's."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..engine.auxiliary import model_identity, save_auxiliary
from ..engine.generator import Generator
from ..engine.schedule import FOUR_STEPS
from ..engine.window import Window
from ..models import load_model
from ..models.families import PRESETS, family_of, random_model, shapes
from ..models.shared import with_precision
from ..models.units import WAN
from ..ops.checks import check_int, check_shape
from ..pipeline import Pipeline
from ..pipeline.policies import FIRST_LAYER
from ..pipeline.weights import checkpoint_window
from ..refresh.kv_refresh import KVRefresh
from ..refresh.maps import FORMAT, RefreshMaps, default_rank
from ..utils.inputs import read_tensor
from ..utils.memory import check_fits
from ..verifiers import FixedDepths, TrainingFree
from ..verifiers.base import Draft
from ..verifiers.fixed_budget import geometric_shares
from .flops import STEPS

RANDOM_MAPS = "random"
TOKEN = 2 * WAN.pixels  # along its side
MOST = 1024  # layers, videos, streams or repeats


@dataclass(kw_only=True)
class Workload:
    """The flags of `specforce bench` that say what is run or projected."""

    model: str | os.PathLike[str] | None = None
    shape: str | None = None
    layers: int | None = None
    window: Window | None = None
    size: tuple[int, int] | None = None
    frames: int | str | None = None
    batch: int | None = None
    mean_steps: Sequence[float] = (2.55, 1.7)
    depths: str | os.PathLike[str] | None = None
    refresh: str | None = None
    precision: str = "native"
    attention: str = "auto"

    def __post_init__(self) -> None:
        check_counts(layers=self.layers, batch=self.batch)
        if self.model and (self.shape or self.layers):
            raise ValueError("--layers changes a random --shape; got --model")

    def pipeline(self, device: torch.device, dtype: torch.dtype) -> Pipeline:
        if str(self.model).lower() in PRESETS:
            options: dict[str, Any] = {"window": self.window, "precision": self.precision}
            return Pipeline.from_pretrained(str(self.model), device=device, dtype=dtype, **options)
        if self.model:
            model, name = load_model(self.model, device=device, dtype=dtype), Path(self.model).name
        else:
            shape, config = self.random_shape(device.type == "cuda")
            model, name = random_model(config, device=device, dtype=dtype), f"random weights, shape {shape}"
        pipe = Pipeline(with_precision(model, self.precision), family_of(model).default, name)
        if self.window or self.model:
            pipe.window = self.window or checkpoint_window(pipe.family, self.model, pipe.window)
        return pipe

    def outline(self) -> tuple[str, Any, Window]:
        """The model's name, config and window, for which nothing is downloaded."""
        if not self.model:
            shape, config = self.random_shape(on_gpu=True)
            return f"shape {shape}", config, self.window or family_of(config).default.window
        if (preset := PRESETS.get(str(self.model).lower())) and preset.config:
            return str(self.model).lower(), preset.config, self.window or preset.window
        pipe = self.pipeline(torch.device("cpu"), torch.bfloat16)
        return pipe.name, pipe.model.config, pipe.window

    def random_shape(self, on_gpu: bool) -> tuple[str, Any]:
        shape = self.shape or ("1.3b" if on_gpu else "small")
        if shape not in shapes():
            raise ValueError(f"--shape must be one of {', '.join(shapes())}; got {shape!r}")
        return shape, replace(shapes()[shape], num_layers=self.layers or shapes()[shape].num_layers)

    def depth_maps(self, config: Any, chunk: int, on_gpu: bool) -> list[Tensor]:
        """Each [B, F, H/2, W/2], with the most steps first."""
        sizes = {"B": self.batch} if self.batch else {}
        if self.frames:
            sizes["F"] = WAN.latent_frames(str(self.frames), chunk)
        if self.size:
            sizes["H/2"], sizes["W/2"] = (side // 2 for side in WAN.latent_size(self.size))
        if self.depths:
            depths = read_tensor(Path(self.depths), "depths")
            check_shape(sizes, "B F H/2 W/2", **{f"the depths in {self.depths}": depths})
            if sizes["F"] % chunk:
                raise ValueError(f"{self.depths} must hold whole chunks of {chunk} frames; got {sizes['F']}")
            FixedDepths(depths).check(sizes["B"], sizes["F"], (sizes["H/2"], sizes["W/2"]), STEPS)
            return [depths.long()]
        rows, columns = (30, 52) if on_gpu else (10, 16)
        usual = {"B": 1, "F": -(-family_of(config).benchmark.frames // chunk) * chunk, "H/2": rows, "W/2": columns}
        shape = torch.Size((usual | sizes).values())
        check_room(8 * (2 * len(self.mean_steps) + 8) * shape.numel(), "making the depth maps")
        return [clustered_depths(mean, shape, chunk) for mean in sorted(set(self.mean_steps), reverse=True)]

    def refresh_for(self, model: Generator) -> KVRefresh | None:
        if self.refresh == RANDOM_MAPS:
            return random_refresh(model)
        return None if self.refresh is None else KVRefresh(None if self.refresh == FIRST_LAYER else self.refresh)

    def entries(self, name: str, config: Any, window: Window, shape: torch.Size) -> dict[str, Any]:
        """What a report says of it."""
        batch, frames, rows, columns = shape
        return {
            "model": name,
            "config": asdict(config),
            "window": asdict(window),
            "refresh_maps": self.refresh and Path(self.refresh).name,
            "batch": batch,
            "latent_frames": frames,
            "video_frames": WAN.video_frames(frames),
            "pixels": [TOKEN * rows, TOKEN * columns],
        }


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and check_int(f"--{name}", count, 1) > MOST:
            raise ValueError(f"--{name} must be at most {MOST}; got {count}")


def check_room(size: int, what: str) -> None:
    check_fits(size, torch.device("cpu"), what, "lower --size, --frames or --batch")


def clustered_depths(mean: float, shape: Sequence[int], chunk: int) -> Tensor:
    """Seeded depths [B, F, H/2, W/2] in smooth blobs, with the given mean in every chunk.

    The same share p of the active tokens survives each step, so that `mean = 1 + p + p^2 + p^3`. Above a mean of 1,
    some tokens of every chunk reach step 4: no pass is spared as a whole.
    """
    B, F, H, W = shape
    shares = geometric_shares(mean, STEPS)
    field = torch.randn(B * F // chunk, chunk, H, W, generator=torch.Generator().manual_seed(0))
    ranks = ops.smooth_scores(ops.smooth_scores(field)).flatten(1).argsort().argsort()
    survivors = [max(round(share * chunk * H * W), int(mean > 1)) for share in shares]
    return 1 + torch.stack([ranks < count for count in survivors]).sum(0).view(B, F, H, W)


class ReplayedDepths(FixedDepths):
    """Commits at given depths, after doing all of the training-free verifier's work, so that its cost is timed."""

    def check(self, batch: int, frames: int | None, grid: tuple[int, int], steps: int) -> None:
        """The workload has, and a warm-up replays only the first chunks."""

    def commit(self, scores: Tensor, draft: Draft) -> ops.Commit:
        real = TrainingFree()
        real.commit(real.score(draft), draft)
        return super().commit(scores, draft)


def random_refresh(model: Generator) -> KVRefresh:
    """With seeded maps of the default rank, which change a key or value by about a tenth."""
    config = model.config
    if config.num_layers < 2:
        raise ValueError("refresh maps are for the layers after the first, and this model has one")
    rank = default_rank(config)
    maps = RefreshMaps(STEPS, config.num_layers, config.dim, config.out_dim, rank).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    maps.down.normal_(std=maps.down.shape[2] ** -0.5, generator=generator)
    maps.up.normal_(std=0.1 * rank**-0.5, generator=generator)
    sizes = {"num_layers": config.num_layers, "channels": config.out_dim, "rank": rank}
    timesteps = " ".join(map(repr, FOUR_STEPS.timesteps))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "random.safetensors"
        save_auxiliary(path, FORMAT, maps, {**model_identity(model, "random weights"), **sizes, "timesteps": timesteps})
        return KVRefresh(path)
