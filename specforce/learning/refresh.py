"""Fitting the maps of `KVRefresh`: ridge regressions, solved in closed form from sums over a few rollouts."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from ..engine import (
    ActiveTokens,
    ChunkDraft,
    Generator,
    KVCache,
    Noise,
    Request,
    Schedule,
    Step,
    StepOutput,
    Video,
    save_auxiliary,
)
from ..evaluation.metrics import SameHistory
from ..jobs.journal import begun_with
from ..jobs.runner import JobRunner, PathLike, Prompts
from ..jobs.sparing import spares_inputs
from ..methods.recipe import wrapped
from ..ops.kv_refresh import read_unrotated
from ..pipeline import Pipeline
from ..sampling.oracle import forward_with_fresh_keys
from ..sampling.refresh import (
    FORMAT,
    KVRefresh,
    RefreshMaps,
    check_can_refresh,
    default_rank,
    feature_count,
    map_features,
)
from ..sampling.sampler import Denoised, Method
from ..sampling.speculative import SpeculativeForcing, speculative_forcing
from ..sampling.verification import Verification
from ..utils.files import open_tensors, write_tensors
from ..utils.memory import check_fits
from ..utils.progress import tracked
from ..utils.report import Report
from ..verifiers import Verifier
from ..verifiers.fixed import rising_shares
from .training import Training, training, work_folder

SAVE_EVERY = 60  # seconds. At the 1.3B model's size the sums are 7 GB
LEAST_SAVING = 0.1  # mean steps that the rollouts must save
RIDGE = 1.0
ROUNDING = 1e-5  # of the mean diagonal: a further penalty, which covers the rounding of sums in float32


class Sums:
    """XᵀX and XᵀY of each later step and later layer, and how many videos they cover."""

    def __init__(self, model: Generator, steps: int) -> None:
        outputs = 2 * model.config.dim
        inputs = outputs + feature_count(model.config.out_dim)
        shape = steps - 1, model.config.num_layers - 1, inputs
        size = 4 * torch.Size(shape).numel() * (inputs + outputs)
        check_fits(size, model.device, "fitting the refresh", "use a device with more memory")
        self.gram = torch.zeros((*shape, inputs), device=model.device)
        self.cross = torch.zeros((*shape, outputs), device=model.device)
        self.videos = 0

    def add(self, step: int, layer: int, x: Tensor, y: Tensor) -> None:
        self.gram[step - 2, layer - 1].addmm_(x.T, x)
        self.cross[step - 2, layer - 1].addmm_(x.T, y)

    def save(self, path: Path) -> None:
        write_tensors(path, {"gram": self.gram, "cross": self.cross}, {"videos": self.videos})

    def restore(self, path: Path) -> None:
        file = open_tensors(path)
        self.gram.copy_(file.get_tensor("gram"))
        self.cross.copy_(file.get_tensor("cross"))
        self.videos = int(file.metadata()["videos"])


def low_rank_ridge(gram: Tensor, cross: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return `down` and `up`: the ridge solution, projected onto the leading directions of its own outputs."""
    gram = gram.double()
    penalty = RIDGE + ROUNDING * gram.diagonal().mean()
    weights = torch.linalg.solve(gram + penalty * torch.eye(len(gram), device=gram.device), cross.double())
    _, directions = torch.linalg.eigh(weights.T @ gram @ weights)  # in ascending order
    leading = directions[:, -rank:]
    return weights @ leading, leading.T


@dataclass(frozen=True, eq=False)
class _Collecting(Method):
    """Runs Speculative Forcing with fresh keys, and adds their differences from the stale keys to the sums."""

    verifier: Verifier
    sums: Sums

    def check(self, model: Generator, request: Request) -> None:
        SpeculativeForcing(self.verifier).check(model, request)
        if (kernel := request.layout.kernels.attention).cache != "float":
            raise ValueError(f"fitting reads a cache of floats, which --attention {kernel.name} lacks")

    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        if video.start == 0:
            return SpeculativeForcing(None).denoise(video, noise, schedule)
        verification = Verification(video, schedule, self.verifier)
        return speculative_forcing(video, noise, _Differences(self.sums).forward, verification)


class _Differences:
    """Adds to the sums how the committed tokens' fresh keys and values differ from their stale ones."""

    def __init__(self, sums: Sums) -> None:
        self.sums = sums
        self.stale: dict[int, Tensor] = {}  # by layer

    def forward(self, chunk: ChunkDraft, active: ActiveTokens, step: Step) -> StepOutput:
        output = forward_with_fresh_keys(chunk, active, step)
        committed = ~active.mask.flatten()
        for layer in range(1, chunk.video.model.config.num_layers):
            fresh = _keys_and_values(chunk.video, layer)
            stale = self.stale.get(layer, fresh)
            if step.number > 1:
                inputs = torch.cat([stale, map_features(chunk.draft, chunk.latest_noise)], 1)
                self.sums.add(step.number, layer, inputs[committed], (fresh - stale)[committed])
            self.stale[layer] = torch.where(committed[:, None], stale, fresh)
        return output


def _keys_and_values(video: Video, layer: int) -> Tensor:
    cache = cast(KVCache, video.runner.workspace.cache)
    slots, cos, sin = (x[0] for x in video.segment[:3])
    return read_unrotated(cache.all_keys[layer, None], cache.all_values[layer, None], slots, cos, sin)[0]


@spares_inputs()
def fit_refresh(
    pipe: Pipeline,
    prompts: Prompts | None = None,
    *,
    mean_steps: float = 1.7,
    keep: Sequence[float] | None = None,
    rank: int | None = None,
    videos: int = 12,
    output: PathLike = "refresh.safetensors",
    seed: int = 200_000,
    **settings: Any,
) -> Report:
    """Fit the maps of `KVRefresh` on rollouts under `mean_steps` or the step plan `keep`.

    This is `specforce fit-refresh`, where `keep` is `--budget`. `settings` are the command's other flags: `frames`
    counts video frames (81) or seconds ("5s"), and `size` pixels. A `Pipeline` call counts latents instead.
    """
    config = pipe.model.config
    timesteps = pipe.schedule.timesteps
    steps = len(timesteps)
    runner = JobRunner(pipe, **settings)
    check_can_refresh(pipe.model)
    if config.num_layers < 2 or steps < 2:
        raise ValueError("there is nothing to fit for one layer or one step: use --refresh first-layer")
    mean_steps = 1 + sum(keep) if keep else mean_steps
    if mean_steps > steps - LEAST_SAVING:
        raise ValueError(f"--mean-steps must be at most {steps - LEAST_SAVING}, so that tokens commit")
    if (rank or 0) > 2 * config.dim:
        raise ValueError(f"--rank must be at most twice the model's width, {2 * config.dim}; got {rank}")
    # Work from release 0.1.0 stored no shares, and resumes with falling ones.
    if not keep and begun_with(work_folder(output)).get("keep") != []:
        keep = rising_shares(mean_steps, steps)
    verifier = wrapped(pipe.preset.verifier, {"keep": keep} if keep else {"budget": mean_steps}, steps)
    sizes = {"num_layers": config.num_layers, "channels": config.out_dim, "rank": rank or default_rank(config)}
    maps = RefreshMaps(steps, config.num_layers, config.dim, config.out_dim, sizes["rank"]).requires_grad_(False)

    with training(runner, prompts, videos, seed, output, mean_steps=mean_steps, keep=keep or (), rank=rank) as run:
        sums = _collect(run, verifier)
        if not sums.gram.any():
            raise ValueError("no token was committed early, so there is nothing to fit: lower --mean-steps")
        places = [(step, layer) for step in range(steps - 1) for layer in range(config.num_layers - 1)]
        for place in tracked(places, len(places), "solving", "map"):
            maps.down[place], maps.up[place] = low_rank_ridge(sums.gram[place], sums.cross[place], sizes["rank"])
        metadata = {**runner.identity, **sizes, "timesteps": " ".join(map(repr, timesteps))}
        save_auxiliary(run.output, FORMAT, maps, metadata)
        refreshes = {"stale": None, "first layer": KVRefresh(), "fitted": KVRefresh(run.output)}
        methods = {name: SpeculativeForcing(verifier, refresh) for name, refresh in refreshes.items()}
        probes = [SameHistory(methods, {}, job.seed) for job in run.held_out]
        for job, probe in tracked(zip(run.held_out, probes, strict=True), len(probes), "checking", "video"):
            runner.run(job, probe)
    errors = {name: statistics.fmean(probe.figures(name)["error"] for probe in probes) for name in methods}
    rows = {f"{name} keys": {"": error} for name, error in errors.items()}
    return run.report(maps, "error", rows, rank=sizes["rank"], held_out_error=errors)


def _collect(run: Training, verifier: Verifier) -> Sums:
    pipe = run.runner.pipe
    sums = Sums(pipe.model, len(pipe.schedule.timesteps))
    checkpoint = run.journal.path("sums", ".safetensors")
    if checkpoint.exists():
        sums.restore(checkpoint)
    saved_at = time.monotonic()
    left = run.jobs[sums.videos :]
    for job in tracked(left, len(left), "collecting", "video"):
        run.runner.run(job, _Collecting(verifier, sums))
        sums.videos += 1
        if time.monotonic() - saved_at > SAVE_EVERY or sums.videos == len(run.jobs):
            sums.save(checkpoint)
            saved_at = time.monotonic()
    return sums
