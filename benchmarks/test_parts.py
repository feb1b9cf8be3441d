"""What the learned head, the refresh, key ranges, Wan's decoder, caching methods and loading cost, at full width."""

import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch
from measure import DEVICE, ON_GPU, dense_run

from specforce import Window, open_video, ops, stream
from specforce.bench.end_to_end import EndToEnd
from specforce.bench.runs import time_runs
from specforce.bench.workload import clustered_depths, random_refresh
from specforce.methods import FlowCache, MotionCache
from specforce.models.families import random_model
from specforce.models.wan.checkpoint import checkpoint_views
from specforce.models.wan.network import Wan, WanConfig
from specforce.ops.testing import references, timing
from specforce.ops.testing.cases import relative_error
from specforce.ops.testing.cold_timer import time_call, time_kernel
from specforce.ops.testing.works import example_ranges
from specforce.utils.files import write_tensors
from specforce.verifiers.learned import Head

Report = Callable[..., None]
FULL_SIZE = (60, 104) if ON_GPU else (30, 52)
LOAD = """
import sys, torch, specforce
from specforce.ops.testing.timing import peak_memory
specforce.load_model(sys.argv[2])  # a tiny one, so that imports do not count
before = peak_memory(torch.device("cpu"))
model = specforce.load_model(sys.argv[1], dtype=torch.bfloat16)
print((peak_memory(torch.device("cpu")) - before) / sum(weight.nbytes for weight in model.parameters()))
"""


@torch.inference_mode()
def test_the_learned_head(benchmark: Any, report: Report, rehearse: bool, model: Wan) -> None:
    """Time the head against a pass of 30 layers on a full window. On a CPU, that is the model's two layers times 15."""
    size = (4, 4) if rehearse else FULL_SIZE
    head = Head(model.config.dim).to(DEVICE)
    with open_video(model, torch.randn(1, 63, model.config.text_dim, device=DEVICE), size=size) as video:
        latents = torch.randn(video.shape, device=DEVICE)
        for _ in range(3):
            video.finish(latents)
        hidden = video.step(latents, 1000)[1]
        full_pass = time_call(lambda: video.step(latents, 937.5), DEVICE)[0] * 30 / model.config.num_layers
    expected = head(hidden.float())
    head = head.to(model.dtype).channels_last()
    assert relative_error(head(hidden), expected.double()) < 0.05
    seconds = benchmark.pedantic(time_kernel, (lambda: head(hidden), DEVICE, 5), rounds=1)
    report("head", pixels=f"{8 * size[0]}x{8 * size[1]}", head_ms=1e3 * seconds, of_a_pass=seconds / full_pass)


def test_the_refresh(benchmark: Any, report: Report, rehearse: bool, model: Wan) -> None:
    """Time the KV refresh with random maps of the default rank, at 1.7 mean steps."""
    size = (4, 4) if rehearse else FULL_SIZE
    frames = 3 if rehearse else 15
    if rehearse:  # maps need a second layer
        model = random_model(replace(model.config, num_layers=2), device=DEVICE, dtype=model.dtype)
    refresh = random_refresh(model.config)
    depths = clustered_depths(1.7, (1, frames, size[0] // 2, size[1] // 2), 3)
    dense = dense_run(model, frames, size)
    sparse = dense.replaying(depths, refresh)
    sparse.warm_up()
    dense.warm_up()
    benchmark.pedantic(time_runs, ([dense, sparse],), rounds=1)
    assert dense.check("the refresh", [sparse.error(sparse.reference)])["ok"]
    figures = sparse.refresh_figures(refresh.rank, dense)
    report("refresh", pixels=f"{8 * size[0]}x{8 * size[1]}", **figures)


def test_key_ranges_beside_a_contiguous_cache(benchmark: Any, report: Report, rehearse: bool, model: Wan) -> None:
    """Time a chunk under Forcing-KV's ranges, and on a cache with as many keys as a head then reads on average."""
    frame = 6 if rehearse else FULL_SIZE[0] * FULL_SIZE[1] // 4
    heads = model.config.num_heads, model.config.head_dim
    q, k, v = (torch.randn(1, n * frame, *heads, device=DEVICE, dtype=model.dtype) for n in (3, 12, 12))
    ranges = example_ranges(12 * frame, heads[0]).to(DEVICE)
    keys = int(ranges.diff().sum()) // heads[0]
    short = k[:, :keys].contiguous(), v[:, :keys].contiguous()
    calls = [lambda: ops.active_attention(q, k, v, key_ranges=ranges), lambda: ops.active_attention(q, *short)]
    (expected,) = references.active_attention(q[:, :8], k, v, key_ranges=ranges)
    assert relative_error(calls[0]()[:, :8], expected) < 0.05
    calls[1]()
    turns: list[list[float]] = []
    benchmark.pedantic(lambda: turns.append([time_call(call, DEVICE)[0] for call in calls]), rounds=7)
    ranged, contiguous = (statistics.median(column) for column in zip(*turns, strict=True))
    report("key ranges", keys=keys, ranged_ms=1e3 * ranged, over_contiguous=ranged / contiguous)


@pytest.mark.skipif(ON_GPU, reason="`specforce bench --decoder wan` measures it on a GPU")
def test_wans_decoder_beside_diffusers(benchmark: Any, report: Report, rehearse: bool, model: Wan) -> None:
    """Time both decoders in turns, on a later chunk at 80x96 pixels and the real widths."""
    pytest.importorskip("diffusers")
    run = dense_run(model, 3, (2, 2) if rehearse else (10, 12))
    run.latents = [torch.randn(1, 16, 3, *run.size)]
    decoders = EndToEnd(run.pipe, None, "small" if rehearse else "1.3b")
    rows, errors = benchmark.pedantic(decoders.beside_others, (run, 1 if rehearse else 5, False), rounds=1)
    assert max(errors) < 1e-4
    theirs = rows["diffusers"]["ms"]
    ratios = {"winograd": rows["ours"]["ms"] / theirs, "direct": rows["ours, direct"]["ms"] / theirs}
    report("Wan's decoder over diffusers'", pixels=f"{8 * run.size[0]}x{8 * run.size[1]}", **ratios)


class OneFrameMoves(FlowCache):
    """FlowCache in which only one frame changes. Random weights change all alike, which would make every pass full."""

    def estimate(self, change: torch.Tensor, state: Any) -> torch.Tensor:
        return super().estimate(change, state) * (torch.arange(3, device=DEVICE) == 1).view(3, 1, 1)


def test_methods_that_skip_tokens(benchmark: Any, report: Report, rehearse: bool, model: Wan) -> None:
    """Time full-window chunks in turns, without clean passes, which would hide a part of the bookkeeping."""
    size = (8, 8) if rehearse else FULL_SIZE
    rounds = 2 if rehearse else 5
    window = Window()
    constant = {"polynomial": (1,), "schedule": "Fxxx"}  # so that thresholds count steps, and random weights split
    methods = {"dense": None, "MotionCache": MotionCache(3, **constant), "FlowCache": OneFrameMoves(2, **constant)}
    prompt = torch.randn(1, 63, model.config.text_dim, device=DEVICE)
    history = torch.randn(1, 16, 9, *size, device=DEVICE)
    streams = {
        name: stream(model, prompt, initial_latents=history, window=window, method=method, clean_pass=False)
        for name, method in methods.items()
    }
    seconds = {name: [] for name in methods}
    steps = {name: [] for name in methods}
    for chunks in streams.values():
        while next(chunks).start < 9:
            pass

    def in_turns() -> None:
        for name, chunks in streams.items():
            took, chunk = timing.timed(DEVICE, next, chunks)
            seconds[name].append(took)
            steps[name].append(float(chunk.depths.float().mean()))

    benchmark.pedantic(in_turns, rounds=rounds)
    for name in ("MotionCache", "FlowCache"):
        assert all(1 < mean < 2 for mean in steps[name])
        shares = [
            dense / own * mean / 4
            for dense, own, mean in zip(seconds["dense"], seconds[name], steps[name], strict=True)
        ]
        report(
            "skipping",
            method=name,
            pixels=f"{8 * size[0]}x{8 * size[1]}",
            less_compute=4 / statistics.fmean(steps[name]),
            realised=statistics.fmean(shares),
            standard_error=statistics.stdev(shares) / rounds**0.5,
        )


@pytest.mark.skipif(ON_GPU, reason="it measures the host's memory")
@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_peak_memory_of_loading(benchmark: Any, report: Report, rehearse: bool, tmp_path: Path, suffix: str) -> None:
    """Measure the peak memory of loading a float32 file into a bfloat16 model, in a fresh process."""
    if rehearse:
        pytest.skip("a toy model's memory is lost in the process's")
    tiny = WanConfig(dim=128, ffn_dim=8, num_heads=1, num_layers=1, text_dim=8)
    file = tmp_path / f"weights{suffix}"
    for config, path in ((tiny, tmp_path / f"tiny{suffix}"), (WanConfig(num_layers=15), file)):
        tensors = {name: view.clone() for name, view in checkpoint_views(random_model(config)).items()}
        if suffix == ".safetensors":
            write_tensors(path, tensors)
        else:
            torch.save({"generator": tensors}, path)
    command = [sys.executable, "-c", LOAD, file, tmp_path / f"tiny{suffix}"]
    peak = benchmark.pedantic(subprocess.check_output, (command,), rounds=1)
    file.unlink()
    report("loading", file=suffix, peak_over_weights=float(peak))
