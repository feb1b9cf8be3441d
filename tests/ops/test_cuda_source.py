"""The CUDA kernel's own source, on CPU threads under the sanitizers; and the extension that is built from it."""

import os
import re
import shutil
import subprocess
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support import ROOT, scipy_smooth, status, thorough

from specforce import ops
from specforce.ops import backends
from specforce.ops.backends import load_extension

SOURCE = (ROOT / "csrc" / "commit.cuh").read_text()
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++ with C++20 and its sanitizers")


def build(folder, sanitizer, source=SOURCE):
    (folder / "commit.cuh").write_text(source)
    flags = ["-std=c++20", "-O1", "-pthread", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    subprocess.run(
        ["g++", *flags, "-I", folder, ROOT / "tests" / "support" / "cuda_on_cpu.cpp", "-o", folder / "run"], check=True
    )
    # Older sanitizers cannot start under a newer kernel's address randomisation.
    fixed = ["setarch", "-R"] if shutil.which("setarch") and not subprocess.call(["setarch", "-R", "true"]) else []
    return [*fixed, str(folder / "run")]


def launch(program, threads, scores, active, threshold, smooth, top_k=-1):
    command = [*program, *map(str, (threads, *scores.shape, threshold, int(smooth), top_k))]
    data = scores.numpy().tobytes() + active.numpy().tobytes()
    return subprocess.run(
        command, input=data, capture_output=True, env={**os.environ, "TSAN_OPTIONS": "halt_on_error=1"}
    )


@needs_compiler
@pytest.mark.compiles
@pytest.mark.parametrize("sanitizer", ["address,undefined", thorough("thread")])
def test_the_kernel_matches_scipy_under_a_sanitizer(tmp_path, sanitizer, pytestconfig):
    program = build(tmp_path, sanitizer)
    for threads, shape, smooth in [
        (1024 if pytestconfig.getoption("thorough") else 96, (1, 3, 30, 52), True),
        (64, (2, 2, 45, 70), True),  # too many for shared memory
        (128, (1, 1, 32, 191), True),  # exactly fills it
        (64, (3, 4, 3, 2), True),
        (64, (2, 2, 9, 13), False),
        (32, (1, 1, 1, 1), True),
    ]:
        scores = torch.randn(shape)
        scores[-1, 0, 0, 0] = torch.nan
        judged = scipy_smooth(scores) if smooth else scores
        active = (torch.rand(shape) < 0.8) & ~((judged - 0.05).abs() < 1e-5)
        result = launch(program, threads, scores, active, 0.05, smooth)
        assert result.returncode == 0, result.stderr.decode()

        kept = (active & ~(judged <= 0.05)).flatten(1).numpy()
        index = [np.pad(np.flatnonzero(row), (0, (~row).sum()), constant_values=-1) for row in kept]
        assert result.stdout == kept.tobytes() + np.int32(index).tobytes() + np.int32(kept.sum(1)).tobytes()

    scores = torch.randn(2, 2, 9, 13)
    result = launch(program, 64, scores, torch.ones_like(scores, dtype=torch.bool), 0.0, True, top_k=50)
    assert result.returncode == 0, result.stderr.decode()
    judged = scipy_smooth(scores).flatten(1)
    assert result.stdout.startswith((judged >= judged.topk(50).values[:, -1:]).numpy().tobytes())


@needs_compiler
@pytest.mark.compiles
@pytest.mark.thorough
@pytest.mark.parametrize("barrier", range(SOURCE.count("__syncthreads();")))
def test_the_thread_sanitizer_misses_no_barrier(tmp_path, barrier):
    parts = SOURCE.split("__syncthreads();")
    source = "__syncthreads();".join(parts[: barrier + 1]) + "__syncthreads();".join(parts[barrier + 1 :])
    scores = torch.randn(1, 3, 30, 52)
    assert b"data race" in launch(build(tmp_path, "thread", source), 128, scores, scores > 0, 0.0, True).stderr


def test_the_extension_loads_without_a_driver():
    extension = load_extension()
    if isinstance(extension, str) and os.environ.get("SPECFORCE_CUDA") != "1":
        pytest.skip(extension)
    assert extension.SHARED_TOKENS == 6112
    assert (extension.probe() == "") == torch.cuda.is_available()


@pytest.mark.parametrize("error, cause", [(ModuleNotFoundError, "was not built"), (ImportError, "does not load (bad)")])
def test_without_the_extension_cuda_raises_and_doctor_agrees(monkeypatch, capsys, error, cause):
    with monkeypatch.context() as patch:
        patch.setattr(backends, "importlib", Mock(**{"import_module.side_effect": error("bad")}))
        problem = load_extension.__wrapped__()
    assert cause in problem and "nvcc" in problem
    monkeypatch.setattr(backends, "load_extension", lambda: problem)
    monkeypatch.setattr("specforce.cli.doctor.kernel_cases", lambda shape: [])
    backends.extension_problem.cache_clear()
    assert status("doctor --device cpu") == 0 and f"cuda: does not run: {problem}" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match=re.escape(f"backend='cuda' cannot run: {problem}")):
        ops.commit(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1) > 0, 0.5, backend="cuda")
    backends.extension_problem.cache_clear()
