"""`specforce bench` in Python. Both functions also take the keywords of `Workload`."""

import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ..context import parse
from ..engine import free_workspaces
from ..jobs.environment import device_name, running_on, versions
from ..methods.recipe import named_refresh
from ..pipeline.policies import DEFAULT_POLICY, Policy, context_names
from ..sampling.refresh import default_rank
from ..utils.memory import usable_device
from ..utils.progress import tracked
from ..utils.report import Report
from ..verifiers import FixedBudget
from . import tables
from .end_to_end import DEFAULT, EndToEnd
from .flops import terms_of
from .roofline import CARDS, DEFAULT_CARD, Roofline
from .runs import Run
from .throughput import Throughput, stream_tasks
from .workload import RANDOM_MAPS, Workload, check_counts, plan_depths, random_refresh

__all__ = ["estimate", "measure"]
PathLike = str | os.PathLike[str]


def measure(
    *,
    methods: Sequence[str | Policy] = (),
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

    `watch` gets the report as it grows.
    """
    check_counts(repeats=repeats, streams=streams)
    work = Workload(**workload)
    old = compare and tables.read_report(compare)
    device = usable_device(device)
    dtype = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    if ranks > 1 and (streams or decoder):
        raise ValueError("--streams and --decoder measure one process; run them without torchrun")
    roofline = _roofline(card, device, dtype, work, ranks)

    runs, figures = _runs(work, device, dtype, roofline, backend=backend, graphs=graphs, group=group)
    dense = runs[0]
    figures |= running_on(dense.model, backend, work.attention) | {"device_type": device.type, "versions": versions()}
    figures |= {"format": tables.FORMAT, "version": 1, "ranks": ranks, "repeats": repeats}
    figures["graphs"] = dense.request().layout.graphs
    policies = [Policy.parse(method) for method in methods]
    has_other_rows = len(runs) > 1 or bool(policies)
    if DEFAULT_POLICY not in policies and not (streams and has_other_rows):
        policies.append(DEFAULT_POLICY)
    for policy in policies:
        method = policy.method(dense.pipe, work.other_weights)
        runs.append(replace(dense.on(clean_pass=policy.clean_pass), method=method, name=policy.text()))
        method.check(dense.model, runs[-1].request())
    if streams:
        tasks = stream_tasks(figures, runs[1:], streams, repeats)
    else:
        benchmark = Throughput(figures, runs, roofline, ablate, device.type == "cuda" if compile is None else compile)
        end_to_end = EndToEnd(dense.pipe, decoder if ranks == 1 else "none", work.random_shape(device))
        tasks = benchmark.tasks(repeats, end_to_end, Path(profile) if profile and rank == 0 else None)

    for done, task in enumerate(tracked(tasks, len(tasks), "bench", "measurement"), 1):
        task()
        if old and "runs" in figures:
            figures["comparison"] = {"file": str(compare), **tables.compare(old, figures)}
        report = Report(copy.deepcopy(figures) | {"complete": done == len(tasks)}, tables.as_text)
        watch(report)
    free_workspaces(dense.model)
    return report


def estimate(
    *, decoder: str | None = None, compare: PathLike | None = None, card: str = DEFAULT_CARD, **workload: Any
) -> Report:
    """A measurement's figures at the limit of a card's stated rates. `compare` is a measured report to set beside."""
    work = Workload(**workload)
    device = torch.device("meta")
    roofline: Any = _roofline(card, device, torch.bfloat16, work, ranks=1)
    runs, figures = _runs(work, device, torch.bfloat16, roofline)
    pipe = runs[0].pipe
    is_unusual = work.refresh or runs[0].context or work.attention == "int8" or pipe.window != pipe.preset.window
    if terms_of(pipe.model.config).memory_pass and is_unusual:
        raise ValueError(f"{pipe.name} takes no --refresh, no --context, no --attention int8 and no other --window")

    figures |= {"format": "specforce-estimate", "version": 2, "projection": True}
    figures["counted"]["verifier"] = False
    fewest = len(runs) - 1
    if isinstance(pipe.verifier, FixedBudget):  # a threshold's cost depends on the weights
        runs.append(replace(runs[0], depths=plan_depths(pipe, pipe.verifier, runs[0].depths.shape), name=DEFAULT))
    limits, chunks = zip(*map(roofline.projected, runs), strict=True)
    figures["runs"] = [run.figures(limits[0]) | {"chunk": chunk} for run, chunk in zip(limits, chunks, strict=True)]
    if (end_to_end := EndToEnd(pipe, decoder, work.random_shape(device))).name:
        figures["end_to_end"] = {"decoder": end_to_end.name, "runs": end_to_end.project(limits, roofline.card.tflops)}
    if work.refresh:
        named = None if work.refresh == RANDOM_MAPS else named_refresh(work.refresh, pipe.refresh_maps, True)
        rank = named.rank if named else default_rank(pipe.model.config)
        figures["refresh"] = limits[fewest].refresh_figures(rank, limits[0])
    if compare:
        figures["comparison"] = {"file": str(compare), **tables.compare(tables.read_report(compare), figures)}
    return Report(figures, tables.as_text)


def _runs(
    work: Workload, device: torch.device, dtype: torch.dtype, roofline: Roofline | None, **engine: Any
) -> tuple[list[Run], dict[str, Any]]:
    """The dense run, and then a run for each depth map; and what a report says of them."""
    pipe = work.pipeline(device, dtype)
    config = pipe.model.config
    every_step, *maps = work.depth_maps(pipe)
    if work.refresh and not maps:
        raise ValueError("--refresh needs a replay with fewer steps than the schedule's, and this clip has none")
    is_random = work.refresh == RANDOM_MAPS
    refresh = None if is_random else named_refresh(work.refresh, pipe.refresh_maps, work.other_weights)
    refresh = random_refresh(config, pipe.schedule) if is_random and device.type != "meta" else refresh
    context = list(map(parse, context_names(work.context)))
    for policy in context:  # an estimate makes no request, which would check it
        policy.check(config, policy.window(pipe.window), 1)
    dense = Run(pipe, every_step, engine | {"attention": work.attention, "context": context})
    history = "memory_pass" if terms_of(config).memory_pass else "clean_pass"
    left_out = ("decoding", *["image_encoding"] * pipe.family.has_camera, "text_encoder", "warm_up")
    return [dense, *(dense.replaying(depths, refresh) for depths in maps)], {
        "model": pipe.name,
        "config": asdict(config),
        "window": asdict(pipe.window),
        "timesteps": list(pipe.schedule.timesteps),
        "first_chunk_timesteps": list(pipe.schedule.for_chunk(0, 0).timesteps),
        "precision": work.precision,
        "attention": work.attention,
        "context": context_names(work.context),
        "refresh_maps": work.refresh and Path(work.refresh).name,
        "batch": dense.batch,
        "latent_frames": dense.frames,
        "video_frames": pipe.preset.units.video_frames(dense.frames),
        "pixels": [pipe.preset.units.pixels * side for side in dense.size],
        "counted": {"verifier": True, history: True} | dict.fromkeys(left_out, False),  # but in end-to-end figures
        "card": roofline and roofline.card._asdict(),
    }


def _roofline(
    asked: str | None, device: torch.device, dtype: torch.dtype, work: Workload, ranks: int
) -> Roofline | None:
    """Of the card that was asked for, or of this GPU if its rates are known."""
    card = asked or next((key for key, card in CARDS.items() if card.name == device_name(device)), None)
    problem = None
    if work.attention in ("hopper", "int8") and card not in ("h100", "h200"):
        problem = f"the {work.attention} kernel needs a Hopper card; got {card}"
    if card and work.precision == "fp8" and CARDS[card].eight_bit_tflops is None:
        problem = f"the {card} has no FP8 tensor cores"
    if dtype == torch.float32 and device.type == "cuda":
        problem = "the cards' rates are for bfloat16 and float16; got float32"
    if problem and asked:
        raise ValueError(f"--card cannot apply: {problem}")
    if problem or not card:
        return None
    return Roofline(CARDS[card], work.precision == "fp8", work.attention == "int8", ranks)
