"""Many live streams in one engine: their total speed, and each one's latency."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..serving import Engine
from . import timing
from .runs import Run
from .tables import label


def stream_tasks(figures: dict[str, Any], runs: list[Run], count: int, repeats: int) -> list[Callable[[], None]]:
    """`count` streams for each chosen method, and for the first chunk of each depth map. Each adds to `figures`."""
    window = runs[0].window
    if window.size is None:
        raise ValueError(f"live streams need a window with a size; got {window}")
    real_time = runs[0].pipe.preset.units.fps
    figures |= {"format": "specforce-bench-streams", "batch": count, "real_time_fps": real_time}
    figures |= {"engines": [], "checks": []}
    timed = repeats * runs[0].frames // window.chunk
    steps = count - 1 + -(-window.size // window.chunk) + timed

    def measure(run: Run) -> None:
        """The streams join one step apart, so that no two are at one position, and are timed once all windows are full.

        The first also runs alone, a chunk after each step, for the check and a ratio.
        """
        first_chunk = run.depths[:1, : window.chunk]
        run = run if run.name else run.replaying(first_chunk, getattr(run.method, "refresh", None), repeats=True)
        shared, alone = (replace(run, depths=first_chunk.repeat(1, steps, 1, 1)) for _ in range(2))
        options = {name: value for name, value in run.engine.items() if name != "group"}
        options |= {"method": run.method, "size": run.size, "window": window}
        latencies: dict[int, list[float]] = defaultdict(list)
        alone_seconds, pairs = [], []
        alone.warm_up()
        with Engine(run.model, max_streams=count, **options) as engine, closing(alone.chunks()) as own_chunks:
            engine.warm_up()
            for number in range(steps):
                if number < count:
                    engine.add(run.prompt(), seed=number, conditioning=alone.conditioning)
                seconds, chunks = timing.timed(run.model.device, engine.step)
                for failure in engine.failures.values():
                    raise failure
                for id in chunks:
                    latencies[id].append(seconds)
                seconds, chunk = timing.timed(run.model.device, next, own_chunks)
                alone_seconds.append(seconds)
                pairs.append((chunks[min(chunks)], chunk))
        for each, made in zip((shared, alone), zip(*pairs, strict=True), strict=True):
            each.latents = [chunk.latents for chunk in made]
            each.depths = torch.cat([chunk.depths for chunk in made], 1)

        frames = run.pipe.preset.units.stride * window.chunk
        streams = [_latency(seconds, frames) for seconds in latencies.values()]
        entry = {
            "method": run.name,
            "mean_steps": float(alone.depths[:, -timed * window.chunk :].double().mean()),
            "total_fps": count * frames * timed / sum(latencies[min(latencies)][-timed:]),
            "alone_fps": frames * timed / sum(alone_seconds[-timed:]),
            "real_time_streams": sum(each["p99_fps"] > real_time for each in streams),
            "streams": streams,
        }
        figures["engines"].append(entry)
        figures["checks"].append(run.check(f"{label(entry)}, a stream against itself alone", [shared.error(alone)]))

    return [partial(measure, run) for run in runs]


def _latency(seconds: list[float], chunk_frames: int) -> dict[str, float]:
    """Of all of a stream's chunks, from its joining on."""
    median, p99 = timing.quantiles_ms(seconds)
    return {"chunks": len(seconds), "median_ms": median, "p99_ms": p99, "p99_fps": 1e3 * chunk_frames / p99}
