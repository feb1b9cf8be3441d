"""The figures that `eval` reports, against the same figures worked out from the videos."""

from types import SimpleNamespace

import pytest
import torch

from specforce.evaluation import metrics
from specforce.evaluation.comparison import DENSE, Comparison
from specforce.evaluation.evaluating import evaluate
from specforce.pipeline.method_spec import MethodSpec

PROMPT = "a red ball at noon"


@pytest.fixture(scope="module")
def rows(demo, tmp_path_factory):
    """One video of two chunks. Denoising takes as many seconds as its mean steps, and decoding one second."""
    timed_rollout = Comparison._timed_rollout

    def with_a_known_clock(*arguments, **options):
        result, _ = timed_rollout(*arguments, **options)
        return result, {"seconds": result.mean_steps, "decoding_seconds": 1.0}

    def timed_by_steps(device, denoise, *arguments):
        denoised = denoise(*arguments)
        return denoised.depths.double().mean().item(), denoised

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Comparison, "_timed_rollout", with_a_known_clock)
        patch.setattr(metrics, "timed", timed_by_steps)
        patch.setattr("specforce.evaluation.evaluating.yardstick_rows", lambda *_: [])
        patch.setattr("specforce.evaluation.summary.over_best_uniform", lambda *_: {"mean": None, "error": None})
        options = {"videos": 1, "calibration_videos": 1, "frames": 6, "size": (16, 16), "format": "none"}
        report = evaluate(demo, [PROMPT], methods=["naive:2"], output=tmp_path_factory.mktemp("eval"), **options)
    means = {label: {name: x["mean"] for name, x in row.items()} for label, row in report["rows"].items()}
    return means.pop(DENSE), *means.values()


def test_speeds(rows):
    dense, two_steps = rows  # whose first chunk takes four, so the mean is three
    assert (dense["steps"], two_steps["steps"]) == (4, 2)
    assert two_steps["speed_up"] == pytest.approx(4 / 3)
    assert two_steps["full_passes"] == 6
    assert two_steps["denoising_speed_up"] == pytest.approx(8 / 6)
    assert two_steps["fps"] == pytest.approx(6 / 3)
    assert two_steps["end_to_end_fps"] == pytest.approx(6 / (3 + 1))


def test_psnr_leaves_out_the_first_chunk(rows, demo):
    options = {"frames": 6, "size": (8, 8), "seed": 0}  # in latents, where `evaluate` takes pixels
    dense = demo(PROMPT, verifier=None, **options).frames[0].double()
    two_steps = demo(PROMPT, method=MethodSpec.parse("naive:2").method(demo), **options).frames[0].double()
    assert torch.equal(dense[:3], two_steps[:3])
    squared_errors = (dense[3:] - two_steps[3:]).square().mean((1, 2, 3))
    assert rows[1]["psnr"] == pytest.approx((10 * torch.log10(255**2 / squared_errors)).mean().item(), abs=0.01)


def test_a_chunks_error_is_relative_to_the_references_spread():
    reference = torch.tensor([8.0, 10, 12])
    assert metrics.chunk_error(reference + torch.tensor([1, -1, 5]), reference) == pytest.approx(3 / 2)


def test_a_ratio_is_of_the_means_and_its_error_is_paired():
    assert metrics.ratio_estimate([2, 6], [1, 3]) == {"mean": 2, "error": 0}
    assert metrics.ratio_estimate([1, 7], [1, 3]) == pytest.approx({"mean": 2, "error": 0.5})


def test_borders_and_the_drift_of_steps():
    """The second of three chunks of three frames begins with a change three times the usual."""
    frames = torch.tensor([0, 10, 20, 50, 60, 70, 80, 90, 100], dtype=torch.uint8)
    depths = torch.tensor([4, 1, 3]).repeat_interleave(3).view(1, 9, 1, 1)
    result = SimpleNamespace(prefix_frames=0, chunk=3, depths=depths)
    figures = metrics.rollout_figures(result, frames, video_frames=lambda latent_frames: latent_frames)
    assert figures == pytest.approx({"border_ratio": 2, "border_jumps": 0.5, "steps_drift": 2}, rel=1e-3)
    assert metrics.later_steps(result) == 2
