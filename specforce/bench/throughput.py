"""What `specforce bench` measures. Every timed rollout is checked against another route to the same latents."""

import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..graphs import graph_problem
from ..models.patches import to_tokens
from ..ops.backends import pick_backend
from ..request import check_request
from ..rollout import inference, start_video
from ..warming import warm_up
from ..workspace import free_workspaces
from . import timing
from .runs import Run, Setup, time_runs
from .workload import STEPS, chunk_flops

SMALL_PASS = 128
# Between two routes to the same latents. Rounding in half precision adds up over layers, steps and chunks.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def measure(setup: Setup, maps: list[Tensor], repeats: int, ablate: bool, trace: Path | None = None) -> dict[str, Any]:
    """Time the plain sampler, four steps, and each depth map. The last map also serves the ablation and the profile."""
    device = setup.model.device
    plain, dense, sparse = Run(setup, plain=True), Run(setup), [Run(setup, depths) for depths in maps]
    ablation = _ablation(setup, maps[-1]) if ablate else {}
    stages = [stage for stage in ablation.values() if isinstance(stage, Run)]
    clips = 2 + len(maps) + repeats * (2 + len(maps) + len(stages))

    with tqdm(total=clips * setup.chunks, unit="chunk", leave=False, disable=None) as progress:
        report = _cold_start(sparse[-1], progress)
        report["small_pass"] = _small_pass(setup)
        report["kernels"] = timing.kernel_split(lambda: [progress.update() for _ in sparse[-1].start()], device, trace)
        # A model keeps few workspaces, so on a card each layout's runs stay together, right after its warm-up.
        main = [plain, dense, *sparse]
        for group in [main + stages] if device.type == "cpu" else [main, *([stage] for stage in stages)]:
            if device.type == "cuda":
                warm_up(setup.model, batch=setup.batch, **group[0].setup.shape)
                list(group[0].start())
            time_runs(group, repeats, progress.update)
        errors = {"four steps against the plain sampler": dense.error(plain)}
        for run in sparse:
            check = Run(replace(setup, backend="torch", graphs=False, merge=False, group=None), run.depths)
            time_runs([check], 1, progress.update)
            errors[f"{_mean(run):.2f} steps against the unmerged torch backend"] = run.error(check)
    free_workspaces(setup.model)

    for name, stage in ablation.items():
        if isinstance(stage, Run):
            errors[f"ablation: {name}"] = stage.error(dense if stage.depths is None else sparse[-1])
    tolerance = TOLERANCES[setup.model.dtype]
    return {
        "plain": _speeds(plain),
        "runs": [_speeds(run) | _gains(run, dense, plain) for run in (dense, *sparse)],
        "ablation": [
            {"name": name, **(_speeds(stage) if isinstance(stage, Run) else {"not_run": stage})}
            for name, stage in ablation.items()
        ],
        **report,
        "checks": [{"name": name, "error": error, "ok": error <= tolerance} for name, error in errors.items()],
    }


def _ablation(setup: Setup, depths: Tensor) -> dict[str, Run | str]:
    """Each stage adds one thing to the stage before. A string says why a stage cannot run."""
    bare = replace(setup, backend="torch", graphs=False, merge=False)
    fused, merged = replace(bare, backend=setup.backend), replace(setup, graphs=False)
    no_kernels = pick_backend(setup.backend, setup.model.device) == "torch"
    no_graphs = "they are turned off" if setup.graphs is False else graph_problem(setup.model, setup.backend)
    no_graphs = "ranks share the passes" if setup.group else no_graphs
    return {
        "ring cache and exact savings": Run(bare),
        "+ compaction": Run(bare, depths),
        "+ fused kernels": "the backend is torch" if no_kernels else Run(fused, depths),
        "+ merged clean pass": Run(merged, depths),
        "+ graphs": no_graphs or Run(setup, depths),
    }


def _cold_start(run: Run, progress: tqdm) -> dict[str, Any]:
    """The process's first clip, which also gives the engine's peak memory before anything else has run."""
    setup, device = run.setup, run.setup.model.device
    timing.reset_peak_memory(device)
    began = timing.now(device)
    warm_up(setup.model, batch=setup.batch, **setup.shape)
    warm, chunks = timing.now(device), run.start()
    next(chunks)
    first = timing.now(device)
    progress.update(1 + sum(1 for _ in chunks))
    return {"warm_up_s": warm - began, "cold_start_s": first - began, "peak_memory_bytes": timing.peak_memory(device)}


def _small_pass(setup: Setup) -> dict[str, Any]:
    """One pass on few rows, from the host's call to the device's end, in the fullest window of the clip."""
    model, window, grid = setup.model, setup.window, (setup.size[0] // 2, setup.size[1] // 2)
    frames = window.live(setup.frames)
    video = start_video(model, check_request(model, setup.prompt(), conditioning=setup.conditioning, **setup.shape))
    with inference(model):
        video.set_prompt(setup.prompt())
        latents = torch.randn(setup.batch, model.config.out_dim, window.chunk, *setup.size, device=model.device)
        while video.start + window.chunk < frames:
            video.finish(latents)
        x = to_tokens(latents)
        video.step(x, 1000.0, video.everything)
        active, times = video.first_rows(min(SMALL_PASS, video.everything.total)), []
        for _ in range(25 if model.device.type == "cuda" else 3):
            began = timing.now(model.device)
            video.step(x, 625.0, active)
            times.append(timing.now(model.device) - began)
    video.close()
    return {"rows": active.total, "keys": frames * grid[0] * grid[1], "ms": 1e3 * statistics.median(times)}


def _mean(run: Run) -> float:
    return STEPS if run.depths is None else float(run.depths.double().mean())


def _spans(setup: Setup) -> dict[str, slice | None]:
    """The whole clip, and the chunks whose steps and clean pass all see a full window."""
    first = -(-(setup.window.size or setup.frames) // setup.window.chunk)
    return {"whole_clip": slice(None), "full_window": slice(first, None) if first < setup.chunks else None}


def _speeds(run: Run) -> dict[str, Any]:
    setup, seconds = run.setup, run.seconds
    frames = [setup.batch * (4 * setup.window.chunk - 3 * (i == 0)) for i in range(setup.chunks)]
    latencies = 1e3 * torch.tensor(run.repeats, dtype=torch.float64)
    return {
        "mean_steps": _mean(run),
        "fps": {name: span and sum(frames[span]) / sum(seconds[span]) for name, span in _spans(setup).items()},
        "chunk_ms": {
            "median": float(latencies.quantile(0.5)),
            "p99": float(latencies.quantile(0.99)),
            "first": 1e3 * seconds[0],
        },
    }


def _gains(run: Run, dense: Run, plain: Run) -> dict[str, Any]:
    setup = run.setup
    four = torch.full((setup.batch, setup.frames, setup.size[0] // 2, setup.size[1] // 2), STEPS)
    all_flops, flops = (
        chunk_flops(setup.model.config, setup.window, d) for d in (four, four if run.depths is None else run.depths)
    )

    def over(span: slice) -> dict[str, float]:
        speed_up, ideal = sum(dense.seconds[span]) / sum(run.seconds[span]), sum(all_flops[span]) / sum(flops[span])
        return {
            "engine_gain": sum(plain.seconds[span]) / sum(dense.seconds[span]),
            "speculation_gain": speed_up,
            "ideal": ideal,
            "realised_over_ideal": speed_up / ideal,
            "tflops": sum(flops[span]) / sum(run.seconds[span]) / 1e12,
        }

    gains = {name: span and over(span) for name, span in _spans(setup).items()}
    return {"ideal_long_video": (STEPS + 1) / (_mean(run) + 1), **gains}
