"""The CUDA kernel that smooths, selects and compacts, against a sort and the float64 smoothing."""

import math
import os
import sys

import pytest
import torch
from support import TINY, executed_extension, ints, randn

import specforce
from specforce import ops
from specforce.models.families import random_model
from specforce.ops import backends
from specforce.ops.testing import references
from specforce.verifiers import FixedBudget, TrainingFree

IS_SIMULATED = "ptx_run" in sys.modules


@pytest.fixture(autouse=True)
def extension(a_gpu_without_a_record, monkeypatch):
    if IS_SIMULATED:
        problem = None if executed_extension.NVCC else "needs nvcc"
        module = sys.modules["specforce.ops.commit"]
        monkeypatch.setattr(module, "load_extension", lambda: executed_extension)
        monkeypatch.setattr(module, "extension_problem", lambda device: None)
    else:
        problem = backends.extension_problem(torch.device("cuda"))
    if problem:
        assert os.environ.get("SPECFORCE_CUDA") != "1", problem
        pytest.skip(problem)


def sorted_top_k(scores, active, count, largest=math.inf):
    """Return one video's kept positions, by Python's stable sort."""
    scores = scores.flatten().double().clamp(-largest, largest).tolist()
    active = active.flatten().tolist()

    def order(token):
        is_nan = math.isnan(scores[token])
        return not active[token], not is_nan, 0 if is_nan else -scores[token]

    return sorted(sorted(range(len(scores)), key=order)[: max(count, 0)])


def assert_lists(result, video, positions):
    active, index, count = (x[video].cpu() for x in result)
    assert count == len(positions)
    assert index.tolist() == positions + [-1] * (len(index) - len(positions))
    assert active.flatten().nonzero()[:, 0].tolist() == positions


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_top_k_with_ties_nan_infinities_and_signed_zeros(under_two_schedules, dtype):
    counts = [-3, 4, 640, 1170, 2000, 1 << 40]
    largest = torch.finfo(dtype).max
    scores = (2 * randn(len(counts), 2, 21, 52)).round().to(dtype)
    special = [largest, math.inf, math.nan, -0.0, -math.inf, -largest, largest, math.nan]
    scores[:, 1, 0, :8] = torch.tensor(special, device="cuda")
    active = randn(*scores.shape) > 0
    active[:, 1, 0, :8] = True
    arguments = scores, active, ints(counts, torch.int64)
    got = under_two_schedules(lambda: tuple(ops.commit_top_k(*arguments, smooth=False, backend="cuda")))
    for video, count in enumerate(counts):
        assert_lists(got, video, sorted_top_k(scores[video], active[video], count, largest))


@pytest.mark.parametrize("shape", [(1, 3, 30, 52), (2, 2, 45, 70), (1, 1, 1, 2)], ids=["shared", "scratch", "tiny"])
def test_smoothed_scores_by_count_and_by_threshold(under_two_schedules, shape):
    scores = randn(*shape) + 3
    active = torch.ones_like(scores, dtype=torch.bool)
    (smoothed,) = references.smooth_scores(scores.cpu())
    count = math.ceil(scores[0].numel() / 4)
    edges = smoothed.flatten(1).topk(count + 1).values[:, -2:]
    assert (edges.diff().abs() > 2e-6).all()  # so rounding cannot decide
    thresholds = edges.mean(1).float().cuda()

    by_count = under_two_schedules(lambda: tuple(ops.commit_top_k(scores, active, count, backend="cuda")))
    by_threshold = under_two_schedules(lambda: tuple(ops.commit(scores, active, thresholds, backend="cuda")))
    for video in range(len(scores)):
        positions = sorted_top_k(smoothed[video], active[video], count)
        assert_lists(by_count, video, positions)
        assert_lists(by_threshold, video, positions)


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_a_threshold_for_each_frame(under_two_schedules, backend):
    scores, active = randn(2, 3, 30, 52), randn(2, 3, 30, 52) > -1
    thresholds = randn(3, 2).T
    got = under_two_schedules(lambda: tuple(ops.commit(scores, active, thresholds, smooth=False, backend=backend)))
    kept = active & (scores > thresholds[..., None, None])
    for video in range(2):
        assert_lists(got, video, kept[video].flatten().nonzero()[:, 0].tolist())


@pytest.mark.skipif(not IS_SIMULATED, reason="only the stand-in counts its launches")
def test_a_step_plan_takes_it_by_default():
    executed_extension.launches.clear()
    model = random_model(TINY, device="cuda")
    plan = FixedBudget(TrainingFree(), keep=(0.5, 0.25, 0.25))
    result = specforce.generate(model, randn(1, 3, 10), frames=6, size=(4, 6), verifier=plan, graphs=False)
    assert executed_extension.launches and min(executed_extension.launches) > 0
    assert (result.depths[:, 3:] < 4).any()
