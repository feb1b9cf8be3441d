"""An engine's streams at the 1.3B model's width. `specforce bench --streams` measures their latency."""

import gc
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from measure import DEVICE, ON_GPU

from specforce import Engine, Window, free_workspaces, stream, warm_up
from specforce.bench.runs import TOLERANCES
from specforce.bench.workload import ReplayedDepths, clustered_depths
from specforce.models.families import random_model
from specforce.models.wan.network import Wan
from specforce.ops.testing import timing
from specforce.ops.testing.cases import relative_error

Report = Callable[..., None]
STREAMS = 4


def replaying(size: tuple[int, int], chunk: int) -> ReplayedDepths:
    return ReplayedDepths(clustered_depths(1.7, (1, chunk, size[0] // 2, size[1] // 2), chunk), repeats=True)


def test_four_streams_beside_four_in_turn(benchmark: Any, report: Report, rehearse: bool, model: Wan) -> None:
    """Time streams that join one step apart, in turns with the same chunks made alone. The joins are included."""
    size = (30, 52) if ON_GPU else (20, 32)
    if rehearse:
        size = (4, 4)
    steps = STREAMS + (1 if rehearse else 8)
    options: dict[str, Any] = {"size": size, "verifier": replaying(size, 3), "backend": "torch" if rehearse else "auto"}
    prompts = torch.randn(STREAMS, 1, 32, model.config.text_dim, device=DEVICE)
    engine = Engine(model, max_streams=STREAMS, **options)
    engine.warm_up()
    alone = []
    for seed, prompt in enumerate(prompts):
        warm_up(model, size=size, backend=options["backend"])
        alone.append(stream(model, prompt, seed=seed, **options))
    rounds: list[tuple[float, float]] = []

    def in_turns() -> None:
        if (seed := len(rounds)) < STREAMS:
            engine.add(prompts[seed], seed)
        began = timing.now(DEVICE)
        shared = engine.step()
        halfway = timing.now(DEVICE)
        single = {id: next(alone[id]) for id in shared}
        rounds.append((halfway - began, timing.now(DEVICE) - halfway))
        assert len(shared) == min(len(rounds), STREAMS)
        for id, chunk in shared.items():
            assert relative_error(chunk.latents, single[id].latents.double()) < TOLERANCES[model.dtype]

    benchmark.pedantic(in_turns, rounds=steps)
    engine.close()
    alone.clear()
    free_workspaces(model)
    together, in_turn = (sum(column) for column in zip(*rounds, strict=True))
    ratios = [ours / other for ours, other in rounds]
    report(
        "streams",
        pixels=f"{8 * size[0]}x{8 * size[1]}",
        together_s=together,
        in_turn_s=in_turn,
        ratio=together / in_turn,
        standard_error=statistics.stdev(ratios) / steps**0.5,
    )


def test_memory_over_a_thousand_joins(benchmark: Any, report: Report, rehearse: bool, model: Wan) -> None:
    """Measure memory while streams of 1 to 3 chunks take every free place. Every fifth is removed early, or fails."""
    joins = 8 if rehearse else 1000
    size = (4, 4)
    model = random_model(replace(model.config, num_layers=1), device=DEVICE, dtype=model.dtype)
    options: dict[str, Any] = {"size": size, "window": Window(1, 1, 2, relative=True), "verifier": replaying(size, 1)}
    engine = Engine(model, max_streams=STREAMS, backend="torch" if rehearse else "auto", **options)
    engine.warm_up()

    def peak_over(seeds: range) -> int | None:
        gc.collect()
        timing.reset_peak_memory(DEVICE)
        for seed in seeds:
            while len(engine.streams) == STREAMS:
                assert all(chunk.latents.isfinite().all() for chunk in engine.step().values())
                engine.failures.clear()
            prompt = torch.randn(1, 8, model.config.text_dim, device=DEVICE)
            if seed % 10 == 4 and engine.streams:
                engine.remove(engine.streams[0])
            engine.add(prompt * (torch.nan if seed % 10 == 9 else 1), seed, frames=1 + seed % 3)
        return timing.peak_memory(DEVICE)

    early = peak_over(range(joins // 4))
    benchmark.pedantic(peak_over, (range(joins // 4, joins - joins // 4),), rounds=1)
    late = peak_over(range(joins - joins // 4, joins))
    engine.close()
    report(
        "joins", joins=joins, early_peak_gb=early / 1e9 if early else None, late_peak_gb=late / 1e9 if late else None
    )
