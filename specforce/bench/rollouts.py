"""`specforce bench` in Python. Both functions also take the keywords of `Workload`."""

import copy
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..engine.generator import traits_of
from ..engine.workspace import free_workspaces
from ..models.families import family_of
from ..pipeline.policies import Policy
from ..refresh.kv_refresh import KVRefresh
from ..refresh.maps import default_rank
from ..utils.memory import usable_device
from ..utils.progress import tracked
from . import comparison, tables
from .end_to_end import choose_decoder, project_end_to_end
from .figures import refresh_figures, run_figures
from .flops import STEPS, terms_of
from .machine import device_name, running_on, versions
from .report import Report
from .roofline import CARDS, DEFAULT_CARD, Roofline, card_problem
from .runs import Run, Setup
from .streams import Streams
from .throughput import Throughput
from .workload import FIRST_LAYER, RANDOM_MAPS, Workload, check_counts, check_room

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
    """Time the plain sampler, four steps, each depth map and each method. `watch` gets the report as it grows."""
    check_counts(repeats=repeats, streams=streams)
    work = Workload(**workload)
    old = compare and comparison.read_report(compare)
    device = usable_device(device)
    on_gpu = device.type == "cuda"
    dtype = dtype or (torch.bfloat16 if on_gpu else torch.float32)
    card = _card(card, device, dtype, work)
    if group is not None and (streams or decoder):
        raise ValueError("--streams and --decoder measure one process; run them without torchrun")

    pipe = work.pipeline(device, dtype)
    model = pipe.model
    machine = running_on(model, backend, work.attention)
    maps = work.depth_maps(model.config, pipe.window.chunk, on_gpu)
    batch, frames, rows, columns = shape = maps[0].shape
    check_room(256 * (2 * (len(maps) + len(methods)) + 8) * shape.numel(), "keeping each run's latents")
    patch = traits_of(model).patch
    engine = {"backend": backend, "attention": work.attention, "graphs": graphs, "group": group}
    setup = Setup(model, batch, frames, (patch * rows, patch * columns), pipe.window, engine, work.refresh_for(model))
    chosen = []
    for policy in map(Policy.parse, methods):
        chosen.append(Run(setup.running(clean_pass=policy.clean_pass), policy.method(pipe), policy.text()))
        chosen[-1].method.check(model, chosen[-1].setup.request())

    ranks = 1 if group is None else group.size()
    benchmark: Streams | Throughput
    if streams:
        benchmark = Streams(setup, streams, maps, chosen, repeats)
    else:
        benchmark = Throughput(setup, maps, chosen, repeats, ablate, on_gpu if compile is None else compile)
        benchmark.trace = Path(profile) if profile and (group is None or group.rank() == 0) else None
        benchmark.roofline = card and Roofline(model.config, pipe.window, card, work.precision, work.attention, ranks)
        benchmark.decoder = choose_decoder(decoder if ranks == 1 else "none", model.config, device, dtype, pipe)
    header = {
        "format": comparison.FORMAT,
        "version": 1,
        **machine,
        "device_type": device.type,
        "versions": versions(),
        "ranks": ranks,
        "graphs": setup.request().layout.graphs,
        **work.entries(pipe.name, model.config, pipe.window, shape),
        "repeats": repeats,
        "counted": _counted(model.config, verifier=True),
        "card": card and CARDS[card]._asdict(),
    }
    tasks = benchmark.tasks()
    for done, task in enumerate(tracked(tasks, len(tasks), "bench", "measurement"), 1):
        task()
        report = Report(header | copy.deepcopy(benchmark.figures) | {"complete": done == len(tasks)}, tables.as_text)
        if old and "runs" in report:
            report["comparison"] = {"file": str(compare), **comparison.compare(old, report)}
        watch(report)
    free_workspaces(model)
    return report


def estimate(
    *, decoder: str | None = None, compare: PathLike | None = None, card: str = DEFAULT_CARD, **workload: Any
) -> Report:
    """A measurement's figures at the limit of a card's stated rates. `compare` is a measured report to set beside."""
    work = Workload(**workload)
    if problem := card_problem(card, work.precision, work.attention):
        raise ValueError(problem)
    name, config, window = work.outline()
    is_unusual = work.refresh or work.attention == "int8" or window != family_of(config).default.window
    if terms_of(config).memory_pass and is_unusual:
        raise ValueError(f"{name} takes no --refresh, no --attention int8 and no other --window")

    maps = work.depth_maps(config, window.chunk, on_gpu=True)
    roofline = Roofline(config, window, card, work.precision, work.attention)
    clips = [roofline.times(depths) for depths in (torch.full_like(maps[0], STEPS), *maps)]
    header = {"format": "specforce-estimate", "version": 1, "projection": True, "card": CARDS[card]._asdict()}
    header |= {"precision": work.precision, "attention": work.attention, "counted": _counted(config, verifier=False)}
    report = Report(header | work.entries(name, config, window, maps[0].shape), tables.as_text)
    report["runs"] = [run_figures(config, times, clips[0], {}) for times in clips]
    report["limits"] = [roofline.limits(times) for times in clips]
    if choice := choose_decoder(decoder, config):
        report["end_to_end"] = project_end_to_end(choice, clips, CARDS[card].tflops)
    if work.refresh:
        file = None if work.refresh in (FIRST_LAYER, RANDOM_MAPS) else work.refresh
        rank = default_rank(config) if work.refresh == RANDOM_MAPS else KVRefresh(file).rank
        report["refresh"] = refresh_figures(config, rank, clips[-1], clips[0])
    if compare:
        report["comparison"] = {"file": str(compare), **comparison.compare(comparison.read_report(compare), report)}
    return report


def _card(asked: str | None, device: torch.device, dtype: torch.dtype, work: Workload) -> Any:
    """The card whose limit stands beside the measurement: the one asked for, or this GPU if its rates are known."""
    card = asked or next((key for key, card in CARDS.items() if card.name == device_name(device)), None)
    problem = card and card_problem(card, work.precision, work.attention)
    if dtype == torch.float32 and device.type == "cuda":
        problem = "the cards' rates are for bfloat16 and float16; got float32"
    if problem and asked:
        raise ValueError(f"--card cannot apply: {problem}")
    return None if problem else card


def _counted(config: Any, verifier: bool) -> dict[str, bool]:
    """In every FPS but those end to end."""
    history = "memory_pass" if terms_of(config).memory_pass else "clean_pass"
    picture = {"image_encoding": False} if family_of(config).has_camera else {}
    return {"verifier": verifier, history: True, "decoding": False, **picture, "text_encoder": False, "warm_up": False}
