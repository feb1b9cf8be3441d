"""Many live streams in one engine: their total speed, and each one's latency."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from ..models.units import WAN
from ..serving import Engine
from ..speculative import SpeculativeForcing
from ..verifiers.base import Draft
from . import timing
from .cases import relative_error
from .runs import Run, Setup
from .tables import label
from .workload import ReplayedDepths

FORMAT = "specforce-bench-streams"
REAL_TIME_FPS = WAN.fps


class RepeatedDepths(ReplayedDepths):
    """One chunk's depths [1, F, H/2, W/2], replayed for every chunk of every video."""

    def __init__(self, depths: Tensor) -> None:
        super().__init__(depths)
        self.reads_frame = False

    def score(self, draft: Draft) -> Tensor:
        return super().score(draft._replace(frame=0)).expand_as(draft.active)


class Streams:
    """`count` streams for each chosen method, and for the first chunk of each depth map."""

    def __init__(self, setup: Setup, count: int, maps: list[Tensor], chosen: list[Run], repeats: int) -> None:
        window = setup.window
        if window.size is None:
            raise ValueError(f"live streams need a window with a size; got {window}")
        replays = [SpeculativeForcing(RepeatedDepths(depths[:1, : window.chunk]), setup.refresh) for depths in maps]
        self.runs = [*(Run(setup, method) for method in replays), *chosen]
        self.count = count
        self.timed = repeats * setup.chunks
        self.steps = count - 1 + -(-window.size // window.chunk) + self.timed
        self.figures: dict[str, Any] = {"format": FORMAT, "batch": count, "real_time_fps": REAL_TIME_FPS}
        self.figures |= {"engines": [], "checks": []}

    def tasks(self) -> list[Callable[[], None]]:
        return [partial(self._measure, run) for run in self.runs]

    def _measure(self, run: Run) -> None:
        """The streams join one step apart, so that no two are at one position, and are timed once all windows are full.

        The first stream also runs alone, a chunk after each step, for the check and a ratio.
        """
        setup = replace(run.setup, frames=self.steps * run.setup.window.chunk)
        run = replace(run, setup=setup)
        model = setup.model
        options = {name: value for name, value in setup.engine.items() if name != "group"}
        latencies: dict[int, list[float]] = defaultdict(list)
        alone_seconds, depths = [], []
        errors: list[float] = []
        agree = True  # rounding can change a chosen method's decisions, and the check ends where it does
        run.warm_up()
        engine = Engine(
            model, max_streams=self.count, method=run.method, size=setup.size, window=setup.window, **options
        )
        with engine, closing(run.chunks()) as alone:
            engine.warm_up()
            ids = []
            for number in range(self.steps):
                if number < self.count:
                    ids.append(engine.add(setup.prompt(), seed=number, conditioning=setup.conditioning))
                seconds, chunks = timing.timed(model.device, engine.step)
                for failure in engine.failures.values():
                    raise failure
                for id in chunks:
                    latencies[id].append(seconds)
                seconds, chunk = timing.timed(model.device, next, alone)
                alone_seconds.append(seconds)
                depths.append(float(chunk.depths.double().mean()))
                agree &= not (run.name and errors) or chunk.depths.equal(chunks[ids[0]].depths)
                if agree:
                    errors.append(relative_error(chunks[ids[0]].latents, chunk.latents.double()))

        chunk_frames = WAN.stride * setup.window.chunk
        streams = [_latency(seconds, chunk_frames) for seconds in latencies.values()]
        figures = {
            "method": run.name,
            "mean_steps": statistics.fmean(depths[-self.timed :]),
            "total_fps": self.count * chunk_frames * self.timed / sum(latencies[ids[0]][-self.timed :]),
            "alone_fps": chunk_frames * self.timed / sum(alone_seconds[-self.timed :]),
            "streams": streams,
            "real_time_streams": sum(each["p99_fps"] > REAL_TIME_FPS for each in streams),
        }
        self.figures["engines"].append(figures)
        self.figures["checks"].append(setup.check(f"{label(figures)}, the first stream against itself alone", errors))


def _latency(seconds: list[float], chunk_frames: int) -> dict[str, float]:
    """Of all of a stream's chunks, from its joining on."""
    median, p99 = timing.quantiles_ms(seconds)
    return {"chunks": len(seconds), "median_ms": median, "p99_ms": p99, "p99_fps": 1e3 * chunk_frames / p99}
