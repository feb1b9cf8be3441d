"""Every method on the very same chunks: those of a dense rollout, with its history and its noise."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..bench.flops import refresh_flops, step_work
from ..bench.timing import timed
from ..dense_oracle import DenseRun, FreshKeys
from ..engine.request import Request
from ..engine.schedule import Schedule
from ..engine.video import Video
from ..method import Denoised, Method, Noise
from ..refresh.kv_refresh import KVRefresh
from ..speculative import SpeculativeForcing
from ..verifiers import FixedDepths
from .metrics import chunk_error


def shuffled(depths: Tensor, chunk: int, seed: int) -> Tensor:
    """The depths [1, F, H/2, W/2] of each chunk, dealt to its tokens at random."""
    rows = depths.cpu().reshape(-1, chunk * depths[0, 0].numel())
    order = torch.rand(rows.shape, generator=torch.Generator().manual_seed(seed % 2**63)).argsort(1)
    return rows.gather(1, order).view_as(depths)


class SameHistory(Method):
    """Runs each of `methods` on every chunk of one video, and goes on with the dense result.

    `randoms` maps further rows to the row whose depths they take, shuffled. Times leave the clean passes out.
    The errors of the rows in `split` are divided into the choice of tokens and stale keys.
    """

    def __init__(
        self, methods: Mapping[str, Method], randoms: Mapping[str, str], seed: int, split: Sequence[str] = ()
    ) -> None:
        self.split = split
        self.methods = methods
        self.randoms = randoms
        self.seed = seed
        self.seconds: dict[str, float] = defaultdict(float)
        self.by_chunk: dict[str, list[dict[str, float]]] = defaultdict(list)
        self.uniform: list[list[float]] = []  # by chunk, the error of stopping after each step

    def begin(self, video: Video, request: Request) -> None:
        for method in self.methods.values():
            method.begin(video, request)

    def denoise(self, video: Video, noise: Noise, schedule: Schedule) -> Denoised:
        video.write_pending()
        drafts = DenseRun(video, noise, schedule).drafts
        dense = drafts[-1].latents
        results: dict[str, Denoised] = {}
        for name in (*self.methods, *self.randoms):
            if name in self.methods:
                method = self.methods[name]
            else:
                depths = shuffled(results[self.randoms[name]].depths, video.window.chunk, self.seed + video.start)
                method = SpeculativeForcing(_replayed(video, depths))
            seconds, results[name] = timed(video.model.device, method.denoise, video, noise, schedule)
            self.seconds[name] += seconds
        if video.start:
            self.uniform.append([chunk_error(draft.latents, dense) for draft in drafts])
            for name, (latents, depths, _) in results.items():
                figures = {"error": chunk_error(latents, dense), "same_history_steps": float(depths.double().mean())}
                if name in self.split:
                    fresh = FreshKeys(video, noise, schedule, _replayed(video, depths)).run().latents
                    figures["choice_error"] = chunk_error(fresh, dense)
                    figures["stale_error"] = figures["error"] - figures["choice_error"]
                if refresh := getattr(self.methods.get(name), "refresh", None):
                    figures["refresh_steps"] = _refresh_steps(video, refresh, depths)
                self.by_chunk[name].append(figures)
        return Denoised(dense, len(drafts) * video.all_tokens.mask.long())

    def figures(self, name: str) -> dict[str, float]:
        """A row's means over the chunks after the first. Uniform steps are interpolated to its cost."""
        chunks = self.by_chunk[name]
        means = {figure: statistics.fmean(chunk[figure] for chunk in chunks) for figure in chunks[0]}
        uniform = np.mean(self.uniform, 0)
        at_its_cost = np.interp(means["same_history_steps"], range(1, len(uniform) + 1), uniform)
        return means | {"uniform_error": float(at_its_cost), "denoising_seconds": self.seconds[name]}


def _replayed(video: Video, depths: Tensor) -> FixedDepths:
    """One chunk's depths, for the video's current chunk."""
    return FixedDepths(depths.repeat(1, video.start // video.window.chunk + 1, 1, 1))


def _refresh_steps(video: Video, refresh: KVRefresh, depths: Tensor) -> float:
    """The FLOPs of a chunk's refreshes, in full passes."""
    config = video.model.config
    committed = [float((depths < step).double().mean()) for step in range(2, int(depths.max()) + 1)]
    flops = sum(refresh_flops(config, 1, share, refresh.rank) for share in committed if share)
    return flops / step_work(config, 1, 1, video.kv_len).flops
