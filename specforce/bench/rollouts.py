"""`specforce bench` in Python. Both functions also take the keywords of `Workload`."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..engine import free_workspaces
from ..jobs.environment import running_on, versions
from ..methods.recipe import named_refresh
from ..pipeline.method_spec import DEFAULT_SPEC, MethodSpec
from ..sampling.refresh import KVRefresh
from ..utils.memory import usable_device
from ..utils.progress import tracked
from ..utils.report import Report
from ..verifiers import FixedBudget
from . import comparing, tables
from .decoders import DecoderChoice
from .end_to_end import EndToEnd, default_first
from .flops import terms_of
from .profiler.dry_run import META, decoder_calls
from .projection import Projection
from .roofline import DEFAULT_GPU, Peaks, stated_peaks
from .runs import Run
from .throughput import Throughput, stream_tasks
from .workload import RANDOM_MAPS, Workload, check_counts, random_refresh

__all__ = ["estimate", "measure"]
PathLike = str | os.PathLike[str]


def measure(
    *,
    methods: Sequence[str | MethodSpec] = (),
    decoder: str | None = None,
    repeats: int = 3,
    streams: int | None = None,
    ablate: bool = True,
    compile: bool | None = None,
    profile: PathLike | None = None,
    compare: PathLike | None = None,
    card: str | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    backend: str = "auto",
    graphs: bool | None = None,
    group: Any = None,
    watch: Callable[[Report], object] = lambda report: None,
    **workload: Any,
) -> Report:
    """Time the default of `generate`, the plain sampler, every step, each depth map and each method.

    This is `specforce bench`. `watch` is called with the report after each measurement. `workload` holds the keywords
    of `Workload`: `frames` counts video frames (81) or seconds ("5s"), and `size` pixels.
    """
    check_counts(repeats=repeats, streams=streams)
    work = Workload(**workload)
    old = compare and comparing.read_report(compare)
    device = usable_device(device)
    dtype = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    if ranks > 1 and (streams or decoder):
        raise ValueError("--streams and --decoder measure one process; run them without torchrun")
    if card and dtype == torch.float32 and device.type == "cuda":
        raise ValueError("--card cannot apply: its rates are for bfloat16 and float16; got float32")
    peaks = stated_peaks(card, work.precision, work.attention) if card else None

    runs, figures = _runs(work, device, dtype, peaks, backend=backend, graphs=graphs, group=group)
    dense = runs[0]
    figures |= running_on(dense.model, backend, work.attention) | {"device_type": device.type}
    figures |= {"format": tables.FORMAT, "version": 1, "ranks": ranks, "repeats": repeats}
    figures["graphs"] = dense.request().layout.graphs
    specs = [MethodSpec.parse(method) for method in methods]
    has_other_rows = len(runs) > 1 or bool(specs)
    if DEFAULT_SPEC not in specs and not (streams and has_other_rows):
        specs.append(DEFAULT_SPEC)
    for spec in specs:
        runs.append(dense.following(spec, work.other_weights))
        runs[-1].method.check(dense.model, runs[-1].request())
    if streams:
        tasks = stream_tasks(figures, runs[1:], streams, repeats)
    else:
        limits = _limits(work, peaks, ranks) if peaks else None
        benchmark = Throughput(figures, runs, limits, ablate, device.type == "cuda" if compile is None else compile)
        end_to_end = EndToEnd(dense.pipe, decoder if ranks == 1 else "none", work.random_shape(device))
        tasks = benchmark.tasks(repeats, end_to_end, Path(profile) if profile and rank == 0 else None)

    for done, task in enumerate(tracked(tasks, len(tasks), "bench", "measurement"), 1):
        task()
        if old and "runs" in figures:
            figures["comparison"] = {"file": str(compare), **comparing.compare_reports(old, figures)}
        report = Report(copy.deepcopy(figures) | {"complete": done == len(tasks)}, tables.as_text)
        watch(report)
    free_workspaces(dense.model)
    return report


def estimate(
    *,
    methods: Sequence[str | MethodSpec] = (),
    decoder: str | None = None,
    compare: PathLike | None = None,
    card: str = DEFAULT_GPU,
    **workload: Any,
) -> Report:
    """Return a measurement's figures at a GPU's roofline, and for an H100 also the FPS to expect.

    `workload` holds the keywords of `Workload`: `frames` counts video frames (81) or seconds ("5s"), and `size` pixels.

    methods:  step plans, for further rows
    compare:  a measured report to set beside the result
    """
    work = Workload(**workload)
    peaks = stated_peaks(card, work.precision, work.attention)
    old = compare and comparing.read_report(compare)
    runs, figures = _runs(work, META, torch.bfloat16, peaks)
    pipe = runs[0].pipe
    choice = DecoderChoice(pipe, decoder, work.random_shape(META))
    fewest = len(runs) - 1
    specs = [MethodSpec.parse(method) for method in methods]
    if DEFAULT_SPEC not in specs and isinstance(pipe.verifier, FixedBudget):  # a threshold's cost is not fixed
        specs.append(DEFAULT_SPEC)
    runs += [runs[0].following(spec, work.other_weights) for spec in specs]

    projections = [Projection(run, peaks) for run in runs]
    figures |= {"format": "specforce-estimate", "version": 2, "projection": True}
    figures["runs"] = [projection.figures(projections[0]) for projection in projections]
    if choice.name:
        calls = decoder_calls(runs[0], choice.codec)
        rows = [projections[runs.index(run)].decoded(*calls) for run in default_first(runs)]
        figures["end_to_end"] = {"decoder": choice.name, "runs": rows}
    if refresh := getattr(runs[fewest].method, "refresh", None):
        figures["refresh"] = projections[fewest].limit.refresh_figures(refresh.rank, projections[0].limit)
    if old:
        figures["comparison"] = {"file": str(compare), **comparing.compare_reports(old, figures)}
    return Report(figures, tables.as_text)


def _runs(
    work: Workload, device: torch.device, dtype: torch.dtype, peaks: Peaks | None, **engine: Any
) -> tuple[list[Run], dict[str, Any]]:
    """Return the dense run, then a run for each depth map; and what a report says of them."""
    pipe = work.pipeline(device, dtype)
    config = pipe.model.config
    every_step, *maps = work.depth_maps(pipe)
    if work.refresh and not maps:
        raise ValueError("--refresh needs a replay with fewer steps than the schedule's, and this clip has none")
    refresh: KVRefresh | None
    if work.refresh == RANDOM_MAPS:
        refresh = random_refresh(config, pipe.schedule)
    else:
        refresh = named_refresh(work.refresh, pipe.refresh_maps, work.other_weights)
    dense = Run(pipe, every_step, engine | {"attention": work.attention, "context": work.context_policies()})
    history = "memory_pass" if terms_of(config).memory_pass else "clean_pass"
    left_out = ["decoding", "text_encoder", "warm_up"]
    if pipe.family.has_camera:
        left_out.insert(1, "image_encoding")
    return [dense, *(dense.replaying(depths, refresh) for depths in maps)], {
        "versions": versions(),
        **work.settings(dense),
        # What the generator's FPS counts. The end-to-end figures count decoding too.
        "counted": {"verifier": True, history: True} | dict.fromkeys(left_out, False),
        "card": peaks and peaks._asdict(),
    }


def _limits(work: Workload, peaks: Peaks, ranks: int) -> Callable[[Run], dict[str, float | None]]:
    """Return a function that gives a timed run's FPS at the roofline, by span."""
    pipe = work.pipeline(META, torch.bfloat16)

    @cache
    def limit(run: Run) -> dict[str, float | None]:
        engine = {name: value for name, value in run.engine.items() if name in ("context", "clean_pass")}
        dry = Run(pipe, run.depths, engine | {"attention": "int8" if work.attention == "int8" else "auto"}, run.method)
        if not run.method.has_fixed_passes:
            dry = dry.replaying(run.depths.clamp_min(1))
        return Projection(dry, peaks, ranks).limit.speeds()["fps"]

    return limit
