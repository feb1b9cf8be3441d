"""From a clip's times, measured or projected, to a report's figures."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..engine.generator import Config
from ..engine.window import Window
from ..models.units import WAN
from .flops import STEPS, chunk_flops, ideal_long_video, refresh_flops, step_work
from .timing import quantiles_ms, standard_error


class Times(NamedTuple):
    window: Window
    depths: Tensor  # [B, F, H/2, W/2]
    repeats: list[list[float]]  # seconds, by repeat and chunk
    steps: list[list[dict[str, list[float]]]]  # the seconds of each named range, by repeat and chunk

    @property
    def mean_steps(self) -> float:
        return float(self.depths.double().mean())

    @property
    def seconds(self) -> list[float]:
        """Each chunk's median."""
        return [statistics.median(times) for times in zip(*self.repeats, strict=True)]

    @property
    def spans(self) -> dict[str, slice | None]:
        """The whole clip, and the chunks whose steps and clean pass all see a full window, if there are any."""
        chunks = self.depths.shape[1] // self.window.chunk
        first = -(-self.window.size // self.window.chunk) if self.window.size else chunks
        return {"whole_clip": slice(None), "full_window": slice(first, None) if first < chunks else None}

    @property
    def last_span(self) -> slice:
        return self.spans["full_window"] or slice(None)

    def fps(self, seconds: Sequence[float]) -> dict[str, Any]:
        """By span, from each chunk's seconds."""
        ends = [len(self.depths) * WAN.video_frames(i * self.window.chunk) for i in range(len(seconds) + 1)]
        frames = [end - start for start, end in itertools.pairwise(ends)]
        return {name: span and sum(frames[span]) / sum(seconds[span]) for name, span in self.spans.items()}

    def in_range(self, name: str) -> list[float]:
        return [took for repeat in self.steps for chunk in repeat[self.last_span] for took in chunk.get(name, [])]


def speeds(times: Times) -> dict[str, Any]:
    fps = times.fps(times.seconds)
    repeats = [times.fps(seconds) for seconds in times.repeats]
    median, p99 = quantiles_ms(times.repeats)
    return {
        "mean_steps": times.mean_steps,
        "repeats": len(repeats),
        "fps": fps,
        "fps_error": {name: value and standard_error([one[name] for one in repeats]) for name, value in fps.items()},
        "chunk_ms": {"median": median, "p99": p99, "first": 1e3 * times.seconds[0]},
    }


def run_figures(config: Config, times: Times, dense: Times, baselines: dict[str, Times]) -> dict[str, Any]:
    """Its speeds, its gains over our four steps, and theirs over each baseline."""
    dense_flops, flops = (chunk_flops(config, times.window, each.depths) for each in (dense, times))

    def over(span: slice) -> dict[str, float]:
        speed_up = sum(dense.seconds[span]) / sum(times.seconds[span])
        ideal = sum(dense_flops[span]) / sum(flops[span])
        return {
            **{name: sum(other.seconds[span]) / sum(dense.seconds[span]) for name, other in baselines.items()},
            "speculation_gain": speed_up,
            "ideal": ideal,
            "realised_over_ideal": speed_up / ideal,
            "tflops": sum(flops[span]) / sum(times.seconds[span]) / 1e12,
        }

    # A step includes its verifier and refresh, and the first the merged clean pass.
    total = sum(sum(seconds[times.last_span]) for seconds in times.repeats)
    shares = {f"step {n}": sum(times.in_range(f"step {n}")) / total for n in range(1, STEPS + 1)}
    per_frame = math.prod(times.depths.shape[2:])
    return {
        **speeds(times),
        "ideal_long_video": ideal_long_video(config, times.window, per_frame, times.mean_steps),
        **{name: span and over(span) for name, span in times.spans.items()},
        "step_shares": {**shares, "other": max(1 - sum(shares.values()), 0)},
    }


def refresh_figures(config: Config, rank: int, times: Times, dense: Times) -> dict[str, Any]:
    """A step's refresh beside a full pass: at most so many FLOPs, and the time beside the second of four steps."""
    keys = times.window.live(times.depths.shape[1]) * times.depths[0, 0].numel()
    figures = {"rank": rank, "flops_of_a_pass": refresh_flops(config, 1, 1, rank) / step_work(config, 1, 1, keys).flops}
    if seconds := times.in_range("refresh"):
        mean = statistics.fmean(seconds)
        figures |= {"ms": 1e3 * mean, "time_of_a_pass": mean / statistics.fmean(dense.in_range("step 2"))}
    return figures
