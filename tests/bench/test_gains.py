"""The gains that `bench` reports, from made-up times."""

import pytest
import torch

from specforce.bench import flops
from specforce.bench.runs import Run


def timed_run(pipe, depth, seconds):
    """Two videos of two chunks of three frames. The second chunk's tokens take `depth` steps."""
    depths = torch.full((2, 6, 4, 4), 4)
    depths[:, 3:] = depth
    run = Run(pipe, depths)
    run.repeats = [seconds]
    return run


def test_each_gain_is_the_slower_time_over_the_faster(demo):
    plain = timed_run(demo, 4, [9, 9])
    dense = timed_run(demo, 4, [3, 3])
    sparse = timed_run(demo, 1, [3, 1])
    dense_work, sparse_work = (
        sum(flops.chunk_flops(demo.model.config, demo.window, run.depths, ())) for run in (dense, sparse)
    )
    figures = sparse.figures(dense, engine_gain=plain)
    assert figures["fps"]["whole_clip"] == 2 * 6 / 4
    assert figures["chunk_ms"]["first"] == 3000
    assert figures["whole_clip"] == pytest.approx(
        {
            "engine_gain": 18 / 6,
            "speculation_gain": 6 / 4,
            "ideal": dense_work / sparse_work,
            "realised_over_ideal": 6 / 4 / (dense_work / sparse_work),
            "tflops": sparse_work / 4e12,
        }
    )
