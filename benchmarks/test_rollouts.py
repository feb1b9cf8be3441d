"""The engine at the 1.3B model's width: all of it at 480x832 on a GPU, two layers on a CPU."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
from measure import DEVICE, ON_GPU, dense_run

from specforce import Window, free_workspaces, generate, open_video, stream, warm_up
from specforce.bench.flops import chunk_flops
from specforce.bench.runs import TOLERANCES, Run
from specforce.bench.workload import ReplayedDepths, clustered_depths
from specforce.engine.schedule import FOUR_STEPS
from specforce.models.wan.checkpoint import checkpoint_views
from specforce.models.wan.network import Wan
from specforce.ops.testing import timing
from specforce.ops.testing.cases import relative_error
from specforce.verifiers import FixedBudget, TrainingFree

Report = Callable[..., None]
FULL_SIZE = (60, 104) if ON_GPU else (30, 52)
PLAN = FixedBudget(TrainingFree(), (0.15, 0.25, 0.6))  # two mean steps
LONG_CLIP_SIZE = (60, 104) if ON_GPU else (12, 20)


@torch.inference_mode()
def test_first_chunk_beside_diffusers(benchmark: Any, report: Report, rehearse: bool, model: Wan) -> None:
    """Time a first chunk against diffusers' Wan transformer, which without history is the same network."""
    diffusers = pytest.importorskip("diffusers")
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    config = model.config
    size = (4, 4) if rehearse else FULL_SIZE
    sizes = {"num_attention_heads": config.num_heads, "attention_head_dim": config.head_dim, "ffn_dim": config.ffn_dim}
    with DEVICE:
        theirs = diffusers.WanTransformer3DModel(**sizes, num_layers=config.num_layers).to(model.dtype).eval()
    theirs.load_state_dict(convert_wan_transformer_to_diffusers(checkpoint_views(model)))
    prompt = torch.randn(1, 512, config.text_dim, device=DEVICE)  # all 512 rows, so no padding is saved
    noise = torch.randn(4, 1, 16, 3, *size, device=DEVICE)

    def with_diffusers() -> torch.Tensor:
        draft = torch.zeros_like(noise[0])
        for fresh, sigma in zip(noise, FOUR_STEPS.sigmas, strict=True):
            x = (1 - sigma) * draft + sigma * fresh
            timestep = torch.full((1,), 1000 * sigma, device=DEVICE)
            draft = x - sigma * theirs(x.to(model.dtype), timestep, prompt.to(model.dtype)).sample
        return draft

    rounds: list[list[float]] = []

    def in_turns() -> None:
        results = (call() for call in (lambda: generate(model, prompt, noise=noise).latents, with_diffusers))
        ours, got = timing.timed(DEVICE, next, results)
        other, want = timing.timed(DEVICE, next, results)
        assert relative_error(got, want.double()) < TOLERANCES[model.dtype]
        rounds.append([ours, other])

    benchmark.pedantic(in_turns, rounds=1 if rehearse else 5, warmup_rounds=1)
    ours, other = (statistics.median(column) for column in zip(*rounds[1:], strict=True))
    report("first chunk", pixels=f"{8 * size[0]}x{8 * size[1]}", ours_s=ours, diffusers_s=other, ratio=ours / other)


def test_ten_times_the_length(benchmark: Any, report: Report, rehearse: bool, model: Wan) -> None:
    """Time the end of one clip of 837 video frames, in turns with the full window of 81-frame clips."""
    size = (4, 4) if rehearse else LONG_CLIP_SIZE
    depths = clustered_depths(1.7, (1, 210, size[0] // 2, size[1] // 2), 3)
    short, long = (dense_run(model, frames, size).replaying(depths[:, :frames]) for frames in (21, 210))
    warm_up(model, size=size)

    def peak_of(run: Run) -> tuple[int | None, list[torch.Tensor]]:
        timing.reset_peak_memory(DEVICE)
        first = [latents.cpu() for i, (latents, _) in enumerate(run.start()) if i < 7]
        return timing.peak_memory(DEVICE), first

    short_peak, start = peak_of(short)
    long_peak, same_start = benchmark.pedantic(peak_of, (long,), rounds=1)
    assert all(relative_error(a, b.double()) < TOLERANCES[model.dtype] for a, b in zip(start, same_start, strict=True))

    early = []
    late = []
    chunks = long.start()
    for _ in range(70 - 9):
        next(chunks)
    for _ in range(3):
        clip = itertools.islice(short.start(), 3, None)
        next(clip)
        for _ in range(3):
            early.append(timing.timed(DEVICE, next, clip)[0])
            late.append(timing.timed(DEVICE, next, chunks)[0])
        del clip  # frees its workspace for the next
    free_workspaces(model)
    report(
        "length",
        pixels=f"{8 * size[0]}x{8 * size[1]}",
        early_chunk_ms=1e3 * statistics.median(early),
        late_chunk_ms=1e3 * statistics.median(late),
        time_ratio=statistics.median(late) / statistics.median(early),
        short_peak_gb=short_peak / 1e9 if short_peak else None,
        long_peak_gb=long_peak / 1e9 if long_peak else None,
    )


@pytest.mark.skipif(ON_GPU, reason="`specforce bench` measures it on a GPU")
def test_realised_over_ideal(benchmark: Any, report: Report, rehearse: bool, model: Wan) -> None:
    """Time many full-window chunks in turns, as a shared CPU's speed drifts by a tenth within a minute."""
    height, width = (8, 8) if rehearse else (40, 70)
    rounds = 2 if rehearse else 4
    window = Window()
    frames = 12 + 3 * (rounds + 1)
    history = torch.randn(1, 16, 12, height, width)
    prompt = dense_run(model, frames, (height, width)).prompt()
    maps = {mean: clustered_depths(mean, (1, frames, height // 2, width // 2), 3) for mean in (4, 2.55, 2, 1.7)}

    def start(mean: float, merge: bool) -> Iterator[torch.Tensor]:
        verifier = {4: None, 2: PLAN}.get(mean, ReplayedDepths(maps[mean][:, 12:]))
        chunks = stream(model, prompt, frames=frames, initial_latents=history, verifier=verifier, merge=merge)
        return (chunk.latents for chunk in chunks if chunk.start >= 12)

    streams = {mean: start(mean, merge=True) for mean in maps}
    seconds = {mean: [] for mean in maps}
    for mean, chunks in streams.items():  # the first chunk fills the window, and is checked in place of being timed
        assert relative_error(next(chunks), next(start(mean, merge=False)).double()) < TOLERANCES[model.dtype]

    def in_turns() -> None:
        for mean, chunks in streams.items():
            took, latents = timing.timed(DEVICE, next, chunks)
            assert latents.isfinite().all()
            seconds[mean].append(took)

    benchmark.pedantic(in_turns, rounds=rounds)
    flops = {mean: chunk_flops(model.config, window, depths)[-1] for mean, depths in maps.items()}
    for mean in (2.55, 2, 1.7):
        ideal = flops[4] / flops[mean]
        ratios = [dense / sparse / ideal for dense, sparse in zip(seconds[4], seconds[mean], strict=True)]
        report(
            "speculation",
            pixels=f"{8 * height}x{8 * width}",
            mean_steps=mean,
            shares="rising" if mean == 2 else "falling",
            ideal=ideal,
            realised_over_ideal=sum(seconds[4]) / sum(seconds[mean]) / ideal,
            standard_error=statistics.stdev(ratios) / rounds**0.5,
        )


def test_a_callers_loop(benchmark: Any, report: Report, rehearse: bool, model: Wan) -> None:
    """Time a re-noising sampler on `open_video`, with and without `mean_steps`: full-window chunks in turns."""
    size = (60, 104) if ON_GPU else (30, 52)
    if rehearse:
        size = (8, 8)
    rounds = 2 if rehearse else 4
    prompt = dense_run(model, 12, size).prompt()
    noise = torch.randn(4, 1, 16, 3, *size, device=DEVICE)

    def depths_of_chunks(mean_steps: float | None) -> Iterator[torch.Tensor]:
        with open_video(model, prompt, size=size, steps=4, mean_steps=mean_steps) as video:
            for history in noise:
                video.finish(history)
            while True:
                draft = noise[0]
                depths = torch.zeros_like(video.active, dtype=torch.int64)
                for step, fresh in zip(FOUR_STEPS, noise, strict=True):
                    x = torch.lerp(draft, fresh, step.sigma)
                    draft = x - step.sigma * video.step(x, step.timestep)[0]
                    depths += video.active
                assert draft.isfinite().all()
                video.finish(draft)
                yield depths

    loops = {mean: depths_of_chunks(mean) for mean in (None, 2)}
    flops = {}
    for mean, chunks in loops.items():  # the first chunk is not timed
        flops[mean] = chunk_flops(model.config, Window(), next(chunks).cpu().repeat(1, 6, 1, 1))[-1]
    seconds: dict[float | None, list[float]] = {mean: [] for mean in loops}

    def in_turns() -> None:
        for mean, chunks in loops.items():
            seconds[mean].append(timing.timed(DEVICE, next, chunks)[0])

    benchmark.pedantic(in_turns, rounds=rounds)
    ideal = flops[None] / flops[2]
    ratios = [dense / sparse / ideal for dense, sparse in zip(seconds[None], seconds[2], strict=True)]
    report(
        "callers_loop",
        pixels=f"{8 * size[0]}x{8 * size[1]}",
        ideal=ideal,
        realised_over_ideal=sum(seconds[None]) / sum(seconds[2]) / ideal,
        standard_error=statistics.stdev(ratios) / rounds**0.5,
    )
