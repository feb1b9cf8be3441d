"""What a benchmark replays: a model or its shape, depth maps, and a refresh."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import ops
from ..context import parse
from ..engine import FOUR_STEPS, ContextPolicy, Schedule, Window, save_auxiliary
from ..models import load_model
from ..models.families import PRESETS, family_of, outline, random_model, shapes
from ..models.loading.checkpoint import checkpoint_config
from ..models.precision import with_precision
from ..ops.checks import check_int, check_shape
from ..pipeline import Pipeline
from ..pipeline.method_spec import context_names
from ..pipeline.weights import checkpoint_window
from ..sampling.refresh import FORMAT, KVRefresh, RefreshMaps, default_rank
from ..utils.arithmetic import round_up
from ..utils.files import read_tensor
from ..utils.memory import check_fits
from ..verifiers import FixedDepths, TrainingFree
from ..verifiers.base import Draft
from ..verifiers.fixed import geometric_shares

if TYPE_CHECKING:
    from .runs import Run

RANDOM_MAPS = "random"
USUAL_MEAN_STEPS = (2.55, 1.7)
MOST = 1024  # the limit on layers, videos, streams and repeats


@dataclass(kw_only=True)
class Workload:
    """The flags of `specforce bench` that say what is run or projected.

    `frames` counts video frames (81) or seconds ("5s"), and `size` pixels, whereas a `Pipeline` call counts latents.
    """

    model: str | os.PathLike[str] | None = None
    shape: str | None = None
    layers: int | None = None
    window: Window | None = None
    size: tuple[int, int] | None = None
    frames: int | str | None = None
    batch: int | None = None
    schedule: Schedule | None = None
    mean_steps: Sequence[float] | None = None
    depths: str | os.PathLike[str] | None = None
    refresh: str | None = None
    other_weights: bool = False
    precision: str = "native"
    attention: str = "auto"
    context: Sequence[str] = ()

    def random_shape(self, device: torch.device) -> str:
        """Return the name of the shape that gets random weights, or "" for a `model`."""
        if self.model:
            return ""
        return self.shape or ("small" if device.type == "cpu" else "1.3b")

    def pipeline(self, device: torch.device, dtype: torch.dtype) -> Pipeline:
        """Build the pipeline to measure. On the meta device its model has no weights, and nothing is downloaded."""
        check_counts(layers=self.layers, batch=self.batch)
        if self.model and (self.shape or self.layers):
            raise ValueError("--layers changes a random --shape; got --model")
        name = str(self.model).lower()
        preset: Any = PRESETS.get(name)
        if not self.model:
            shape = self.random_shape(device)
            name = f"random weights, shape {shape}"
            config = replace(shapes()[shape], num_layers=self.layers or shapes()[shape].num_layers)
            model = outline(config, dtype) if device.type == "meta" else random_model(config, 0, device, dtype)
        elif device.type == "meta":
            config = (preset.config or checkpoint_config(preset.folder)) if preset else checkpoint_config(self.model)
            model = outline(config, dtype)
        elif preset:
            model = Pipeline.from_pretrained(name, device=device, dtype=dtype).model
        else:
            model = load_model(self.model, device=device, dtype=dtype)
        model = with_precision(model, self.precision)
        pipe = Pipeline(model, preset or family_of(model).default, name)
        if self.model and not preset:  # no video is made, so the usual window serves where the checkpoint names none
            pipe.name = Path(self.model).name
            pipe.window = self.window or checkpoint_window(pipe.family, self.model, pipe.window)
        pipe.window = self.window or pipe.window
        pipe.schedule = self.schedule or pipe.schedule
        return pipe

    def depth_maps(self, pipe: Pipeline) -> list[Tensor]:
        """Return the depths [B, F, H/2, W/2] of the dense sampler, and then those to replay, the most steps first."""
        preset = pipe.preset
        chunk = pipe.window.chunk
        steps = len(pipe.schedule.timesteps)
        sizes = {"B": self.batch} if self.batch else {}
        if self.frames:
            sizes["F"] = preset.units.latent_frames(str(self.frames), chunk)
        if self.size:
            sizes["H/2"], sizes["W/2"] = (x // preset.patch for x in preset.units.latent_size(self.size, preset.patch))
        if self.depths:
            depths = read_tensor(Path(self.depths), "depths")
            check_shape(sizes, "B F H/2 W/2", **{f"the depths in {self.depths}": depths})
            FixedDepths(depths).check(sizes["B"], sizes["F"], (sizes["H/2"], sizes["W/2"]), pipe.schedule.steps)
            if sizes["F"] % chunk:
                raise ValueError(f"{self.depths} must hold whole chunks of {chunk} frames; got {sizes['F']}")
            return [clip_depths(pipe, torch.full_like(depths.long(), steps)), depths.long()]
        rows, columns = (10, 16) if pipe.model.device.type == "cpu" else (30, 52)
        usual = {"B": 1, "F": round_up(pipe.family.benchmark.frames, chunk), "H/2": rows, "W/2": columns}
        shape = torch.Size((usual | sizes).values())
        means = self._means(steps, has_later_chunks=shape[1] > chunk)
        token_bytes = 8 if pipe.model.device.type == "meta" else 256  # a run keeps its latents, for the checks
        size = token_bytes * (2 * len(means) + 10) * shape.numel()
        check_fits(size, torch.device("cpu"), "keeping each run's results", "lower --size, --frames or --batch")
        later = [torch.full(shape, steps), *(clustered_depths(mean, shape, chunk, steps) for mean in means)]
        return [clip_depths(pipe, depths) for depths in later]

    def context_policies(self) -> list[ContextPolicy]:
        return [parse(name) for name in context_names(self.context)]

    def settings(self, run: "Run") -> dict[str, Any]:
        """Return what a report says of the workload that a run belongs to."""
        pipe = run.pipe
        units = pipe.preset.units
        return {
            "model": pipe.name,
            "config": asdict(pipe.model.config),
            "window": asdict(pipe.window),
            "timesteps": list(pipe.schedule.timesteps),
            "first_chunk_timesteps": list(pipe.schedule.for_chunk(0, 0).timesteps),
            "precision": self.precision,
            "attention": self.attention,
            "context": context_names(self.context),
            "refresh_maps": self.refresh and Path(self.refresh).name,
            "batch": run.batch,
            "latent_frames": run.frames,
            "video_frames": units.video_frames(run.frames),
            "pixels": [units.pixels * side for side in run.size],
        }

    def _means(self, steps: int, has_later_chunks: bool) -> list[float]:
        if self.mean_steps is None:
            return [mean for mean in USUAL_MEAN_STEPS if mean < steps and has_later_chunks]
        if self.mean_steps and not has_later_chunks:
            raise ValueError("--mean-steps is for the chunks after the first, and --frames gives only one chunk")
        return sorted(set(self.mean_steps), reverse=True)


def clip_depths(pipe: Pipeline, depths: Tensor) -> Tensor:
    """Return a copy of the depths in which the first chunk takes all of its steps, as it does in `generate`."""
    depths = depths.clone()
    depths[:, : pipe.window.chunk] = len(pipe.schedule.for_chunk(0, 0).timesteps)
    return depths


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and check_int(f"--{name}", count, 1) > MOST:
            raise ValueError(f"--{name} must be at most {MOST}; got {count}")


def clustered_depths(mean: float, shape: Sequence[int], chunk: int, steps: int = 4) -> Tensor:
    """Return seeded depths [B, F, H/2, W/2] in smooth blobs, with the given mean in every chunk.

    The same share p of the active tokens survives each step, so that `mean = 1 + p + p^2 + ...`. Above a mean of 1,
    some tokens of every chunk reach the last step: no pass is spared as a whole.
    """
    B, F, H, W = shape
    shares = geometric_shares(mean, steps)
    field = torch.randn(B * F // chunk, chunk, H, W, generator=torch.Generator().manual_seed(0))
    ranks = ops.smooth_scores(ops.smooth_scores(field)).flatten(1).argsort().argsort()
    survivors = [max(round(share * chunk * H * W), int(mean > 1)) for share in shares]
    return sum((ranks < count for count in survivors), torch.ones_like(ranks)).view(B, F, H, W)


class ReplayedDepths(FixedDepths):
    """Commits at given depths, after doing all of the training-free verifier's work, so that its cost is timed."""

    def __init__(self, depths: Tensor, repeats: bool = False, full_first_chunk: bool = False) -> None:
        super().__init__(depths)
        self.full_first_chunk = full_first_chunk
        self.reads_frame = not repeats

    def check(self, batch: int, frames: int | None, grid: tuple[int, int], steps: int) -> None:
        """Check nothing: the workload has checked the depths, and a warm-up replays only the first chunks."""

    def score(self, draft: Draft) -> Tensor:
        """Return the replayed scores. With `repeats`, the depths of one chunk of one video serve for all."""
        return super().score(draft if self.reads_frame else draft._replace(frame=0)).expand_as(draft.active)

    def commit(self, scores: Tensor, draft: Draft) -> ops.Commit:
        real = TrainingFree()
        real.commit(real.score(draft), draft)
        return super().commit(scores, draft)


def random_refresh(config: Any, schedule: Schedule = FOUR_STEPS) -> KVRefresh:
    """Return a `KVRefresh` with seeded maps of the default rank, which change a key or value by about a tenth."""
    if config.num_layers < 2:
        raise ValueError("refresh maps are for the layers after the first, and this model has one")
    rank = default_rank(config)
    maps = RefreshMaps(len(schedule.timesteps), config.num_layers, config.dim, config.out_dim, rank)
    maps.requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    maps.down.normal_(std=maps.down.shape[2] ** -0.5, generator=generator)
    maps.up.normal_(std=0.1 * rank**-0.5, generator=generator)
    sizes = {"num_layers": config.num_layers, "channels": config.out_dim, "rank": rank}
    timesteps = " ".join(map(repr, schedule.timesteps))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "random.safetensors"
        save_auxiliary(path, FORMAT, maps, {"width": config.dim, **sizes, "timesteps": timesteps})
        return KVRefresh(path, other_weights=True)
