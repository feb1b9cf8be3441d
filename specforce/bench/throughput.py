"""The benchmarks of clips and of live streams. Every timed rollout is checked against another route to its latents."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from ..engine import no_graphs_reason, to_tokens
from ..ops.testing import timing
from ..pipeline.streams import Engine
from ..sampling.rollout import inference, start_video
from ..utils.arithmetic import cdiv
from ..utils.files import replacing
from .end_to_end import EndToEnd, default_first
from .runs import BARE, Run, time_runs
from .tables import label

SMALL_PASS = 128  # rows
GAINS = {"plain": "engine_gain", "compiled": "engine_gain_over_compiled"}  # by baseline
Task = Callable[[], None]
Limits = Callable[[Run], dict[str, float | None]]  # returns a run's FPS at the roofline, by span


class Throughput:
    """Measures the runs of one report, the dense one first.

    The last depth map also serves the ablation and the trace.
    """

    def __init__(
        self, figures: dict[str, Any], runs: list[Run], limits: Limits | None, ablate: bool, compiles: bool
    ) -> None:
        self.figures = figures
        self.runs = runs
        self.limits = limits
        self.dense = runs[0]
        self.fewest = [run for run in runs if not run.name][-1]
        self.device = self.dense.model.device
        self.on_gpu = self.device.type == "cuda"
        wraps = {"plain": lambda block: block} | ({"compiled": _compiled} if compiles else {})
        has_plain = self.dense.pipe.family.benchmark.plain_chunks
        self.baselines = {name: replace(self.dense, plain=wrap) for name, wrap in wraps.items() if has_plain}
        self.ablation = _ablation(self.dense, self.fewest) if ablate else {}
        self.compiles = compiles
        # No context policy, like the plain sampler.
        self.exact = self.dense.on(context=()) if self.dense.context else self.dense
        self._checks: dict[str, dict[str, Any]] = {}

    def tasks(self, repeats: int, end_to_end: EndToEnd, trace: Path | None) -> list[Task]:
        """Return the measurements, each of which adds to `figures`.

        The main ones come first, in case the run is stopped.
        """
        baselines = list(self.baselines.values())
        main = [*baselines[:1], *self.runs]
        others = [*(stage for stage in self.ablation.values() if isinstance(stage, Run)), *baselines[1:]]

        def timed(runs: list[Run]) -> list[Task]:
            return [partial(self._warm_up, runs), *repeats * [partial(self._time, runs)]]

        # A CPU's speed drifts, so all its runs take turns. A model keeps few workspaces, so on a GPU each layout's
        # runs stay together, right after its warm-up.
        tasks = [self._cold_start, self._small_pass, *timed(main if self.on_gpu else main + others)]
        if end_to_end.decoder.name:
            for run in default_first(self.runs):
                if end_to_end.is_asked or run.name or run is self.fewest:
                    tasks.append(partial(self._end_to_end, end_to_end, run))
        if self.on_gpu:
            for run in others:
                tasks += timed([run])
        if end_to_end.decoder.kind == "wan" and end_to_end.is_asked:
            tasks.append(partial(self._decoders, end_to_end, repeats))
        if trace is not None:  # last, because the profiler's hooks can slow later launches
            tasks.append(partial(self._write_trace, trace))
        return tasks

    def _cold_start(self) -> None:
        """Time the process's first clip, which also gives the engine's peak memory before anything else has run."""
        timing.reset_peak_memory(self.device)
        warm_up, _ = timing.timed(self.device, self.fewest.warm_up)
        chunks = self.fewest.start()
        first, _ = timing.timed(self.device, next, chunks)
        list(chunks)
        memory = timing.peak_memory(self.device)
        self.figures |= {"warm_up_s": warm_up, "cold_start_s": warm_up + first, "peak_memory_bytes": memory}

    def _small_pass(self) -> None:
        """Time one pass on a few rows, from the host's call to the device's end, in the clip's fullest window."""
        run = self.dense
        chunk = run.window.chunk
        latents = torch.randn(run.batch, run.model.config.out_dim, chunk, *run.size, device=self.device)
        x = to_tokens(latents, run.pipe.preset.patch)
        with closing(start_video(run.model, run.request())) as video, inference(run.model):
            video.set_prompt(run.prompt())
            while video.start + chunk < run.window.live(run.frames):
                video.finish(latents)
            video.step(x, 1000.0, video.all_tokens)
            active = video.first_rows(min(SMALL_PASS, video.all_tokens.total))
            rounds = range(25 if self.on_gpu else 3)
            seconds = statistics.median(timing.timed(self.device, video.step, x, 625.0, active)[0] for _ in rounds)
            self.figures["small_pass"] = {"rows": active.total, "keys": video.kv_len, "ms": 1e3 * seconds}

    def _warm_up(self, runs: list[Run]) -> None:
        for run in runs:
            if self.on_gpu and not run.plain:
                run.warm_up()
            # torch.compile takes three runs: to compile, to warm up and to record.
            for _ in range(3 if run.plain is _compiled else self.on_gpu):
                list(run.start())

    def _time(self, runs: list[Run]) -> None:
        """Time one repeat of the runs and update the figures. No speed is reported without a check of its latents."""
        time_runs(runs)
        baselines = {name: run for name, run in self.baselines.items() if run.repeats}
        if baselines and not self.exact.repeats:
            time_runs([self.exact])
        for name, baseline in baselines.items():
            self._check(f"every step against the {name} sampler", [self.exact.error(baseline)])
            self.figures[name] = baseline.speeds()
        self.figures["runs"] = []
        for run in self.runs:
            figures = run.figures(self.dense, **{GAINS[name]: baseline for name, baseline in baselines.items()})
            if run is not self.exact or not baselines:
                self._check(f"{label(figures)} against the unmerged torch backend", [run.error(run.reference)])
            if self.limits:
                limits = self.limits(run).items()
                figures["limit"] = {span: x and {"fps": x, "share": figures["fps"][span] / x} for span, x in limits}
            self.figures["runs"].append(figures)
        if refresh := getattr(self.fewest.method, "refresh", None):
            self.figures["refresh"] = self.fewest.refresh_figures(refresh.rank, self.dense)

        self.figures["ablation"] = []
        for number, (name, stage) in enumerate(self.ablation.items()):
            if isinstance(stage, str):
                self.figures["ablation"].append({"name": name, "not_run": stage})
            elif stage.repeats:
                self.figures["ablation"].append({"name": name, **stage.speeds()})
                self._check(f"ablation: {name}", [stage.error(self.fewest if number else self.dense)])

    def _end_to_end(self, end_to_end: EndToEnd, run: Run) -> None:
        figures, errors = end_to_end.measure(run)
        self.figures.setdefault("end_to_end", {"decoder": end_to_end.decoder.name, "runs": []})["runs"].append(figures)
        self._check(f"{label(figures)} end to end against each stage alone", errors)

    def _decoders(self, end_to_end: EndToEnd, repeats: int) -> None:
        self.figures["decoders"], errors = end_to_end.beside_others(self.dense, repeats, self.compiles)
        self._check("our decoder against the others", errors)

    def _write_trace(self, trace: Path) -> None:
        self._warm_up([self.fewest])
        _, profiler = timing.profiled(lambda: list(self.fewest.start()), self.device)
        with replacing(trace) as temporary:
            profiler.export_chrome_trace(str(temporary))

    def _check(self, name: str, errors: list[float]) -> None:
        """Record a check. One that has failed stays failed, whatever later repeats give."""
        if name not in self._checks or self._checks[name]["ok"]:
            self._checks[name] = self.dense.check(name, errors)
        self.figures["checks"] = list(self._checks.values())


@cache
def _compiled(block: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a block, once for all blocks. On a GPU it replays as a CUDA graph, so its outputs must be cloned."""
    compiled = torch.compile(block, mode="reduce-overhead", fullgraph=True)
    return lambda *inputs: [output.clone() for output in compiled(*inputs)]


def _ablation(dense: Run, sparse: Run) -> dict[str, Run | str]:
    """Return the ablation's stages, each adding one optimisation to the last. A string says why a stage cannot run."""
    layout = dense.request().layout
    no_kernels = layout.kernels.backend == "torch" and "the backend is torch"
    no_graphs = "they are turned off" if dense.engine["graphs"] is False else no_graphs_reason(dense.model, layout)
    return {
        "ring cache and exact savings": dense.on(**BARE),
        "+ compaction": sparse.on(**BARE),
        "+ fused kernels": no_kernels or sparse.on(graphs=False, merge=False),
        "+ merged clean pass": sparse.on(graphs=False),
        "+ graphs": no_graphs or sparse.on(),
    }


def stream_tasks(figures: dict[str, Any], runs: list[Run], count: int, repeats: int) -> list[Callable[[], None]]:
    """Return tasks that time `count` streams: one for each chosen method, and one for each depth map's last chunk.

    Each task adds to `figures`.
    """
    window = runs[0].window
    if window.size is None:
        raise ValueError(f"live streams need a window with a size; got {window}")
    real_time = runs[0].pipe.preset.units.fps
    figures |= {"format": "specforce-bench-streams", "batch": count, "real_time_fps": real_time}
    figures |= {"engines": [], "checks": []}
    timed = repeats * runs[0].frames // window.chunk
    steps = count - 1 + cdiv(window.size, window.chunk) + timed

    def measure(run: Run) -> None:
        """Time streams that join one step apart, so that no two are at one position, once all their windows are full.

        The first stream also runs alone, a chunk after each step, for the check and a ratio.
        """
        one_chunk = run.depths[:1, -window.chunk :]
        run = run if run.name else run.replaying(one_chunk, getattr(run.method, "refresh", None), repeats=True)
        shared, alone = (replace(run, depths=one_chunk.repeat(1, steps, 1, 1)) for _ in range(2))
        options = {name: value for name, value in run.engine.items() if name != "group"}
        options |= {"method": run.method, "size": run.size, "window": window, "schedule": run.pipe.schedule}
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
    """Return the latency figures of all of a stream's chunks, from when it joined."""
    median, p99 = timing.quantiles_ms(seconds)
    return {"chunks": len(seconds), "median_ms": median, "p99_ms": p99, "p99_fps": 1e3 * chunk_frames / p99}
