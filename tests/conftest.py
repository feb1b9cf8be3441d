"""The same tests run the Triton kernels on a GPU where there is one, and in the interpreter elsewhere."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

import interpreter_checks
from hypothesis import HealthCheck, settings
from support import DEVICE, TINY

from specforce.models.wan import random_model
from specforce.triton_kernels import target

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.backends.cudnn.allow_tf32 = False
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
if target.INTERPRETED:
    interpreter_checks.install()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seeded_and_poisoned(monkeypatch):
    """Fresh buffers hold NaN or a huge integer, so a value that nothing wrote cannot pass by luck."""

    def poisoning(allocate):
        def poisoned(*args, **kwargs):
            x = allocate(*args, **kwargs)
            if type(x) is torch.Tensor and x.numel() < 1 << 26:
                x.fill_(torch.nan if x.is_floating_point() else True if x.dtype == torch.bool else 113)
            return x

        return poisoned

    torch.manual_seed(0)
    monkeypatch.setattr(torch, "empty_like", poisoning(torch.empty_like))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
    return monkeypatch


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    return request.param


@pytest.fixture
def card(monkeypatch):
    """Call it to make the interpreter use a real card's tiles and plan. On a GPU it changes nothing."""

    def pretend(arch=90, sms=8):
        if target.INTERPRETED:
            monkeypatch.setattr(target, "current", lambda: target.Target(arch, sms, 2048))

    return pretend


@pytest.fixture(scope="session")
def model():
    return random_model(TINY, device=DEVICE)
