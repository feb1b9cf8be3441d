"""Compiled kernels, executed: on a GPU, or on a CPU by tests/tools, as `bash .ci/executed` does."""

import os
import sys
from contextlib import nullcontext

import pytest
import torch

from specforce.ops import tuning
from specforce.ops.attention import choice


@pytest.fixture(autouse=True)
def a_gpu_without_a_record(monkeypatch, tmp_path, request):
    if "FAKE_CUDA_KERNELS" in os.environ:
        assert "ptx_run" in sys.modules and torch.cuda.is_available(), "the simulated GPU did not start"
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or: bash .ci/executed")
    monkeypatch.setenv("SPECFORCE_CACHE", str(tmp_path / "cache"))
    if torch.cuda.get_device_capability() != (9, 0) and not request.node.get_closest_marker("any_gpu"):
        pytest.skip("needs a Hopper GPU")
    yield
    tuning.tuning_for.cache_clear()
    choice.choose.cache_clear()


@pytest.fixture
def under_two_schedules():
    """Return a function that runs a call under two orders of its warps and copies, which must not change a bit.

    A race raises.
    """
    configure = sys.modules["ptx_run"].configure if "ptx_run" in sys.modules else lambda **_: nullcontext()

    def run(call):
        with configure(seed=0, timing="late"):
            first = call()
        with configure(seed=1, timing="early"):
            second = call()
        torch.testing.assert_close(second, first, rtol=0, atol=0)
        return first

    return run
