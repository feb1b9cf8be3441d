"""The same tests run the Triton kernels on a GPU where there is one, and in the interpreter elsewhere."""

import gc
import os
import sys
import tempfile

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from hypothesis import HealthCheck, settings
from support import DEVICE, TINY, interpreter_checks, tape

from specforce import Pipeline
from specforce.engine import graphs, kernels, layout, runner
from specforce.models.families import random_model
from specforce.ops import backends, tuning
from specforce.ops.attention import choice, cudnn, hopper, int8, registry
from specforce.triton_kernels import target

CACHE = tempfile.TemporaryDirectory()
os.environ["SPECFORCE_CACHE"] = CACHE.name  # no test, nor any process that one starts, meets the user's tuning record
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.backends.cudnn.allow_tf32 = False
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
if target.INTERPRETED:
    interpreter_checks.install()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the tests marked quick, in about a minute")
    parser.addoption("--thorough", action="store_true", help="without a GPU, also run the slow variants of tests")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "with_int8_kernel" in item.fixturenames:
            item.add_marker(pytest.mark.any_gpu)
        uses_compiled_kernel = {"on_hopper", "with_int8_kernel"} & set(item.fixturenames)
        needs_executor = uses_compiled_kernel or item.path.parent.name == "executed"
        if needs_executor and not item.get_closest_marker("gpu"):  # those are too large for a CPU
            item.add_marker(pytest.mark.executed)
    if config.getoption("quick"):
        items[:] = [x for x in items if x.get_closest_marker("quick") and not x.get_closest_marker("thorough")]
    has_real_gpu = torch.cuda.is_available() and "fake_cuda" not in sys.modules
    for item in items:
        if item.get_closest_marker("thorough") and not (config.getoption("thorough") or has_real_gpu):
            item.add_marker(pytest.mark.skip(reason="slow without a GPU: pass --thorough"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the libraries imported


@pytest.fixture(autouse=True)
def seeded_and_poisoned(monkeypatch):
    """Fresh buffers hold NaN or a huge integer, so a value that nothing wrote cannot pass by luck."""

    def poisoning(allocate):
        def poisoned(*args, **kwargs):
            x = allocate(*args, **kwargs)
            if type(x) is torch.Tensor and x.numel() < 1 << 26:
                x.fill_(torch.nan if x.is_floating_point() else 113)  # which is True in a mask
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
def pretend_gpu(monkeypatch):
    """Return a function that gives the interpreter a real GPU's tiles and split-K schedule.

    On a GPU it does nothing.
    """

    def pretend(arch=90, sms=8):
        if target.INTERPRETED:
            monkeypatch.setattr(target, "current", lambda: target.Target(arch, sms, 2048))

    return pretend


def compiled_only(monkeypatch, device_problem):
    def start(sms=4):
        if DEVICE == "cpu":
            pytest.skip("needs a GPU, or: bash .ci/executed")
        if problem := device_problem(torch.device(DEVICE)):
            pytest.skip(problem)
        if sms is not None:
            gpu = target.current()._replace(sms=sms)
            monkeypatch.setattr(target, "current", lambda: gpu)

    return start


@pytest.fixture
def on_hopper(monkeypatch):
    """Return a function to call before using the Hopper kernel. It skips the test where that cannot run.

    Triton's interpreter cannot run the kernel. The function's `sms` sets the SMs that the split-K schedule assumes.
    """
    return compiled_only(monkeypatch, hopper.device_problem)


@pytest.fixture
def with_int8_kernel(monkeypatch):
    """Return a function like that of `on_hopper`, for this GPU's kernel on an 8-bit cache."""
    return compiled_only(monkeypatch, int8.device_problem)


@pytest.fixture
def taped(monkeypatch):
    """Return a list of the graphs that get recorded. Without a GPU they are tapes, which freeze what a graph would."""
    if DEVICE == "cpu":
        monkeypatch.setattr(graphs, "Recorder", tape.Recorder)
        monkeypatch.setattr(layout, "graph_problem", lambda layout: None)
        # The interpreter is slow, so the reference implementation stands in for our kernel, with its lengths on the
        # device.
        monkeypatch.setattr(kernels, "TORCH", on_device := kernels.TORCH._replace(host_lengths=False))
        monkeypatch.setitem(registry.KERNELS, "torch", on_device)
    recorded, record = [], graphs.Recorder.record
    monkeypatch.setattr(graphs.Recorder, "record", lambda *args: recorded.append(record(*args)) or recorded[-1])
    return recorded


@pytest.fixture
def computed_rows(monkeypatch):
    """Return a list that gets the rows of each pass, not counting the clean rows of a merged pass."""
    rows = []
    run = runner.Runner.run

    def counting(self, *segments, **options):
        last = segments[-1]
        rows.append(last.rows if last.active is None else last.active.total)
        return run(self, *segments, **options)

    monkeypatch.setattr(runner.Runner, "run", counting)
    return rows


@pytest.fixture
def as_a_gpu(monkeypatch):
    """Make `auto` choose as on a GPU of 8 SMs. Without a GPU, torch's CPU attention stands in for cuDNN.

    Returns the (videos or splits, rows, keys) of each call to cuDNN.
    """
    calls, launch = [], cudnn.launch

    def watched(q, k, v, scale, with_lse):
        calls.append((len(q), q.shape[2], k.shape[2]))
        if q.is_cuda:
            return launch(q, k, v, scale, with_lse)
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, scale=scale)
        return out, lse[..., None] if with_lse else None

    def forget():
        choice.choose.cache_clear()
        tuning.tuning_for.cache_clear()

    if DEVICE == "cpu":
        monkeypatch.setattr(backends, "has_kernels", lambda device: True)
        monkeypatch.setattr(cudnn, "cudnn_problem", lambda q, k, v: None)
    monkeypatch.setattr(cudnn, "launch", watched)
    monkeypatch.setattr(tuning, "describe_gpu", lambda device: ("a card", 8))
    monkeypatch.delenv("SPECFORCE_ATTENTION_TABLE", raising=False)
    forget()
    yield calls
    forget()


@pytest.fixture(scope="session")
def model():
    return random_model(TINY, device=DEVICE)


@pytest.fixture(scope="session")
def demo():
    return Pipeline.from_pretrained("demo", device=DEVICE, dtype=torch.float32)


@pytest.fixture(scope="session")
def stand_in_cache(tmp_path_factory):
    for module in ("av", "diffusers", "ftfy", "transformers"):
        pytest.importorskip(module)
    from stand_ins import write_stand_ins

    write_stand_ins(cache := tmp_path_factory.mktemp("hub"))
    return cache


@pytest.fixture
def hub(stand_in_cache, monkeypatch, tmp_path):
    """The presets' downloads come from a cache of small stand-ins, and the test runs in an empty folder."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(stand_in_cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    return stand_in_cache
