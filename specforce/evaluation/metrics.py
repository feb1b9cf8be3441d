"""Metrics of a method: on a video's frames, uint8 [T, H, W, 3], and chunk by chunk on a dense rollout's history."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..bench.flops import chunk_cost, refresh_flops, step_work
from ..engine import Request, Schedule, Video
from ..jobs.job import Job
from ..jobs.runner import JobRunner
from ..ops.testing.timing import standard_error, timed
from ..sampling.generate import Result
from ..sampling.oracle import DenseRun, with_fresh_keys
from ..sampling.rollout import start_video
from ..sampling.sampler import Denoised, Method, Noise
from ..sampling.speculative import SpeculativeForcing
from ..utils.checks import need
from ..verifiers import FixedBudget, FixedDepths

DENSE = "every step"
SEGMENT_SECONDS = 2
JUMP = 1.5  # a chunk border whose change is this many times its neighbours' counts as a jump
Fidelity = Callable[[Tensor, Tensor], Tensor]
Quality = Callable[[Tensor, str], Tensor]


def psnr(frames: Tensor, reference: Tensor) -> Tensor:
    """Return each frame's PSNR in dB, on values in [0, 1]. Equal frames give 120."""
    return -10 * (_unit(frames) - _unit(reference)).square().mean((1, 2, 3)).double().clamp_min(1e-12).log10()


def ssim(frames: Tensor, reference: Tensor) -> Tensor:
    """Return each frame's SSIM, averaged over colours, with an unpadded 11x11 Gaussian window of sigma 1.5."""
    x = _unit(frames)
    y = _unit(reference)
    side = min(11, *x.shape[2:])
    weights = torch.softmax(-((torch.arange(side, device=x.device) - side // 2) ** 2) / (2 * 1.5**2), 0)
    moments = torch.stack([x, y, x * x, y * y, x * y]).double()  # variances are small differences of these
    mx, my, xx, yy, xy = moments.unfold(4, side, 1).matmul(weights.double()).unfold(3, side, 1).matmul(weights.double())
    brightness = (2 * mx * my + 0.01**2) / (mx**2 + my**2 + 0.01**2)
    return (brightness * (2 * (xy - mx * my) + 0.03**2) / (xx - mx**2 + yy - my**2 + 0.03**2)).mean((1, 2, 3))


def load_lpips(device: torch.device) -> Fidelity:
    network = need("lpips", "lpips").LPIPS(net="alex", verbose=False).to(device)
    return torch.no_grad()(lambda frames, reference: network(_unit(frames), _unit(reference), normalize=True).flatten())


def sharpness(frames: Tensor, prompt: str) -> Tensor:
    """Return 100 times each frame's mean absolute Laplacian: a stand-in for a quality model that needs no download."""
    grey = _unit(frames).mean(1, keepdim=True)
    return 100 * F.conv2d(grey, grey.new_tensor([[[[0, 1, 0], [1, -4, 1], [0, 1, 0]]]])).abs().mean((1, 2, 3))


def drift(qualities: Tensor, fps: int) -> float | None:
    """Return the standard deviation of the quality of whole 2-second segments; None with fewer than two."""
    length = SEGMENT_SECONDS * fps
    if len(qualities) < 2 * length:
        return None
    return float(qualities.double().unfold(0, length, length).mean(1).std(correction=0))


def later_steps(result: Result) -> float:
    """Return mean steps without the first chunk, which takes every step. A long video tends to this figure."""
    return float(result.depths[:, result.prefix_frames or result.chunk :].double().mean())


def rollout_figures(result: Result, frames: Tensor, video_frames: Callable[[int], int]) -> dict[str, float | None]:
    """Return the figures that one chunk's error misses.

    They are the change across each chunk border, relative to the four changes around it, and the drift of mean steps.
    """
    starts = range(result.prefix_frames or result.chunk, result.depths.shape[1], result.chunk)
    # The offset gives a still video a ratio of 1.
    changes = [float((b.float() - a).abs().mean()) + 1e-3 for a, b in itertools.pairwise(frames)]
    borders = [video_frames(start) - 1 for start in starts]
    ratios = np.array(
        [changes[n] / np.mean(changes[max(n - 2, 0) : n] + changes[n + 1 : n + 3] or changes) for n in borders]
    )
    steps = [float(result.depths.narrow(1, start, result.chunk).double().mean()) for start in starts]
    half = len(steps) // 2
    change = statistics.fmean(steps[-half:]) - statistics.fmean(steps[:half]) if half else None
    return {"border_ratio": float(ratios.mean()), "border_jumps": float(np.mean(ratios > JUMP)), "steps_drift": change}


def chunk_error(latents: Tensor, reference: Tensor) -> float:
    """Return the root mean square distance, over the reference's standard deviation."""
    return float((latents - reference).square().mean().sqrt() / reference.std().clamp_min(1e-6))


def estimate(values: Sequence[float | None]) -> dict[str, float | None]:
    """Return the mean over videos, and its standard error."""
    known = [value for value in values if value is not None]
    return {"mean": statistics.fmean(known) if known else None, "error": standard_error(known)}


def ratio_estimate(above: Sequence[float], below: Sequence[float]) -> dict[str, float | None]:
    """Return the ratio of two paired means, with its standard error to first order."""
    if not (base := statistics.fmean(below)):
        return estimate([])
    ratio = statistics.fmean(above) / base
    return {**estimate([(a - ratio * b) / base for a, b in zip(above, below, strict=True)]), "mean": ratio}


def _unit(frames: Tensor) -> Tensor:
    return frames.permute(0, 3, 1, 2) / 255


def shuffled(depths: Tensor, chunk: int, seed: int) -> Tensor:
    """Return depths [1, F, H/2, W/2] with those of each chunk shuffled among its tokens."""
    rows = depths.cpu().reshape(-1, chunk * depths[0, 0].numel())
    order = torch.rand(rows.shape, generator=torch.Generator().manual_seed(seed % 2**63)).argsort(1)
    return rows.gather(1, order).view_as(depths)


def plan_of(method: Method | None, steps: int) -> Any:
    """Return the method's step plan if tokens can rejoin under it, else None.

    Depths then do not say which steps ran.
    """
    verifier = method.verifier if isinstance(method, SpeculativeForcing) else None
    return verifier.for_steps(steps) if verifier and verifier.rejoins else None


def at_random(method: Method, depths: Tensor, schedule: Schedule) -> Method:
    """Return a method that runs as many tokens in each step as `method`, but picks them by `depths`."""
    plan = plan_of(method, schedule.later_steps)
    ranks = FixedDepths(depths)
    ranks.full_first_chunk = bool(plan and plan.full_first_chunk)
    return SpeculativeForcing(FixedBudget(ranks, plan.keep) if plan else ranks)


@dataclass(eq=False)
class SameHistory(Method):
    """Runs each of `methods` on every chunk of one video, and continues from the dense result, so all share a history.

    randoms:  maps the labels of further rows to the row whose depths they take, shuffled
    split:    the rows whose error is divided into that from the choice of tokens and that from stale keys

    Times leave the clean passes out.
    """

    methods: Mapping[str, Method]
    randoms: Mapping[str, str]
    seed: int
    split: Sequence[str] = ()
    skips_first: bool = False  # skip the first chunk, which only adds to the times

    def __post_init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.by_chunk: dict[str, list[dict[str, float]]] = defaultdict(list)
        self.uniform: list[list[float]] = []  # by chunk, the error of stopping after each step
        self.approximate: tuple[Any, Request] | None = None

    def on(self, runner: JobRunner, job: Job) -> "SameHistory":
        """Run the job with no approximations.

        If the runner has any, the methods run under them on a cache of their own.
        """
        self.approximate = (runner.model, runner.request(job)) if runner.approximations else None
        runner.exact.run(job, self)
        return self

    def begin(self, video: Video, request: Request) -> None:
        self.own = video
        if self.approximate:
            model, request = self.approximate
            self.own = start_video(model, request)
            video.followers.append(self.own)
        for method in self.methods.values():
            method.begin(self.own, request)

    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        own = self.own
        video.write_pending()
        own.write_pending()
        exact = DenseRun(video, noise, schedule)
        if self.skips_first and not video.start:
            return exact.result
        results: dict[str, Denoised] = {}
        for name in (*self.methods, *self.randoms):
            if name in self.methods:
                method = self.methods[name]
            else:
                depths = shuffled(results[self.randoms[name]].depths, video.window.chunk, self.seed + video.start)
                method = at_random(self.methods[self.randoms[name]], _repeated(video, depths), schedule)
            stepped = video if name == DENSE else own
            seconds, results[name] = timed(video.model.device, method.denoise, stepped, noise, schedule)
            self.seconds[name] += seconds
        if not video.start:
            return exact.result
        dense = exact.result.latents
        drafts = (exact if own is video or self.skips_first else DenseRun(own, noise, schedule)).drafts
        self.uniform.append([chunk_error(draft.latents, dense) for draft in drafts])
        for name, (latents, depths, _) in results.items():
            figures = {"error": chunk_error(latents, dense), "same_history_steps": float(depths.double().mean())}
            plan = plan_of(self.methods.get(name), len(drafts))
            if name in self.split:
                fresh = with_fresh_keys(own, noise, schedule, plan or FixedDepths(_repeated(video, depths))).latents
                figures["choice_error"] = chunk_error(fresh, dense)
                figures["stale_error"] = figures["error"] - figures["choice_error"]
            if refresh := getattr(self.methods.get(name), "refresh", None):
                figures["refresh_steps"] = _refresh_steps(video, refresh.rank, depths, plan)
            cost = chunk_cost(video if name == DENSE else own, figures["same_history_steps"])
            figures["cost"] = (cost + figures.get("refresh_steps", 0)) / chunk_cost(video, len(drafts))
            self.by_chunk[name].append(figures)
        return exact.result

    def figures(self, name: str) -> dict[str, float]:
        """Return a row's means over the chunks after the first.

        The uniform steps' error is interpolated to its cost.
        """
        chunks = self.by_chunk[name]
        means = {figure: statistics.fmean(chunk[figure] for chunk in chunks) for figure in chunks[0]}
        uniform = np.mean(self.uniform, 0)
        at_its_cost = np.interp(means["same_history_steps"], range(1, len(uniform) + 1), uniform)
        return means | {"uniform_error": float(at_its_cost), "denoising_seconds": self.seconds[name]}


def _repeated(video: Video, depths: Tensor) -> Tensor:
    """Repeat one chunk's depths for every chunk up to the video's current one."""
    return depths.repeat(1, video.start // video.window.chunk + 1, 1, 1)


def _refresh_steps(video: Video, rank: int, depths: Tensor, plan: FixedBudget | None) -> float:
    """Return the FLOPs of a chunk's KV refreshes, in full passes."""
    config = video.model.config
    keep = plan.keep if plan else [float((depths >= step).double().mean()) for step in range(2, int(depths.max()) + 1)]
    flops = sum(refresh_flops(config, 1, 1 - share, rank) for share in keep if 0 < share < 1)
    return flops / step_work(config, 1, video.kv_len).flops
