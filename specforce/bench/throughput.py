"""A benchmark of clips. Every timed rollout is checked against another route to the same latents."""

import statistics
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..engine.generator import traits_of
from ..engine.layout import no_graphs_reason
from ..engine.tokens import to_tokens
from ..models.families import family_of
from ..rollout import inference, start_video
from . import timing
from .end_to_end import DecoderChoice, measure_end_to_end
from .figures import refresh_figures, run_figures, speeds
from .roofline import Roofline
from .runs import BARE, Run, Setup, time_runs

SMALL_PASS = 128  # rows
GAINS = {"plain": "engine_gain", "compiled": "engine_gain_over_compiled"}  # by baseline


class Throughput:
    """The runs of one report, and its figures so far. The last depth map also serves the ablation and the profile."""

    def __init__(
        self, setup: Setup, maps: list[Tensor], chosen: list[Run], repeats: int, ablate: bool, compiles: bool
    ) -> None:
        self.setup = setup
        self.repeats = repeats
        self.on_gpu = setup.model.device.type == "cuda"
        self.dense = Run(setup)
        self.runs = [self.dense, *map(setup.replaying, maps), *chosen]
        self.fewest = self.runs[len(maps)]
        self.baselines: dict[str, Run] = {}
        if family_of(setup.model).benchmark.plain_chunks:
            self.baselines["plain"] = Run(setup, plain=lambda block: block)
            self.baselines |= {"compiled": Run(setup, plain=_compiled)} if compiles else {}
        self.ablation = _ablation(setup, maps[-1]) if ablate else {}
        self.roofline: Roofline | None = None
        self.decoder: DecoderChoice | None = None
        self.trace: Path | None = None
        self.figures: dict[str, Any] = {}
        self._references: dict[int, Run] = {}
        self._checks: dict[str, dict[str, Any]] = {}

    def tasks(self) -> list[Callable[[], None]]:
        """Each adds to `figures`. The headline comes early, should the run be cut short."""
        stages = [stage for stage in self.ablation.values() if isinstance(stage, Run)]
        others = [*stages, *(run for name, run in self.baselines.items() if name != "plain")]
        main = [*(run for name, run in self.baselines.items() if name == "plain"), *self.runs]

        def timed(runs: list[Run]) -> list[Callable[[], None]]:
            return [partial(self._warm_up, runs), *self.repeats * [partial(self._time, runs)]]

        # A CPU's speed drifts, so all its runs take turns. A model keeps few workspaces, so on a GPU each layout's
        # runs stay together, right after its warm-up.
        tasks = [self._cold_start, self._small_pass, *timed(main if self.on_gpu else main + others)]
        if self.decoder is not None:
            runs = [run for run in self.runs if run.name or run is self.fewest or self.decoder.is_asked]
            tasks += [partial(self._end_to_end, self.decoder, run) for run in reversed(runs)]
        for run in others if self.on_gpu else ():
            tasks += timed([run])
        return [*tasks, self._profile]  # last, because the profiler's hooks can slow every later launch

    def _cold_start(self) -> None:
        """The process's first clip, which also gives the engine's peak memory before anything else has run."""
        device = self.setup.model.device
        timing.reset_peak_memory(device)
        warm_up, _ = timing.timed(device, self.fewest.warm_up)
        chunks = self.fewest.start()
        first, _ = timing.timed(device, next, chunks)
        list(chunks)
        memory = timing.peak_memory(device)
        self.figures |= {"warm_up_s": warm_up, "cold_start_s": warm_up + first, "peak_memory_bytes": memory}

    def _small_pass(self) -> None:
        """One pass on few rows, from the host's call to the device's end, in the fullest window of the clip."""
        setup = self.setup
        model = setup.model
        chunk = setup.window.chunk
        frames = setup.window.live(setup.frames)
        video = start_video(model, setup.request())
        with inference(model):
            video.set_prompt(setup.prompt())
            latents = torch.randn(setup.batch, model.config.out_dim, chunk, *setup.size, device=model.device)
            while video.start + chunk < frames:
                video.finish(latents)
            x = to_tokens(latents, traits_of(model).patch)
            video.step(x, 1000.0, video.all_tokens)
            active = video.first_rows(min(SMALL_PASS, video.all_tokens.total))
            rounds = 25 if self.on_gpu else 3
            times = [timing.timed(model.device, video.step, x, 625.0, active)[0] for _ in range(rounds)]
        video.close()
        keys = frames * setup.grid[0] * setup.grid[1]
        self.figures["small_pass"] = {"rows": active.total, "keys": keys, "ms": 1e3 * statistics.median(times)}

    def _warm_up(self, runs: list[Run]) -> None:
        for run in runs:
            if self.on_gpu and not run.plain:
                run.warm_up()
            for _ in range(3 if run.plain is _compiled else self.on_gpu):  # it compiles, warms up, and then records
                list(run.start())

    def _time(self, runs: list[Run]) -> None:
        """A rollout's speed never enters the figures without its check."""
        time_runs(runs)
        config = self.setup.model.config
        baselines = {name: run for name, run in self.baselines.items() if run.repeats}
        for name, baseline in baselines.items():
            self._check(f"four steps against the {name} sampler", [self.dense.error(baseline)])
            self.figures[name] = speeds(baseline.times)
        self.figures["runs"] = []
        for run in self.runs:
            if run is not self.dense or not baselines:
                reference = self._references[id(run)] = self._references.get(id(run)) or run.reference()
                self._check(f"{run.label} against the unmerged torch backend", [run.error(reference)])
            gains = {GAINS[name]: baseline.times for name, baseline in baselines.items()}
            figures = {"method": run.name, **run_figures(config, run.times, self.dense.times, gains)}
            self.figures["runs"].append(figures | ({"limit": self.roofline.beside(run.times)} if self.roofline else {}))
        if refresh := self.setup.refresh:
            self.figures["refresh"] = refresh_figures(config, refresh.rank, self.fewest.times, self.dense.times)

        self.figures["ablation"] = []
        for number, (name, stage) in enumerate(self.ablation.items()):
            if isinstance(stage, str):
                self.figures["ablation"].append({"name": name, "not_run": stage})
            elif stage.repeats:
                self.figures["ablation"].append({"name": name, **speeds(stage.times)})
                self._check(f"ablation: {name}", [stage.error(self.fewest if number else self.dense)])

    def _end_to_end(self, decoder: DecoderChoice, run: Run) -> None:
        figures, errors = measure_end_to_end(run, decoder, self.repeats)
        rows = self.figures.setdefault("end_to_end", {"decoder": decoder.name, "runs": []})["runs"]
        rows.insert(0, {"method": run.name, "mean_steps": run.times.mean_steps, **figures})
        self._check(f"{run.label} end to end against each stage alone", errors)

    def _profile(self) -> None:
        self._warm_up([self.fewest])
        device = self.setup.model.device
        self.figures["kernels"] = timing.kernel_split(lambda: list(self.fewest.start()), device, self.trace)

    def _check(self, name: str, errors: list[float]) -> None:
        """A check that has failed stays so, whatever later repeats give."""
        if name not in self._checks or self._checks[name]["ok"]:
            self._checks[name] = self.setup.check(name, errors)
        self.figures["checks"] = list(self._checks.values())


@cache
def _compiled(block: Callable[..., Any]) -> Callable[..., Any]:
    """One compilation serves all blocks, and on a card each replays as a CUDA graph, which reuses its outputs."""
    compiled = torch.compile(block, mode="reduce-overhead", fullgraph=True)
    return lambda *inputs: [output.clone() for output in compiled(*inputs)]


def _ablation(setup: Setup, depths: Tensor) -> dict[str, Run | str]:
    """Each stage adds one thing to the stage before. A string says why a stage cannot run."""
    layout = setup.request().layout
    no_kernels = layout.kernels.backend == "torch" and "the backend is torch"
    no_graphs = "they are turned off" if setup.engine.get("graphs") is False else no_graphs_reason(setup.model, layout)
    return {
        "ring cache and exact savings": Run(setup.running(**BARE)),
        "+ compaction": setup.running(**BARE).replaying(depths),
        "+ fused kernels": no_kernels or setup.running(graphs=False, merge=False).replaying(depths),
        "+ merged clean pass": setup.running(graphs=False).replaying(depths),
        "+ graphs": no_graphs or setup.replaying(depths),
    }
